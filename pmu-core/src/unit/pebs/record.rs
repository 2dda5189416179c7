//! Reading one PEBS record, in any of the seven formats (SDM vol. 3B, "PEBS Record Format") or
//! in that of architectural PEBS, whose layout is in `fragments`.
//!
//! Offsets and sizes are in 64-bit words.

use super::{Groups, Pebs, Snapshot, fragments, snapshot};
use crate::cpu::discovery::Capabilities;
use crate::cpu::model::Microarch;
use crate::sample::Registers;
use crate::sample::access::MemoryAccess;
use crate::sample::extras::RegisterSet;
use crate::sample::source::Dialect;
use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// What the memory fields of an event's records mean.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Memory {
    pub(super) is_store: bool,
    pub(super) has_latency: bool,
    pub(super) dialect: Dialect,
}

/// The sizes of a record in formats 0 to 3, which are fixed.
const FIXED_SIZES: [usize; 4] = [18, 22, 24, 25];
/// The sizes of the groups of an adaptive record, in formats 4 and up. `BRANCH` is one LBR entry.
const BASIC: usize = 4;
const MEMORY: usize = 4;
const XMM: usize = 32;
const BRANCH: usize = 3;
/// The group of counters in format 6, which comes last and says its own size.
const COUNTERS: u64 = 0b11 << 4;
/// Where a fixed format has RFLAGS, RIP, and then each general register in the processor's order.
const FIXED_ORDER: [u8; Registers::WORDS] =
    [0, 1, 2, 4, 5, 3, 9, 8, 6, 7, 10, 11, 12, 13, 14, 15, 16, 17];

impl Groups {
    /// The value of MSR_PEBS_DATA_CFG, with so many LBR entries.
    pub(crate) fn configuration(self, branches: u8) -> u64 {
        let last = if self.contains(Self::BRANCHES) { branches.saturating_sub(1) } else { 0 };
        u64::from(self.bits()) | u64::from(last) << 24
    }

    /// The words that these groups take, in a record and in the ring alike.
    pub(crate) fn words(self, branches: u8) -> usize {
        offset(self.configuration(branches), Self::empty()).wrapping_sub(BASIC)
    }
}

/// The offset of the group `before` in an adaptive record that was written with this value of
/// MSR_PEBS_DATA_CFG. If `before` is empty, the result is the size of the whole record.
fn offset(configuration: u64, before: Groups) -> usize {
    let branches = usize::from((configuration >> 24) as u8).wrapping_add(1).wrapping_mul(BRANCH);
    let earlier = configuration & u64::from(before.bits()).wrapping_sub(1);
    let sizes = (0..4).zip([MEMORY, Registers::WORDS, XMM, branches]);
    let present = sizes.filter(|&(group, _)| earlier & crate::util::bits::bit(group) != 0);
    present.fold(BASIC, |sum, (_, size)| sum.wrapping_add(size))
}

impl Pebs {
    /// The size of the largest record under this value of MSR_PEBS_DATA_CFG.
    pub(crate) fn record_words(&self, configuration: u64) -> usize {
        let groups = Groups::from_bits_truncate(configuration as u16);
        let metrics = if groups.contains(Groups::METRICS) { 2 } else { 0 };
        let values = ((configuration >> 32).count_ones() as usize).wrapping_add(metrics);
        if self.is_architectural() {
            let rest = fragments::words(groups, ((configuration >> 24) as u8).wrapping_add(1));
            return rest.wrapping_add(values).wrapping_add(1) & !1;
        }
        let counters =
            if configuration & COUNTERS != 0 { values.wrapping_add(snapshot::HEADER) } else { 0 };
        let fixed = FIXED_SIZES.get(usize::from(self.format)).copied();
        fixed.unwrap_or_else(|| offset(configuration, Groups::empty()).wrapping_add(counters))
    }
}

/// A record whose size has been checked.
#[derive(Clone, Copy)]
pub(crate) struct Record<'a> {
    words: &'a [AtomicU64],
    pebs: &'a Pebs,
}

impl<'a> Record<'a> {
    /// The record at the start of `words`, and what follows it. `None` if no whole one is there.
    pub(crate) fn split(words: &'a [AtomicU64], pebs: &'a Pebs) -> Option<(Self, &'a [AtomicU64])> {
        let header = words.first()?.load(Relaxed);
        let mut size = pebs.record_words(header & 0xFF00_000F);
        if pebs.is_architectural() {
            size = fragments::record_size(words)?;
        } else if pebs.format >= 4 {
            // Records of several sizes share the buffer, so each says its own.
            let stated = (header >> 48) as usize;
            let may_be_longer = pebs.format >= 6 && header & COUNTERS != 0;
            if stated != size << 3 && !(may_be_longer && stated > size << 3) {
                return None;
            }
            size = stated / 8;
        }
        let (words, rest) = words.split_at_checked(size)?;
        Some((Self { words, pebs }, rest))
    }

    /// The counters that it is for, as their bits in the global status. Formats 1 and 2 have a copy
    /// of the whole status instead, and format 0 has only one counter.
    pub(crate) fn counters(&self) -> u64 {
        match self.pebs.format {
            0 => 1,
            1..4 => self.word(18),
            Pebs::ARCHITECTURAL => self.word(fragments::COUNTERS),
            4.. => self.word(2),
        }
    }

    /// The instruction that caused the event; or without `has_exact_ip`, the next one.
    pub(crate) fn ip(&self) -> u64 {
        self.word(match self.pebs.format {
            2 | 3 => 22,
            Pebs::ARCHITECTURAL => fragments::IP,
            _ => 1,
        })
    }

    pub(crate) fn time(&self) -> Option<u64> {
        match self.pebs.format {
            ..3 => None,
            3 => Some(self.word(24)),
            Pebs::ARCHITECTURAL => Some(self.word(fragments::TIME)),
            4.. => Some(self.word(3)),
        }
    }

    pub(crate) fn access(&self, memory: Memory, on: &Capabilities) -> Option<MemoryAccess> {
        let start = if self.pebs.format < 4 { 19 } else { self.group(Groups::MEMORY)? };
        let places = match self.pebs.format {
            ..4 => [0, 1, 2, 4],
            Pebs::ARCHITECTURAL => fragments::MEMORY_FIELDS,
            4.. => [0, 1, 2, 3],
        };
        let [address, source, latency, transaction] =
            places.map(|at| self.word(start.wrapping_add(at)));
        let has_two = memory.has_latency
            && self.pebs.is_adaptive
            && !matches!(on.microarch, Microarch::IceLake);
        let cache_latency = if has_two { latency >> 32 & 0xFFFF } else { latency };
        Some(MemoryAccess {
            address: Some(address).filter(|&address| address != 0),
            is_store: memory.is_store,
            latency: memory.has_latency.then_some(cache_latency as u32),
            instruction_latency: has_two.then_some(latency as u16),
            raw_source: if memory.dialect == Dialect::None { 0 } else { source as u32 },
            raw_transaction: if on.cpuid.tsx { transaction } else { 0 },
            dialect: memory.dialect,
        })
    }

    pub(crate) fn registers(&self) -> Option<Registers> {
        let words = match self.pebs.format {
            ..4 => FIXED_ORDER.map(|at| self.word(at.into())),
            4.. => {
                let start = self.group(Groups::REGISTERS)?;
                core::array::from_fn(|at| self.word(start.wrapping_add(at)))
            }
        };
        Some(Registers::unpack(words))
    }

    /// The halves of XMM0 to XMM15.
    pub(crate) fn xmm(&self) -> Option<impl Iterator<Item = u64>> {
        let words = self.words.get(self.group(Groups::XMM)?..)?;
        Some(words.iter().take(XMM).map(|word| word.load(Relaxed)))
    }

    pub(crate) fn register_set(&self, set: RegisterSet) -> Option<impl Iterator<Item = u64>> {
        let place = fragments::find(self.words, Groups::of_register_sets(set.bit()))?;
        Some(self.words.get(place)?.iter().map(|word| word.load(Relaxed)))
    }

    /// Only for PEBS that has them. An architectural record says whether its own is valid.
    pub(crate) fn retire_latency(&self) -> Option<u16> {
        match self.pebs.is_architectural() {
            true => Some(self.word(fragments::RETIRE_LATENCY))
                .filter(|word| word >> 16 & 1 != 0)
                .map(|it| it as u16),
            false => Some((self.word(0) >> 32) as u16),
        }
    }

    pub(crate) fn snapshot(&self) -> Option<Snapshot<'a>> {
        let start = match self.pebs.is_architectural() {
            true => fragments::find(self.words, Groups::COUNTERS)?.start,
            false if self.pebs.format >= 6 && self.word(0) & COUNTERS != 0 => {
                offset(self.word(0), Groups::empty())
            }
            false => return None,
        };
        Snapshot::at(self.words.get(start..)?)
    }

    /// FROM, TO and INFO of each LBR entry, newest first.
    pub(crate) fn branches(&self) -> Option<impl Iterator<Item = [u64; BRANCH]>> {
        let place = match self.pebs.is_architectural() {
            true => fragments::find(self.words, Groups::BRANCHES)?,
            false => self.group(Groups::BRANCHES)?..offset(self.word(0), Groups::empty()),
        };
        let entries = self.words.get(place)?.as_chunks().0;
        Some(entries.iter().map(|entry| entry.each_ref().map(|word| word.load(Relaxed))))
    }

    fn group(&self, group: Groups) -> Option<usize> {
        if self.pebs.is_architectural() {
            return fragments::find(self.words, group).map(|place| place.start);
        }
        let header = self.word(0);
        (self.pebs.format >= 4 && header & u64::from(group.bits()) != 0)
            .then(|| offset(header, group))
    }

    fn word(&self, index: usize) -> u64 {
        self.words.get(index).map_or(0, |word| word.load(Relaxed))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::hw::counter::CounterSet;

    #[test]
    fn a_record_is_longer_than_its_groups_only_by_the_counters_of_format_6() {
        // The format, the header's groups and bytes, and whether a valid record has a snapshot.
        for (format, groups, bytes, expected) in [
            (6, 0, 32, Some(false)),
            (6, 0x10, 56, Some(true)),
            (6, 0x11, 88, Some(true)),
            (6, 0x11, 56, None),
            (6, 0x10, 104, None),
            (6, 0, 56, None),
            (5, 0x10, 56, None),
        ] {
            let pebs = Pebs {
                format,
                is_adaptive: true,
                has_exact_ip: true,
                counters: CounterSet::ALL,
                has_retire_latency: false,
                can_write_to_trace: false,
                groups: Groups::all(),
                pdist_counters: CounterSet::ALL,
            };
            let words = [const { AtomicU64::new(1) }; 12];
            words[0].store(bytes << 48 | groups, Relaxed);
            let found = Record::split(&words, &pebs).map(|(record, rest)| {
                assert_eq!(8 * rest.len() as u64, 96 - bytes);
                assert!(record.registers().is_none() && record.branches().is_none());
                record.snapshot().is_some()
            });
            assert_eq!(found, expected, "{format}, {groups:#x}, {bytes}");
        }
    }
}
