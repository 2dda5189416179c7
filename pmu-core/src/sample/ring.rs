//! The ring of samples: one writer, which holds the driver's lock, and any number of readers.
//!
//! The queues in `heapless` have items of one size and a size in their type, and can make a writer
//! wait for a reader that an NMI has interrupted. So this one is our own.
//!
//! Nobody waits. The writer fails when the ring is full. A reader copies a sample and then claims
//! it; if another reader was quicker, the copy may be torn and is thrown away.
//!
//! A sample takes one cell, and its details fill the cells after it. They are published, and
//! claimed, together.

use crate::hw::hardware::Interrupted;
use crate::sample::access::MemoryAccess;
use crate::sample::branch::BranchEntry;
use crate::sample::extras::Extra;
use crate::sample::stack::{CodeRanges, SavedWord, Search, StackMemory};
use crate::sample::thread::{CurrentThread, Thread};
use crate::sample::{Details, Layout, Registers, SAMPLE_WORDS, Sample};
use crate::util::set_once::SetOnce;
use core::sync::atomic::{AtomicU64, Ordering};

pub(crate) type RingCell = [AtomicU64; SAMPLE_WORDS];

pub(crate) const fn empty_cell() -> RingCell {
    [const { AtomicU64::new(0) }; SAMPLE_WORDS]
}

/// The numbers of cells ever written and ever read. At 64 bits they do not wrap.
pub(crate) struct RingPositions {
    written: AtomicU64,
    read: AtomicU64,
    /// What a profiler adds to the samples that go into this ring.
    pub(crate) profiling: Profiling,
}

impl RingPositions {
    pub(crate) const fn new() -> Self {
        Self { written: AtomicU64::new(0), read: AtomicU64::new(0), profiling: Profiling::new() }
    }
}

/// Adds a call stack, less the addresses that are hidden, and returns whether it is whole.
pub(crate) type Walk = fn(
    &Interrupted,
    &StackMemory,
    &CodeRanges,
    &dyn Fn(u64) -> bool,
    &mut SampleWriter<'_>,
) -> bool;

/// Adds what a profiler knows of the running task to a sample, and finishes that.
pub(crate) type Finish = fn(&Profiling, SampleWriter<'_>, &Sample, Option<u32>) -> bool;

/// A profiler's part of a driver. The pointers keep its code out of a kernel that has no profiler.
pub(crate) struct Profiling {
    pub(crate) thread: CurrentThread,
    pub(crate) code: CodeRanges,
    pub(crate) walk: SetOnce<(Walk, StackMemory)>,
    pub(crate) finish: SetOnce<Finish>,
    /// The samples that were throttled or found the ring full. Unlike an event's totals, any CPU can read this.
    pub(crate) lost: AtomicU64,
}

impl Profiling {
    const fn new() -> Self {
        Self {
            thread: CurrentThread::new(),
            code: CodeRanges::new(),
            walk: SetOnce::new(),
            finish: SetOnce::new(),
            lost: AtomicU64::new(0),
        }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct SampleRing<'a> {
    pub(crate) positions: &'a RingPositions,
    pub(crate) cells: &'a [RingCell],
}

impl<'a> SampleRing<'a> {
    /// Begins a sample, if there is room for one. Readers see nothing of it until it is finished.
    pub(crate) fn begin(&self, access: Option<&MemoryAccess>) -> Option<SampleWriter<'a>> {
        let position = self.positions.written.load(Ordering::Relaxed);
        let layout = Layout::default();
        let mut writer =
            SampleWriter { ring: *self, position, layout, words: 0, extras_at: 0, fits: true };
        self.is_free(position).then(|| {
            for word in access.into_iter().flat_map(MemoryAccess::pack) {
                writer.add(word);
            }
            writer
        })
    }

    /// Adds a sample that has no details, if there is room for it.
    #[inline(always)]
    pub(crate) fn push_bare(&self, sample: &Sample) -> bool {
        let position = self.positions.written.load(Ordering::Relaxed);
        self.is_free(position) && self.publish(position, sample.pack(Layout::default()), 1)
    }

    /// Writes the first of a sample's `cells`, and lets readers see them all.
    #[inline(always)]
    fn publish(&self, position: u64, first: [u64; SAMPLE_WORDS], cells: usize) -> bool {
        let Some(cell) = self.cell(position) else { return false };
        for (word, value) in cell.iter().zip(first) {
            word.store(value, Ordering::Relaxed);
        }
        self.positions.written.store(position.wrapping_add(cells as u64), Ordering::Release);
        true
    }

    /// The oldest sample.
    pub(crate) fn pop(&self, mut details: Option<&mut Details<[u64]>>) -> Option<Sample> {
        loop {
            let position = self.positions.read.load(Ordering::Acquire);
            if position == self.positions.written.load(Ordering::Acquire) {
                return None;
            }
            let word =
                |index| self.word(position, index).map_or(0, |it| it.load(Ordering::Relaxed));
            let words = self.cell(position)?.each_ref().map(|word| word.load(Ordering::Relaxed));
            let (sample, layout) = Sample::unpack(words, || core::array::from_fn(word));
            let mut start = if sample.access.is_some() { MemoryAccess::WORDS } else { 0 };
            let (extras, mut extra_words) = (start.wrapping_add(1), 0);
            if layout.has_extras {
                extra_words = usize::from(word(start) as u16);
                start = extras.wrapping_add(extra_words);
            }
            let [_, length] = layout.last_offsets();
            let end = start.wrapping_add(length);
            if let Some(details) = details.as_deref_mut() {
                (details.layout, details.extra_words) = (layout, extra_words);
                for (to, index) in details.extras.iter_mut().zip(extras..start) {
                    *to = word(index);
                }
                for (to, index) in details.words.iter_mut().zip(start..end) {
                    *to = word(index);
                }
            }
            let next = position.wrapping_add(cells_for(end) as u64);
            if self
                .positions
                .read
                .compare_exchange(position, next, Ordering::AcqRel, Ordering::Relaxed)
                .is_ok()
            {
                return Some(sample);
            }
        }
    }

    /// How many samples it holds when each has so many words after its first cell.
    pub(crate) fn capacity(&self, words: usize) -> usize {
        self.cells.len().checked_div(cells_for(words)).unwrap_or(0)
    }

    fn is_free(&self, position: u64) -> bool {
        let waiting = position.wrapping_sub(self.positions.read.load(Ordering::Acquire));
        waiting < self.cells.len() as u64
    }

    /// The place of a word that follows the first cell of the sample at `position`.
    fn word(&self, position: u64, index: usize) -> Option<&AtomicU64> {
        self.cell(cell_of_word(position, index))?.get(index % SAMPLE_WORDS)
    }

    fn cell(&self, position: u64) -> Option<&RingCell> {
        self.cells.get(position.checked_rem(self.cells.len() as u64)? as usize)
    }
}

fn cell_of_word(position: u64, index: usize) -> u64 {
    position.wrapping_add(1 + (index / SAMPLE_WORDS) as u64)
}

/// The cells of a sample with so many words after the first cell.
fn cells_for(words: usize) -> usize {
    words.div_ceil(SAMPLE_WORDS).wrapping_add(1)
}

/// A sample that is being written. Its details must be added in the order of these methods.
pub(crate) struct SampleWriter<'a> {
    ring: SampleRing<'a>,
    position: u64,
    layout: Layout,
    words: usize,
    /// The place of the word that has the length of the extras.
    extras_at: usize,
    fits: bool,
}

impl SampleWriter<'_> {
    /// Takes `length` of the `words`. An extra that even the empty ring cannot hold is left out.
    pub(crate) fn add_extra(
        &mut self,
        extra: Extra,
        length: usize,
        words: &mut dyn Iterator<Item = u64>,
    ) {
        if !self.could_ever_hold(length.wrapping_add(2)) {
            return;
        }
        if !core::mem::replace(&mut self.layout.has_extras, true) {
            self.extras_at = self.words;
            self.add(0);
        }
        self.add(extra.header(length));
        (0..length).for_each(|_| self.add(words.next().unwrap_or(0)));
        if self.fits
            && let Some(word) = self.ring.word(self.position, self.extras_at)
        {
            word.store(
                self.words.wrapping_sub(self.extras_at).wrapping_sub(1) as u64,
                Ordering::Relaxed,
            );
        }
    }

    pub(crate) fn add_registers(&mut self, registers: &Registers) {
        self.layout.has_registers = true;
        for word in registers.pack() {
            self.add(word);
        }
    }

    pub(crate) fn add_xmm(&mut self, halves: impl Iterator<Item = u64>) {
        self.layout.has_xmm = true;
        for word in halves {
            self.add(word);
        }
    }

    /// Returns whether the entry was taken.
    pub(crate) fn add_branch(&mut self, entry: &BranchEntry) -> bool {
        let is_wanted = usize::from(self.layout.branches) < BranchEntry::MAX
            && self.could_ever_hold(BranchEntry::WORDS);
        if is_wanted {
            for word in entry.pack() {
                self.add(word);
            }
            self.layout.branches = self.layout.branches.wrapping_add(1);
        }
        is_wanted && self.fits
    }

    /// Returns whether the frame was taken.
    pub(crate) fn add_frame(&mut self, address: u64) -> bool {
        let is_wanted =
            usize::from(self.layout.frames) < Sample::MAX_FRAMES && self.could_ever_hold(1);
        if is_wanted {
            self.add(address);
            self.layout.frames = self.layout.frames.wrapping_add(1);
        }
        is_wanted && self.fits
    }

    /// Returns whether the word was taken.
    pub(crate) fn add_saved_word(&mut self, packed: u64) -> bool {
        let is_wanted = usize::from(self.layout.stack_words) < SavedWord::MAX
            && self.could_ever_hold(1 + Search::WORDS);
        if is_wanted {
            self.add(packed);
            self.layout.stack_words = self.layout.stack_words.wrapping_add(1);
        }
        is_wanted && self.fits
    }

    /// This must follow the saved words.
    pub(crate) fn add_search(&mut self, search: Search) {
        if self.could_ever_hold(Search::WORDS) {
            search.pack().into_iter().for_each(|word| self.add(word));
            self.layout.stack_words = self.layout.stack_words.wrapping_add(Search::WORDS as u8);
        }
    }

    pub(crate) fn add_thread(&mut self, packed: [u64; Thread::WORDS]) {
        self.layout.has_thread = self.could_ever_hold(Thread::WORDS);
        if self.layout.has_thread {
            packed.into_iter().for_each(|word| self.add(word));
        }
    }

    /// Publishes the sample, unless the ring has had no room for its details.
    pub(crate) fn finish(self, sample: &Sample) -> bool {
        self.fits
            && self.ring.publish(self.position, sample.pack(self.layout), cells_for(self.words))
    }

    /// A list that even the empty ring cannot hold is cut short, or it would always be lost.
    fn could_ever_hold(&self, more_words: usize) -> bool {
        cells_for(self.words.wrapping_add(more_words)) <= self.ring.cells.len()
    }

    fn add(&mut self, value: u64) {
        self.fits &= self.ring.is_free(cell_of_word(self.position, self.words));
        if self.fits
            && let Some(word) = self.ring.word(self.position, self.words)
        {
            word.store(value, Ordering::Relaxed);
            self.words = self.words.wrapping_add(1);
        }
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;
    use crate::{EventId, Interrupted, SampleFlags};
    use std::vec::Vec;

    pub(crate) fn sample(n: u64) -> Sample {
        Sample {
            event: EventId(n),
            task: (n.is_multiple_of(2)).then_some(n as u32),
            guest_id: None,
            time: n + 1,
            period: n + 2,
            count: n + 3,
            overshoot: n as u32 + 4,
            interrupted: (!n.is_multiple_of(3)).then_some(Interrupted::from_frame(
                n + 5,
                n % 5,
                n + 6,
            )),
            flags: SampleFlags::from_bits_retain(n as u8),
            access: n.is_multiple_of(7).then(|| MemoryAccess::unpack([n, n, n, 1 << 56])),
            data_page_size: (n % 2) << 21,
            code_page_size: (n % 3) << 12,
        }
    }

    pub(crate) fn ring_of(cells: usize) -> SampleRing<'static> {
        let positions = std::boxed::Box::leak(std::boxed::Box::new(RingPositions::new()));
        SampleRing { positions, cells: (0..cells).map(|_| empty_cell()).collect::<Vec<_>>().leak() }
    }

    fn push(ring: &SampleRing<'_>, n: u64, frames: &[u64]) -> bool {
        ring.begin(sample(n).access.as_ref()).is_some_and(|mut writer| {
            for &frame in frames.iter() {
                writer.add_frame(frame);
            }
            writer.finish(&sample(n))
        })
    }

    #[test]
    fn a_full_ring_refuses_and_keeps_the_oldest() {
        let ring = &ring_of(3);
        assert_eq!([6, 1, 2, 3].map(|n| push(ring, n, &[])), [true, true, true, false]);
        assert_eq!(ring.pop(None), Some(sample(6)));
        assert!(!push(ring, 5, &[1]));
        assert!(push(ring, 4, &[]));
        let rest: Vec<_> = core::iter::from_fn(|| ring.pop(None)).collect();
        assert_eq!(rest, [1, 2, 4].map(sample));
    }

    #[test]
    fn a_stack_that_is_larger_than_the_ring_is_cut_to_fit() {
        let (ring, mut details) = (&ring_of(3), Details::new());
        assert!(push(ring, 1, &[7; 40]));
        assert_eq!(ring.pop(Some(&mut details)), Some(sample(1)));
        assert_eq!(details.stack(), [7; 16]);
    }

    #[test]
    fn a_sample_with_every_detail_comes_out_whole() {
        let (ring, mut details) = (&ring_of(40), Details::new());
        let registers = Registers::unpack(core::array::from_fn(|at| at as u64));
        let branches = (1..=32).map(|n| BranchEntry::new(n, 2 * n));
        let mut writer = ring.begin(sample(7).access.as_ref()).unwrap();
        writer.add_registers(&registers);
        writer.add_xmm(100..132);
        assert!(branches.clone().all(|entry| writer.add_branch(&entry)));
        assert!((0..127).all(|frame| writer.add_frame(frame)));
        assert!(writer.finish(&sample(7)));

        assert_eq!(ring.pop(Some(&mut details)), Some(sample(7)));
        assert_eq!(details.registers(), Some(registers));
        assert_eq!(details.xmm().unwrap()[15], 131 << 64 | 130);
        assert!(details.branches().eq(branches) && details.stack().iter().copied().eq(0..127));
    }

    #[test]
    fn readers_on_other_threads_get_each_sample_once_and_whole() {
        const TOTAL: u64 = 20_000;
        let ring = &ring_of(7);
        let stack = |n: u64| (n..n + n % 19).collect::<Vec<_>>();
        let taken = AtomicU64::new(0);
        let read = || {
            let (mut seen, mut details) = (Vec::new(), Details::new());
            while taken.load(Ordering::Relaxed) < TOTAL {
                match ring.pop(Some(&mut details)) {
                    Some(sample) => {
                        seen.push((sample, details.stack().to_vec()));
                        taken.fetch_add(1, Ordering::Relaxed);
                    }
                    None => std::thread::yield_now(),
                }
            }
            seen
        };
        let mut seen = std::thread::scope(|scope| {
            let readers = [scope.spawn(read), scope.spawn(read)];
            for n in 0..TOTAL {
                while !push(ring, n, &stack(n)) {
                    std::thread::yield_now();
                }
            }
            readers.map(|reader| reader.join().unwrap()).concat()
        });
        seen.sort_by_key(|(sample, _)| sample.event);
        assert!(seen.into_iter().eq((0..TOTAL).map(|n| (sample(n), stack(n)))));
    }

    #[test]
    fn a_part_that_the_ring_could_never_hold_is_left_out_and_the_sample_is_kept() {
        let (ring, mut details) = (&ring_of(2), Details::new());
        let mut writer = ring.begin(None).unwrap();
        writer.add_extra(Extra::Trace, 7, &mut (0..));
        writer.add_extra(Extra::RetireLatency, 1, &mut (9..));
        assert_eq!([1, 2].map(|n| writer.add_branch(&BranchEntry::new(n, n))), [true, false]);
        assert!(!writer.add_saved_word(1));
        writer.add_thread([1; Thread::WORDS]);
        assert!(writer.finish(&sample(1)) && ring.pop(Some(&mut details)) == Some(sample(1)));
        assert_eq!((details.retire_latency(), details.branches().len()), (Some(9), 1));
        assert!(details.trace().is_none() && details.thread().is_none() && !details.lacks_room());
    }

    #[test]
    fn a_list_ends_at_its_limit_and_details_say_if_they_lack_room_for_an_extra() {
        for (words, lacks_room) in [(36, false), (37, true)] {
            let (ring, mut details) = (&ring_of(64), Details::new());
            let mut writer = ring.begin(None).unwrap();
            writer.add_extra(Extra::GroupCounts, words, &mut (0..));
            assert_eq!((0..40).filter(|&n| writer.add_branch(&BranchEntry::new(n, n))).count(), 32);
            assert_eq!((0..200).filter(|&n| writer.add_frame(n)).count(), 127);
            assert!(writer.finish(&sample(1)) && ring.pop(Some(&mut details)).is_some());
            assert_eq!((details.lacks_room(), details.stack().len()), (lacks_room, 127));
        }
    }
}
