//! The records of samples and of snapshots.

use super::frame::{Frame, LONGEST_NUMBER};
use super::{Kind, Writer, bits};
use crate::hw::hardware::Ring;
use crate::sample::access::MemoryAccess;
use crate::sample::branch::BranchEntry;
use crate::sample::source::{DataSource, MemoryLevel, Snoop};
use crate::sample::stack::{SavedWord, Search};
use crate::sample::{Details, Sample, SampleFlags};

/// The most that a sample's thread takes, and the fixed fields of its saved words.
const THREAD_FIELDS: usize = 5 + 1 + 32;
const SEARCH_FIELDS: usize = 2 * LONGEST_NUMBER + 4 + 1 + 3;

impl Writer<'_> {
    /// With `handler_calls`, the branches are a call stack, of which so many are the handler's.
    #[inline(never)]
    pub(crate) fn sample(
        &mut self,
        [cpu, event]: [u64; 2],
        sample: &Sample,
        details: &Details<[u64]>,
        handler_calls: Option<usize>,
    ) {
        self.details([cpu, event, sample.time], details);
        let (state, registers, xmm) = (sample.interrupted, details.registers(), details.xmm());
        let has_page_sizes = sample.data_page_size | sample.code_page_size != 0;
        let has_branches = details.branches().len() > 0 && handler_calls.is_none();
        let calls = || details.branches().skip(handler_calls.unwrap_or(usize::MAX));
        let has_stack = !details.stack().is_empty() || calls().next().is_some();
        let thread = details.thread();
        let has_words = details.saved_words().is_some();
        // The lists leave room for the parts that follow them.
        let for_thread = if thread.is_some() { THREAD_FIELDS } else { 0 };
        let spare = for_thread + if has_words { SEARCH_FIELDS } else { 0 };
        let parts = bits([
            state.is_some(),
            state.is_some_and(|state| state.ring == Ring::Kernel),
            sample.task.is_some(),
            sample.access.is_some(),
            has_page_sizes,
            registers.is_some(),
            xmm.is_some(),
            has_branches,
            has_stack,
            thread.is_some(),
            has_words,
            sample.guest_id.is_some(),
        ]);
        self.record(Kind::Sample, &mut |frame| {
            let flags_at = frame.numbers(&[cpu, event, sample.time, sample.period]).place();
            frame.numbers(&[sample.flags.bits().into(), parts]);
            if let Some(state) = &state {
                frame.address(state.ip);
            }
            if let Some(task) = sample.task {
                frame.number(task.into());
            }
            if let Some(access) = &sample.access {
                add_access(frame, access);
            }
            if has_page_sizes {
                frame.numbers(&[sample.data_page_size, sample.code_page_size]);
            }
            if let Some(registers) = &registers {
                for word in registers.pack() {
                    frame.number(word);
                }
            }
            for &register in xmm.iter().flatten() {
                frame.numbers(&[register as u64, (register >> 64) as u64]);
            }
            if has_branches {
                add_branches(frame, details.branches(), spare);
            }
            // The LBR's calls are the stack only if no frames were walked.
            let by_lbr = details.stack().is_empty().then(calls).into_iter().flatten();
            let stack =
                details.stack().iter().copied().chain(by_lbr.map(|it| it.from.wrapping_add(1)));
            if has_stack
                && !frame.list(stack, LONGEST_NUMBER.wrapping_add(spare), |frame, it| {
                    _ = frame.address(it)
                })
            {
                frame.put(flags_at, &[(sample.flags | SampleFlags::STACK_CUT_SHORT).bits()]);
            }
            if let Some(thread) = &thread {
                frame.number(thread.process.into()).bytes(thread.name());
            }
            if let Some((search, words)) = details.saved_words() {
                add_saved_words(frame, search, words);
            }
            // A guest's sample has none of the lists, so there is room.
            if let Some(id) = sample.guest_id {
                frame.number(id.into());
            }
        });
    }

    pub(crate) fn snapshot(&mut self, cpu: u64, time: u64, entries: &[BranchEntry]) {
        self.record(Kind::Snapshot, &mut |frame| {
            add_branches(frame.numbers(&[cpu, time]), entries.iter().copied(), 0);
        });
    }
}

fn add_saved_words(frame: &mut Frame, search: Search, words: impl Iterator<Item = SavedWord>) {
    const AFTER: usize = 3;
    let rbp = search.frame.map_or(0, |offset| u64::from(offset) + 1);
    frame.address(search.ip).number(search.sp).number(rbp);
    let next_slot = core::cell::Cell::new(0);
    let is_whole =
        frame.list(words, 2 + LONGEST_NUMBER + AFTER, |frame, SavedWord { slot, value }| {
            let skipped = u64::from(slot.wrapping_sub(next_slot.replace(slot.wrapping_add(1))));
            match value.checked_sub(search.sp).filter(|&offset| offset < 1 << 21) {
                Some(offset) => frame.number(skipped << 1 | 1).number(offset),
                None => frame.number(skipped << 1).address(value),
            };
        });
    let slots = if is_whole { search.slots } else { next_slot.get() };
    frame.number(u64::from(slots) << 1 | u64::from(is_whole && search.has_reached_top));
}

fn add_branches(frame: &mut Frame, entries: impl Iterator<Item = BranchEntry>, spare: usize) {
    frame.list(entries, (2 * LONGEST_NUMBER + 4).wrapping_add(spare), |frame, entry| {
        let flags = bits([
            entry.is_mispredicted == Some(false),
            entry.is_mispredicted == Some(true),
            entry.in_transaction,
            entry.is_abort,
        ]);
        let kind = plus_one(entry.kind.map(|kind| kind as u32));
        let word = kind | flags << 3 | plus_one(entry.cycles.map(u32::from)) << 7;
        frame.address(entry.from).address(entry.to).number(word);
    });
}

fn add_access(frame: &mut Frame, access: &MemoryAccess) {
    frame.numbers(&[
        access.is_store.into(),
        access.address.unwrap_or(0),
        plus_one(access.latency),
        plus_one(access.instruction_latency.map(u32::from)),
        source_word(access.source()),
        access.raw_transaction,
    ]);
}

/// The numbers are spelt out, since they must outlast any change to the types.
fn source_word(source: DataSource) -> u64 {
    let level = match source.level {
        MemoryLevel::Unknown => 0,
        MemoryLevel::L1 => 1,
        MemoryLevel::FillBuffer => 2,
        MemoryLevel::BeyondL1 => 3,
        MemoryLevel::L2 => 4,
        MemoryLevel::L2MissBuffer => 5,
        MemoryLevel::L3 => 6,
        MemoryLevel::BeyondL3 => 7,
        MemoryLevel::L4 => 8,
        MemoryLevel::Dram => 9,
        MemoryLevel::PersistentMemory => 10,
        MemoryLevel::Io => 11,
        MemoryLevel::Uncacheable => 12,
    };
    let snoop = match source.snoop {
        Snoop::Unknown => 0,
        Snoop::NotNeeded => 1,
        Snoop::Miss => 2,
        Snoop::Hit => 3,
        Snoop::Forwarded => 4,
        Snoop::Modified => 5,
    };
    let flags =
        [source.missed_tlb, source.is_locked, source.blocked_by_data, source.blocked_by_address];
    let flags = flags.iter().rfold(0, |word, flag| word << 2 | plus_one(flag.map(u32::from)));
    level | u64::from(source.is_remote) << 4 | snoop << 5 | flags << 8
}

/// 0 is none.
fn plus_one(value: Option<u32>) -> u64 {
    value.map_or(0, |value| u64::from(value) + 1)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::profiler::log::{LogFormat, tests::written};
    use crate::sample::ring::{SampleWriter, tests::ring_of};
    use crate::{EventId, Thread};

    #[test]
    fn a_data_source_has_the_bits_that_the_format_states() {
        use MemoryLevel::*;
        let none = DataSource::default();
        let near = [Unknown, L1, FillBuffer, BeyondL1, L2, L2MissBuffer, L3, BeyondL3, L4];
        let levels = near.into_iter().chain([Dram, PersistentMemory, Io, Uncacheable]);
        assert!(levels.map(|level| source_word(DataSource { level, ..none })).eq(0..13));
        let snoops = [Snoop::NotNeeded, Snoop::Miss, Snoop::Hit, Snoop::Forwarded, Snoop::Modified];
        let words = snoops.map(|snoop| source_word(DataSource { snoop, ..none }));
        assert_eq!(words, [1, 2, 3, 4, 5].map(|number| number << 5));
        let flagged = DataSource {
            is_remote: true,
            missed_tlb: Some(true),
            is_locked: Some(false),
            blocked_by_address: Some(true),
            ..none
        };
        assert_eq!(source_word(flagged), 0b10_00_01_10 << 8 | 1 << 4);
    }

    #[test]
    fn a_branch_has_the_bits_that_the_format_states() {
        let plain = BranchEntry::new(1, 2);
        for (entry, word) in [
            (plain, 0),
            (BranchEntry { kind: Some(crate::BranchKind::Conditional), ..plain }, 1),
            (BranchEntry { kind: Some(crate::BranchKind::Far), ..plain }, 7),
            (BranchEntry { is_mispredicted: Some(false), ..plain }, 1 << 3),
            (BranchEntry { is_mispredicted: Some(true), ..plain }, 1 << 4),
            (BranchEntry { in_transaction: true, ..plain }, 1 << 5),
            (BranchEntry { is_abort: true, ..plain }, 1 << 6),
            (BranchEntry { cycles: Some(9), ..plain }, 10 << 7),
        ] {
            let [mut found, mut expected] = [(); 2].map(|()| Frame::new(0, 0));
            add_branches(&mut found, [entry].into_iter(), 0);
            expected.numbers(&[1, 2, 2, word]);
            assert_eq!(found.finish(LogFormat::Binary), expected.finish(LogFormat::Binary));
        }
    }

    #[test]
    fn the_longest_branches_fill_a_record_and_none_is_cut() {
        const BYTES: usize = 10 + 10 + 4;
        let longest = BranchEntry { cycles: Some(u16::MAX), ..BranchEntry::new(1 << 63, 0) };
        for before in 0..BYTES {
            let mut frame = Frame::new(0, 0);
            let start = frame.raw(core::iter::repeat_n(0, before)).place();
            add_branches(&mut frame, [longest; 32].into_iter(), 0);
            let (written, room) = (frame.place() - start - 1, frame.room());
            // After the frame's header, the tag and the sequence number.
            let count = usize::from(frame.finish(LogFormat::Binary)[5 + 3 + before]);
            assert!(written == count * BYTES && (1..=BYTES).contains(&room), "after {before}");
        }
    }

    const SAMPLE: Sample = Sample::new(EventId(1), 2, 3, 4);

    /// The record of a sample that has been through a ring, from its flags on.
    fn logged(
        sample: Sample,
        calls: Option<usize>,
        add: impl Fn(&mut SampleWriter<'_>),
    ) -> std::vec::Vec<u64> {
        let (ring, mut details) = (ring_of(64), Details::new());
        let mut writer = ring.begin(None).unwrap();
        add(&mut writer);
        assert!(writer.finish(&sample) && ring.pop(Some(&mut details)) == Some(sample));
        written(|it| it.sample([0, 0], &sample, &details, calls)).split_off(5)
    }

    #[test]
    fn either_page_size_brings_both() {
        for sizes @ [data_page_size, code_page_size] in [[4096, 0], [0, 4096], [4096; 2]] {
            let record = logged(Sample { data_page_size, code_page_size, ..SAMPLE }, None, |_| ());
            assert_eq!(record, [[0, 16], sizes].concat());
        }
    }

    #[test]
    fn a_stack_from_the_lbr_has_the_calls_that_are_not_the_handlers() {
        let add = |writer: &mut SampleWriter<'_>| {
            assert!(
                [0x10, 0x20, 0x30].iter().all(|&it| writer.add_branch(&BranchEntry::new(it, 0)))
            );
        };
        assert_eq!(logged(SAMPLE, Some(1), add), [0, 256, 2, 2 * 0x21, 2 * 0x10]);
        assert_eq!(logged(SAMPLE, Some(3), add), [0, 0]);
    }

    #[test]
    fn saved_words_are_offsets_if_they_point_into_the_stack_and_else_addresses() {
        let search =
            Search { ip: 0x100, sp: 0x800, frame: Some(16), slots: 9, has_reached_top: true };
        let record = logged(SAMPLE, None, |writer| {
            for (slot, value) in [(1, 0x818), (4, 0x103), (5, 0x20_0800)] {
                writer.add_saved_word(SavedWord { slot, value }.pack().unwrap());
            }
            writer.add_search(search);
        });
        assert_eq!(record[..6], [0, 1024, 2 * 0x100, 0x800, 17, 3]);
        assert_eq!(record[6..], [2 + 1, 0x18, 2 * 2, 2 * 3, 0, 2 * 0x20_06FD, 2 * 9 + 1]);
    }

    #[test]
    fn a_stack_that_overfills_a_record_is_flagged_and_leaves_room_for_the_parts_after_it() {
        let search =
            Search { ip: 1 << 62, sp: !7, frame: Some(!0 >> 8), slots: 99, has_reached_top: true };
        let thread = [u64::MAX << 32, !0 / 255, !0 / 255, !0 / 255, !0 / 255];
        assert_eq!(Thread::unpack(&thread).name(), [1; 32]);
        for period in (0..10).map(|bytes| 1 << (7 * bytes)) {
            let record = logged(Sample { period, ..SAMPLE }, None, |writer| {
                (1..=127).for_each(|n| _ = writer.add_frame(n << 63));
                (0..48).for_each(|slot| _ = writer.add_saved_word(slot << 63 | slot));
                writer.add_search(search);
                writer.add_thread(thread);
            });
            let [8, 0x700, frames @ 63..=65, ref rest @ ..] = record[..] else {
                panic!("{record:?}")
            };
            let (thread, rest) = rest[frames as usize..].split_at(34);
            assert_eq!((&thread[..2], &thread[2..]), (&[0xFFFF_FFFF, 32][..], &[1; 32][..]));
            let [_, sp, _, words, ref saved @ .., searched] = *rest else { panic!("{rest:?}") };
            assert_eq!([sp, saved.len() as u64, searched], [!7, 2 * words, 2 * words]);
        }
    }
}
