//! The log of code that has changed under a trace.
//!
//! The log has an entry for each piece of code that was loaded. Code that is removed gets an entry only
//! if the log never saw it loaded, so code from before the trace costs nothing until it changes.
//!
//! When the log is full, it first drops the entries that no remaining byte of the trace needs. Next it
//! adds entries without their bytes. As a last resort, one entry covers every change that it leaves out.

use super::bytes::TraceBytes;
use core::ops::Range;
use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// What a kernel is about to do to code.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant says what its fields are")]
pub enum CodeChange<'a> {
    /// These bytes will be at the address. It also tells a new trace of code that is in no file.
    Load { address: u64, bytes: &'a [u8] },
    /// The old bytes at the address will be replaced, and neither runs until that is done.
    Patch { address: u64, old: &'a [u8], new: &'a [u8] },
    /// The old bytes at the address will be replaced while they may be running, as on another CPU.
    /// Until a [`Load`](Self::Load) gives what every CPU now sees, a decoder reports a gap there.
    LivePatch { address: u64, old: &'a [u8] },
    /// These bytes at the address will not run again.
    Free { address: u64, bytes: &'a [u8] },
}

/// The bytes that some code had during a part of a trace.
///
/// A version of code that was loaded holds from its position on, and one that was removed holds up to its
/// position. To find a byte of code at some position, a decoder takes the last loaded version that has
/// begun. If there is none, it takes the first removed version that has not ended, and failing that, the
/// program's own file.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CodeVersion<'a> {
    /// Its first address.
    pub address: u64,
    /// Its length in bytes.
    pub len: u64,
    /// Its bytes, unless the log had no room for them or they were changing.
    pub bytes: Option<TraceBytes<'a>>,
    /// The positions in the trace for which it holds: `p..u64::MAX`, or `0..p`.
    pub positions: Range<u64>,
}

bitflags::bitflags! {
    #[derive(Clone, Copy, PartialEq, Eq)]
    struct Kind: u64 {
        const LOADED = 1;
        const REMOVED = 1 << 1;
        const HAS_BYTES = 1 << 2;
        /// Stands for changes of any kind, anywhere within it.
        const LEFT_OUT = Self::LOADED.bits() | Self::REMOVED.bits();
    }
}

const HEADER: usize = 5;

#[derive(Clone, Copy)]
struct Entry {
    kind: Kind,
    first: u64,
    last: u64,
    position: u64,
    /// The position from which the trace does not need it.
    expires: u64,
}

impl Entry {
    fn len(&self) -> u64 {
        self.last.wrapping_sub(self.first).saturating_add(1)
    }

    fn words(&self) -> usize {
        let bytes = if self.kind.contains(Kind::HAS_BYTES) { self.len() } else { 0 };
        HEADER.saturating_add(bytes.div_ceil(8) as usize)
    }

    fn covers(&self, other: &Self) -> bool {
        self.first <= other.first && other.last <= self.last
    }

    fn is_in_place(&self) -> bool {
        self.expires == u64::MAX
    }
}

#[derive(Debug)]
pub(super) struct CodeLog {
    words: &'static [AtomicU64],
    used: usize,
}

impl CodeLog {
    pub(super) const fn new(words: &'static [AtomicU64]) -> Self {
        Self { words, used: 0 }
    }

    /// Logs a change. `kept` is the range of positions that can still be decoded, and the change happens
    /// at its end.
    pub(super) fn note(&mut self, change: CodeChange<'_>, kept: Range<u64>) {
        let (address, old, new) = match change {
            CodeChange::Load { address, bytes } => (address, &[][..], bytes),
            CodeChange::Patch { address, old, new } => (address, old, new),
            CodeChange::LivePatch { address, old } | CodeChange::Free { address, bytes: old } => {
                (address, old, &[][..])
            }
        };
        let entry = |kind, len: usize, expires| {
            let last = address.saturating_add(len.checked_sub(1)? as u64);
            Some(Entry { kind, first: address, last, position: kept.end, expires })
        };
        if let Some(removed) = entry(Kind::REMOVED | Kind::HAS_BYTES, old.len(), kept.end) {
            self.add_unknown_parts(removed, old, kept.start);
            self.expire_within(&removed);
        }
        let loaded = match change {
            CodeChange::LivePatch { .. } => entry(Kind::LOADED, old.len(), u64::MAX),
            _ => entry(Kind::LOADED | Kind::HAS_BYTES, new.len(), u64::MAX),
        };
        if let Some(loaded) = loaded {
            self.expire_within(&loaded);
            self.add(loaded, new, kept.start);
        }
    }

    /// The versions that the trace from `oldest` on needs, in the order of their changes.
    pub(super) fn versions(&self, oldest: u64) -> impl Iterator<Item = CodeVersion<'_>> {
        self.entries().filter(move |(_, entry)| entry.expires > oldest).flat_map(|(at, entry)| {
            let words = self.words.get(at.wrapping_add(HEADER)..).unwrap_or_default();
            let bytes = TraceBytes::new(words, 0, entry.len() as usize);
            let bytes = entry.kind.contains(Kind::HAS_BYTES).then_some(bytes);
            let kinds =
                [(Kind::REMOVED, 0..entry.position), (Kind::LOADED, entry.position..u64::MAX)];
            let kinds = kinds.into_iter().filter(move |(kind, _)| entry.kind.contains(*kind));
            kinds.map(move |(_, positions)| CodeVersion {
                address: entry.first,
                len: entry.len(),
                bytes: bytes.clone(),
                positions,
            })
        })
    }

    pub(super) const fn clear(&mut self) {
        self.used = 0;
    }

    /// Adds entries for those parts of the `removed` code that the log never saw loaded. For the other
    /// parts, the entry of their loading already has the bytes.
    fn add_unknown_parts(&mut self, removed: Entry, bytes: &[u8], oldest: u64) {
        let mut next = Some(removed.first);
        while let Some(first) = next.filter(|&first| first <= removed.last) {
            let ahead = self.entries().filter(|(_, it)| it.is_in_place() && it.last >= first);
            let last = match ahead.map(|(_, it)| it).min_by_key(|it| it.first) {
                Some(known) if known.first <= first => known.last,
                known => {
                    let last =
                        known.map_or(u64::MAX, |it| it.first.wrapping_sub(1)).min(removed.last);
                    let bytes = bytes.get(first.wrapping_sub(removed.first) as usize..);
                    self.add(Entry { first, last, ..removed }, bytes.unwrap_or_default(), oldest);
                    last
                }
            };
            next = last.checked_add(1);
        }
    }

    /// Marks the loaded code that `change` covers completely as unneeded from the change's position on.
    fn expire_within(&self, change: &Entry) {
        for (at, entry) in self.entries().filter(|(_, it)| it.is_in_place() && change.covers(it)) {
            // If the trace has not advanced since the code was loaded, no decoder will ever need it.
            let has_run = entry.position < change.position || entry.kind == Kind::LEFT_OUT;
            self.write(at, &Entry { expires: if has_run { change.position } else { 0 }, ..entry });
        }
    }

    fn add(&mut self, entry: Entry, bytes: &[u8], oldest: u64) {
        // There is always room left for the entry of last resort.
        let fits = |log: &Self, entry: &Entry| {
            log.words.len().saturating_sub(log.used) >= entry.words().saturating_add(HEADER)
        };
        if !fits(self, &entry) {
            self.compact(oldest);
        }
        let bare = Entry { kind: entry.kind - Kind::HAS_BYTES, ..entry };
        let Some(entry) = [entry, bare].into_iter().find(|entry| fits(self, entry)) else {
            return self.leave_out(entry);
        };
        self.write(self.used, &entry);
        let room = self.words.iter().skip(self.used).take(entry.words()).skip(HEADER);
        for (word, chunk) in room.zip(bytes.chunks(8)) {
            word.store(chunk.iter().rfold(0, |word, &byte| word << 8 | u64::from(byte)), Relaxed);
        }
        self.used = self.used.wrapping_add(entry.words());
    }

    fn leave_out(&mut self, change: Entry) {
        let left_out = Entry { kind: Kind::LEFT_OUT, expires: u64::MAX, ..change };
        match self.entries().last().filter(|(_, last)| last.kind == Kind::LEFT_OUT) {
            Some((at, old)) => {
                let (first, last) = (old.first.min(change.first), old.last.max(change.last));
                self.write(at, &Entry { first, last, position: old.position, ..left_out });
            }
            None => {
                self.write(self.used, &left_out);
                self.used = self.used.wrapping_add(HEADER);
            }
        }
    }

    fn compact(&mut self, oldest: u64) {
        let mut used = 0usize;
        for (at, entry) in self.entries().filter(|(_, entry)| entry.expires > oldest) {
            if at != used {
                let from = self.words.iter().skip(at).take(entry.words());
                for (to, from) in self.words.iter().skip(used).zip(from) {
                    to.store(from.load(Relaxed), Relaxed);
                }
            }
            used = used.wrapping_add(entry.words());
        }
        self.used = used;
    }

    /// Each entry, with the index of its first word.
    fn entries(&self) -> impl Iterator<Item = (usize, Entry)> {
        let mut next = 0;
        core::iter::from_fn(move || {
            let header: &[AtomicU64; HEADER] = self.words.get(next..self.used)?.first_chunk()?;
            let [kind, first, last, position, expires] =
                header.each_ref().map(|it| it.load(Relaxed));
            let entry =
                Entry { kind: Kind::from_bits_retain(kind), first, last, position, expires };
            let end = next.saturating_add(entry.words());
            Some((core::mem::replace(&mut next, end), entry))
        })
    }

    fn write(&self, at: usize, entry: &Entry) {
        let header = [entry.kind.bits(), entry.first, entry.last, entry.position, entry.expires];
        for (word, value) in self.words.iter().skip(at).zip(header) {
            word.store(value, Relaxed);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use std::vec::Vec;

    const MEMORY: usize = 48;

    fn log_of(words: usize) -> CodeLog {
        CodeLog::new((0..words).map(|_| AtomicU64::new(0)).collect::<Vec<_>>().leak())
    }

    /// The rule of `CodeVersion`. `None` is a gap.
    fn byte_at(
        versions: &[CodeVersion<'_>],
        file: &[u8],
        address: u64,
        position: u64,
    ) -> Option<u8> {
        let covering = versions.iter().filter(|it| {
            it.positions.contains(&position) && (it.address..it.address + it.len).contains(&address)
        });
        match covering.clone().rfind(|it| it.positions.end == u64::MAX).or(covering.clone().next())
        {
            Some(version) => version.bytes.clone()?.nth((address - version.address) as usize),
            None => Some(file[address as usize]),
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 2000,
            rng_seed: proptest::test_runner::RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn every_byte_that_could_run_is_right_or_a_gap_and_with_room_enough_right(
            changes in prop::collection::vec((0..4u8, 0..MEMORY, 1..20usize, 0..3u64), 1..40),
            words in prop_oneof![10..120usize, Just(1000)],
            ring in prop_oneof![1..12u64, Just(u64::MAX)],
        ) {
            // `None` is code that cannot run, and `Err` code that is being patched.
            let file: Vec<u8> = (0..MEMORY as u8).collect();
            let mut memory: Vec<Option<Result<u8, ()>>> = file.iter().map(|&it| Some(Ok(it))).collect();
            let (mut log, mut history) = (log_of(words), Vec::new());
            for (number, (kind, start, len, traced)) in (100..).zip(changes) {
                for _ in 0..traced {
                    history.push(memory.clone());
                }
                let (address, range) = (start as u64, start..MEMORY.min(start + len));
                let old: Option<Vec<u8>> = memory[range.clone()].iter().map(|it| (*it)?.ok()).collect();
                let new = &[number; MEMORY][range.clone()];
                let (change, after) = match (kind, &old) {
                    (0, Some(old)) => (CodeChange::Free { address, bytes: old }, None),
                    (1, Some(old)) => (CodeChange::LivePatch { address, old }, Some(Err(()))),
                    (2, Some(old)) => (CodeChange::Patch { address, old, new }, Some(Ok(number))),
                    _ => (CodeChange::Load { address, bytes: new }, Some(Ok(number))),
                };
                let now = history.len() as u64;
                log.note(change, now.saturating_sub(ring)..now);
                memory[range].fill(after);
            }
            history.push(memory);

            let oldest = (history.len() as u64).saturating_sub(ring);
            let versions: Vec<_> = log.versions(oldest).collect();
            for (position, memory) in (0..).zip(history).skip(oldest as usize) {
                for (address, truth) in (0..).zip(memory).filter_map(|(at, it)| Some((at, it?))) {
                    let found = byte_at(&versions, &file, address, position);
                    let is_excused = found.is_none() && words < 1000;
                    prop_assert!(found == truth.ok() || is_excused, "{address} at {position}: {found:?}");
                }
            }
        }
    }

    #[test]
    fn a_ring_needs_room_only_for_the_code_that_it_still_shows() {
        let mut log = log_of(64);
        for position in 0..1000u64 {
            let (address, bytes) = (position % 7 * 64, &[position as u8; 64]);
            let kept = |now: u64| now.saturating_sub(2)..now;
            log.note(CodeChange::Load { address, bytes }, kept(2 * position));
            log.note(CodeChange::Free { address, bytes }, kept(2 * position + 1));
        }
        let kept: Vec<_> = log.versions(1996).map(|it| it.bytes.unwrap().next().unwrap()).collect();
        assert_eq!(kept, [998u64 as u8, 999u64 as u8]);
    }

    #[test]
    fn the_log_has_only_code_that_ran_and_only_once() {
        let (mut log, bytes) = (log_of(100), &[0; 8]);
        log.note(CodeChange::Load { address: 8, bytes }, 0..1);
        log.note(CodeChange::Load { address: 8, bytes }, 0..1);
        log.note(CodeChange::Load { address: 20, bytes }, 0..2);
        log.note(CodeChange::Free { address: 4, bytes: &[0; 20] }, 0..3);
        let from = |oldest| {
            Vec::from_iter(log.versions(oldest).map(|it| (it.address, it.len, it.positions)))
        };
        let all = [(8, 8, 1..u64::MAX), (20, 8, 2..u64::MAX), (4, 4, 0..3), (16, 4, 0..3)];
        assert_eq!([from(0), from(2), from(3)], [&all[..], &all, &all[1..2]]);
    }

    #[test]
    fn code_that_the_ring_has_just_lost_makes_room_at_once() {
        let (mut log, bytes) = (log_of(2 * HEADER + 1), &[0; 8]);
        log.note(CodeChange::Free { address: 8, bytes }, 0..3);
        log.note(CodeChange::Load { address: 64, bytes }, 3..5);
        assert!(log.versions(3).map(|it| it.bytes.map(|it| it.len())).eq([Some(8)]));
    }
}
