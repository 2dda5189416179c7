//! What a walk of the stack needs to know, and what it saves for a reader that has the unwind tables.

use core::ops::Range;
use core::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

/// The memory in which a [walk of the stack](crate::ProfilerConfig::walk_stacks) may read.
#[derive(Clone, Copy, Debug)]
pub struct StackMemory(Bounds);

#[derive(Clone, Copy, Debug)]
enum Bounds {
    Fixed { start: u64, end: u64 },
    Found { end_of: fn(u64, u64) -> u64, argument: u64 },
}

impl StackMemory {
    /// The stacks all lie in this range.
    ///
    /// # Safety
    /// All of it can be read, in every address space, without a fault or any other effect.
    pub const unsafe fn within(range: Range<u64>) -> Self {
        Self(Bounds::Fixed { start: range.start, end: range.end })
    }

    /// `end_of(address, argument)` gives the end of the readable memory that holds `address`: the top of
    /// that stack, or just the end of the page. For any other address it gives 0. It runs inside the
    /// handlers, so it must neither wait nor fault. `pmu-bare` has one that asks the page tables.
    ///
    /// # Safety
    /// From the address up to that end, all can be read without a fault or any other effect.
    pub const unsafe fn found_by(end_of: fn(u64, u64) -> u64, argument: u64) -> Self {
        Self(Bounds::Found { end_of, argument })
    }

    /// The end of the readable memory at an address. It is not above the address if there is none.
    pub fn end_of(&self, address: u64) -> u64 {
        match self.0 {
            Bounds::Fixed { start, .. } if address < start => 0,
            Bounds::Fixed { end, .. } => end,
            Bounds::Found { end_of, argument } => end_of(address, argument),
        }
    }
}

/// The addresses that hold code. Any CPU may add to them, and they never shrink.
pub(crate) struct CodeRanges {
    used: AtomicUsize,
    ranges: [[AtomicU64; 2]; 8],
}

impl CodeRanges {
    pub(crate) const fn new() -> Self {
        Self { used: AtomicUsize::new(0), ranges: [const { [const { AtomicU64::new(0) }; 2] }; _] }
    }

    pub(crate) fn add(&self, new: &Range<u64>) {
        let covers = |range: Range<u64>| range.start <= new.start && new.end <= range.end;
        if new.is_empty() || self.iter().any(covers) {
            return;
        }
        if let Some([start, end]) = self.ranges.get(self.used.fetch_add(1, Relaxed)) {
            start.store(new.start, Relaxed);
            end.store(new.end, Relaxed);
        } else if let Some([start, end]) =
            self.ranges.iter().min_by_key(|[start, _]| start.load(Relaxed).abs_diff(new.start))
        {
            // A range that is too wide costs only a few more saved words.
            start.fetch_min(new.start, Relaxed);
            end.fetch_max(new.end, Relaxed);
        }
    }

    pub(crate) fn contains(&self, address: u64) -> bool {
        self.iter().any(|range| range.contains(&address))
    }

    fn iter(&self) -> impl Iterator<Item = Range<u64>> {
        let used = self.ranges.iter().take(self.used.load(Relaxed));
        used.map(|[start, end]| start.load(Relaxed)..end.load(Relaxed))
    }
}

/// A word of the stack that may be a return address or a saved frame pointer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct SavedWord {
    /// Its place, in words above the stack pointer.
    pub(crate) slot: u16,
    pub(crate) value: u64,
}

impl SavedWord {
    /// The most that a sample keeps.
    pub(crate) const MAX: usize = 48;
    /// The slots that fit in the bits below the value.
    pub(crate) const SLOTS: u16 = 1 << 10;

    /// It is `None` for an address with more than 54 significant bits, which only five levels of page tables have.
    pub(crate) fn pack(self) -> Option<u64> {
        Some(self.value << 10 | u64::from(self.slot)).filter(|&word| Self::unpack(word) == self)
    }

    fn unpack(word: u64) -> Self {
        Self { slot: word as u16 % Self::SLOTS, value: (word as i64 >> 10) as u64 }
    }
}

/// Where a search for [`SavedWord`]s began, and how far it went.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Search {
    /// The instruction that was interrupted. That of a precise sample is an earlier one.
    pub(crate) ip: u64,
    pub(crate) sp: u64,
    /// RBP in bytes above the stack pointer, if it points into the stack.
    pub(crate) frame: Option<u32>,
    pub(crate) slots: u16,
    /// Whether the stack ends after those slots.
    pub(crate) has_reached_top: bool,
}

impl Search {
    pub(crate) const WORDS: usize = 3;

    pub(crate) fn pack(self) -> [u64; Self::WORDS] {
        let frame = self.frame.map_or(0, |frame| u64::from(frame) | 1 << 32);
        [
            self.ip,
            self.sp,
            frame | u64::from(self.has_reached_top) << 33 | u64::from(self.slots) << 48,
        ]
    }

    /// In the ring, the saved words come first.
    pub(crate) fn unpack(words: &[u64]) -> Option<(Self, impl Iterator<Item = SavedWord>)> {
        let (saved, &[ip, sp, numbers]) = words.split_last_chunk()?;
        let frame = (numbers >> 32 & 1 != 0).then_some(numbers as u32);
        let (slots, has_reached_top) = ((numbers >> 48) as u16, numbers >> 33 & 1 != 0);
        Some((
            Self { ip, sp, frame, slots, has_reached_top },
            saved.iter().copied().map(SavedWord::unpack),
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ninth_range_of_code_widens_its_nearest_and_one_that_is_covered_takes_no_place() {
        let code = CodeRanges::new();
        for start in (1..=8).map(|number| number << 12) {
            for range in [start..start + 16, start..start + 16, start + 4..start + 8, 7..7] {
                code.add(&range);
            }
        }
        assert!(code.iter().eq((1..=8).map(|number| number << 12..(number << 12) + 16)));
        code.add(&(0x3008..0x3110));
        code.add(&(0x4F00..0x5008));
        assert!(code.iter().skip(2).take(3).eq([0x3000..0x3110, 0x4000..0x4010, 0x4F00..0x5010]));
    }

    #[test]
    fn a_saved_word_keeps_a_kernels_address_and_refuses_one_of_57_bits() {
        let packed = |value| SavedWord { slot: 1023, value }.pack().map(SavedWord::unpack);
        assert_eq!(packed(!0xFFF), Some(SavedWord { slot: 1023, value: !0xFFF }));
        assert_eq!(packed(1 << 55), None);
    }

    #[test]
    fn memory_ends_where_its_range_or_its_function_says() {
        // SAFETY: nothing is read.
        let (fixed, found) =
            unsafe { (StackMemory::within(16..64), StackMemory::found_by(|at, by| at + by, 8)) };
        assert_eq!([fixed.end_of(15), fixed.end_of(16), found.end_of(100)], [0, 64, 108]);
    }
}
