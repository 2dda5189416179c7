//! How a trace's memory is laid out, and the table of regions (ToPA) that describes it.
//!
//! First comes the buffer, as regions of one size that follow each other. Then comes the code log,
//! and last a page with the table and the words that a reader shares.
//!
//! A mistake in the table does not fault. The trace just ends when the processor gets there.

use super::bytes::TraceBytes;
use super::config::{PAGE, TraceConfig, TraceMode};
use super::support::Support;
use crate::error::NoTrace;
use crate::hw::memory::PinnedMemory;
use core::num::NonZeroU64;
use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

pub(super) const MOST_REGIONS: usize = 256;
const LARGEST_REGION: u64 = PAGE << 15;
/// If ToPA has only one entry, a stream takes a PMI for each region, so it has only a few large ones.
const MOST_REGIONS_IN_TURN: u64 = 8;

/// The bits of a ToPA entry.
const END: u64 = 1;
pub(super) const INT: u64 = 1 << 2;
pub(super) const STOP: u64 = 1 << 4;

/// How the processor is told of the buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Output {
    SingleRange,
    /// A table whose one entry names the region that is being written.
    OneEntry,
    EntryForEachRegion,
}

/// The last page of the memory, which starts with the ToPA table. The processor does not read past the
/// table's END entry, so the rest of the page holds the words that are shared with a stream's reader.
#[derive(Clone, Copy, Debug)]
pub(super) struct Shared(&'static [AtomicU64; PAGE as usize / 8]);

impl Shared {
    /// The position up to which a stream is whole in memory.
    pub(super) const fn written(self) -> &'static AtomicU64 {
        &self.0[400]
    }

    /// The position up to which the reader has taken the stream.
    pub(super) const fn read(self) -> &'static AtomicU64 {
        &self.0[416]
    }

    /// The word and the bit that say if there is a loss just before a region.
    pub(super) fn loss_before(self, region: u64) -> (&'static AtomicU64, u64) {
        let [.., a, b, c, d] = self.0;
        let word = match region / 64 {
            0 => a,
            1 => b,
            2 => c,
            _ => d,
        };
        (word, 1 << (region % 64))
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Buffer {
    pub(super) output: Output,
    words: &'static [AtomicU64],
    physical: u64,
    pub(super) size: NonZeroU64,
    /// The size of each region in bytes. It is a power of two, and each region is aligned to it.
    pub(super) region: NonZeroU64,
    pub(super) shared: Shared,
    /// The physical address of the ToPA table, which is that of `shared`.
    pub(super) table: u64,
}

impl Buffer {
    /// Divides `memory` up, and writes the table. Returns the buffer, and the words of the code log.
    pub(super) fn lay_out(
        memory: &PinnedMemory,
        config: &TraceConfig,
        support: &Support,
    ) -> Result<(Self, &'static [AtomicU64]), NoTrace> {
        let (start, all) = (memory.physical().0, memory.contents());
        let end = start.checked_add(size_of_val(all) as u64).ok_or(NoTrace::BadPhysicalAddress)?;
        if !(start ^ memory.linear()).is_multiple_of(PAGE)
            || !support.can_write(end.wrapping_sub(1))
        {
            return Err(NoTrace::BadPhysicalAddress);
        }
        let fewest_regions = if config.mode == TraceMode::Stream { 2 } else { 1 };
        let too_small = NoTrace::MemoryTooSmall(config.memory_for(fewest_regions * PAGE as usize));
        let words_at = |physical: u64, bytes: u64| {
            all.get((physical.checked_sub(start)? / 8) as usize..)?.get(..(bytes / 8) as usize)
        };
        let table = (end & !(PAGE - 1)).saturating_sub(PAGE);
        let log = table.saturating_sub(config.log_bytes() as u64);

        let output = choose_output(config, support, log.saturating_sub(start))?;
        let most_regions = match output {
            Output::EntryForEachRegion => MOST_REGIONS as u64,
            Output::OneEntry if config.mode == TraceMode::Stream => MOST_REGIONS_IN_TURN,
            _ => 1,
        };
        // Of the sizes that lose least to alignment, the smallest gives the finest control.
        let regions_of = |region: u64| {
            let first = start.checked_next_multiple_of(region)?;
            let count = log.checked_sub(first)?.checked_div(region)?.min(most_regions);
            (count >= fewest_regions as u64).then_some((count.wrapping_mul(region), first, region))
        };
        let sizes = (0..=(LARGEST_REGION / PAGE).ilog2()).rev().map(|power| PAGE << power);
        let best = sizes.filter_map(regions_of).max_by_key(|(size, ..)| *size);
        let laid_out = best.and_then(|(size, physical, region)| {
            let buffer = Self {
                output,
                words: words_at(physical, size)?,
                physical,
                size: NonZeroU64::new(size)?,
                region: NonZeroU64::new(region)?,
                shared: Shared(words_at(table, PAGE)?.first_chunk()?),
                table,
            };
            Some((buffer, words_at(log, config.log_bytes() as u64)?))
        });
        laid_out.inspect(|(buffer, _)| buffer.write_table()).ok_or(too_small)
    }

    /// Whether a core can write this buffer. It may have been laid out for another type of core.
    pub(super) fn check(&self, support: &Support) -> Result<(), NoTrace> {
        match self.output {
            Output::SingleRange if !support.has_single_range => Err(NO_SINGLE_RANGE),
            Output::OneEntry if !support.has_table => Err(NO_TABLE),
            Output::EntryForEachRegion if !support.has_many_regions => Err(NO_TABLE),
            _ => Ok(()),
        }
    }

    fn write_table(&self) {
        for word in self.shared.0.iter() {
            word.store(0, Relaxed);
        }
        let entries = match self.output {
            Output::EntryForEachRegion => self.size.get() / self.region,
            _ => 1,
        };
        for region in 0..entries {
            self.mark(region.wrapping_mul(self.region.get()), 0);
        }
        self.set_entry(entries, self.table | END);
    }

    /// Writes the entry for the region that holds `position`, with these `flags`.
    pub(super) fn mark(&self, position: u64, flags: u64) {
        let start = (position % self.size) & self.region.get().wrapping_neg();
        let size = u64::from(self.region.ilog2().wrapping_sub(PAGE.ilog2())) << 6;
        self.set_entry(self.entry_at(position), self.physical.wrapping_add(start) | size | flags);
    }

    fn set_entry(&self, index: u64, entry: u64) {
        if let Some(word) = self.shared.0.get(index as usize) {
            word.store(entry, Relaxed);
        }
    }

    fn entry_at(&self, position: u64) -> u64 {
        if self.output == Output::EntryForEachRegion { self.region_at(position) } else { 0 }
    }

    pub(super) fn region_at(&self, position: u64) -> u64 {
        position % self.size / self.region
    }

    /// The start of the region that holds `position`.
    pub(super) fn region_start(&self, position: u64) -> u64 {
        position & self.region.get().wrapping_neg()
    }

    pub(super) fn region_end(&self, position: u64) -> u64 {
        self.region_start(position).wrapping_add(self.region.get())
    }

    /// IA32_RTIT_OUTPUT_BASE and IA32_RTIT_OUTPUT_MASK_PTRS, to write from `position` on.
    pub(super) fn registers_for(&self, position: u64) -> [u64; 2] {
        let offset = (position % self.region) << 32;
        match self.output {
            Output::SingleRange => [self.physical, offset | self.size.get().wrapping_sub(1)],
            _ => [self.table, offset | self.entry_at(position) << 7 | 0x7F],
        }
    }

    /// The bytes from `position` to the place that IA32_RTIT_OUTPUT_MASK_PTRS names, modulo the buffer's size.
    pub(super) fn distance(&self, position: u64, pointers: u64) -> u64 {
        let region = match self.output {
            Output::EntryForEachRegion => (pointers & 0xFFFF_FFFF) >> 7,
            _ => self.region_at(position),
        };
        let now = region.wrapping_mul(self.region.get()).wrapping_add(pointers >> 32) % self.size;
        now.wrapping_add(self.size.get()).wrapping_sub(position % self.size) % self.size
    }

    /// The word that holds `position`.
    pub(super) fn word_at(&self, position: u64) -> Option<&'static AtomicU64> {
        self.words.get((position % self.size / 8) as usize)
    }

    /// Fills the rest of the region with PAD packets.
    pub(super) fn pad_region(&self, position: u64) {
        let mut kept = crate::util::bits::low_bits((position % 8 * 8) as u32);
        for start in (position / 8..self.region_end(position) / 8).map(|word| word << 3) {
            self.word_at(start).map(|word| word.fetch_and(core::mem::take(&mut kept), Relaxed));
        }
    }

    pub(super) fn bytes(&self, from: u64, to: u64) -> TraceBytes<'static> {
        TraceBytes::new(self.words, (from % self.size) as usize, to.saturating_sub(from) as usize)
    }
}

const NO_SINGLE_RANGE: NoTrace = NoTrace::Lacks("single-range output");
const NO_TABLE: NoTrace = NoTrace::Lacks("output to a table of regions");

fn choose_output(config: &TraceConfig, support: &Support, room: u64) -> Result<Output, NoTrace> {
    let is_ring = config.mode == TraceMode::Ring;
    let suits_single_range = is_ring && (room < 2 * PAGE || !support.has_table);
    match (config.single_range, support.has_single_range) {
        (true, _) if !is_ring => Err(NoTrace::SingleRangeIsARing),
        (true, false) => Err(NO_SINGLE_RANGE),
        (true, true) => Ok(Output::SingleRange),
        (false, true) if suits_single_range => Ok(Output::SingleRange),
        _ if !support.has_table => Err(NO_TABLE),
        _ if support.has_many_regions => Ok(Output::EntryForEachRegion),
        _ => Ok(Output::OneEntry),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_region_has_a_mark_of_loss_to_itself() {
        static WORDS: [AtomicU64; 512] = [const { AtomicU64::new(0) }; _];
        for region in 0..MOST_REGIONS as u64 {
            let (word, bit) = Shared(&WORDS).loss_before(region);
            assert_eq!(word.fetch_or(bit, Relaxed) & bit, 0, "region {region}");
        }
    }
}
