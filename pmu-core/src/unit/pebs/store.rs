//! The debug store: a table that tells the processor where to write, and the buffer after it.
//!
//! With architectural PEBS the processor does not read the table, which then holds only the driver's own
//! notes. The buffer is a run of whole pages after it.

use super::Pebs;
use crate::error::NoPebs;
use crate::hw::counter::Counter;
use crate::hw::memory::PinnedMemory;
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};

/// The places of the table's fields, in words. The four before them belong to BTS.
const BASE: usize = 4;
const INDEX: usize = 5;
const MAXIMUM: usize = 6;
const THRESHOLD: usize = 7;
const GENERAL_RELOADS: usize = 8;
/// No format reaches the rest. These two are the place and the size of the pages of architectural PEBS.
const PAGES_START: usize = 60;
const PAGES_LENGTH: usize = 61;
/// The store's own physical address with bit 0 set, or 0 if it is unknown.
const PHYSICAL: usize = 62;
/// It is set once a driver has the store.
const IN_USE: usize = 63;
const TABLE: usize = 64;
/// The index of a store whose real index is in IA32_PEBS_INDEX.
const IN_REGISTER: u64 = u64::MAX;
const PAGE: u64 = 4096;
/// The threshold in IA32_PEBS_INDEX could not reach the end of a larger buffer.
const MOST_PAGES: u64 = 1 << 14;

/// How full the buffer was at one moment.
pub(crate) struct Fill {
    /// The processor's own measure of that.
    pub(super) index: u64,
    /// The words below the index; `None` if it has left the buffer.
    pub(crate) words: Option<&'static [AtomicU64]>,
    /// Whether a record may have found no room. Its counter was then not reloaded.
    pub(crate) was_full: bool,
    /// Whether it has asked for an interrupt, or its index makes no sense.
    pub(crate) has_reached_threshold: bool,
}

/// The memory into which one CPU writes its PEBS records.
///
/// 64 KiB are usual. It is a handle, which [`before_unmap`](crate::Driver::before_unmap) takes too.
///
/// Architectural PEBS needs a power of two of whole pages, and uses the most that fit after the first
/// 512 bytes. So it uses 32 KiB of 64, and 64 KiB of 68.
#[derive(Clone, Copy, Debug)]
#[doc(alias = "DS area")]
pub struct DebugStore(&'static [AtomicU64]);

impl DebugStore {
    /// The fewest bytes that will do. Records with XMM registers or branches need more, and
    /// architectural PEBS needs a whole page after the first 512 bytes.
    pub const SMALLEST: usize = 4096;

    /// A debug store in `words`, for a `const`. Otherwise, make it from [`PinnedMemory`].
    ///
    /// Architectural PEBS needs the physical address too. There, give
    /// [`enable_pebs`](crate::Driver::enable_pebs) a `PinnedMemory` of the same words. This handle
    /// still serves for `before_unmap` and `has_records`.
    ///
    /// # Safety
    /// The memory is mapped at this address in every address space, user page tables included:
    /// present, writable, and with the accessed and dirty bits already set. It starts as zeros,
    /// and nothing else writes it.
    pub const unsafe fn new(words: &'static [AtomicU64]) -> Self {
        Self(words)
    }

    /// Whether records are waiting, with one load, or four with architectural PEBS. Any CPU may ask.
    #[inline(always)]
    pub fn has_records(self) -> bool {
        let index = self.get(INDEX);
        index > self.base() && self.confirms_records(index)
    }

    #[cold]
    #[inline(never)]
    fn confirms_records(self, index: u64) -> bool {
        index != IN_REGISTER || self.pages().first().is_some_and(|word| word.load(Relaxed) != 0)
    }

    pub(crate) const fn bytes(self) -> usize {
        size_of_val(self.0)
    }

    /// The value for IA32_DS_AREA.
    #[inline(always)]
    pub(crate) fn address(self) -> u64 {
        self.0.as_ptr().addr() as u64
    }

    /// Empties it, with no room for any record yet, unless another driver has it. A copy of the
    /// handle must not let two processors share one index.
    pub(crate) fn claim(self) -> Result<(), NoPebs> {
        if self.0.get(IN_USE).is_none_or(|word| word.swap(1, SeqCst) != 0) {
            return Err(NoPebs::StoreInUse);
        }
        for word in self.0.iter().take(PHYSICAL) {
            word.store(0, Relaxed);
        }
        for field in [BASE, INDEX, MAXIMUM, THRESHOLD] {
            self.set(field, self.base());
        }
        Ok(())
    }

    /// Chooses and zeroes the pages of architectural PEBS in a store that has just been claimed. Returns
    /// the value for IA32_PEBS_BASE.
    pub(super) fn lay_out_pages(self) -> Result<u64, NoPebs> {
        let physical = self.get(PHYSICAL).checked_sub(1).ok_or(NoPebs::NoPhysicalAddress)?;
        let first = physical.wrapping_add(8 * TABLE as u64 + PAGE - 1) & !(PAGE - 1);
        let skipped = first.wrapping_sub(physical);
        let pages = (self.bytes() as u64).saturating_sub(skipped) / PAGE;
        let order = pages.min(MOST_PAGES).checked_ilog2();
        let order = order.ok_or(NoPebs::StoreTooSmall(skipped.wrapping_add(PAGE) as usize))?;
        self.set(PAGES_START, skipped / 8);
        self.set(PAGES_LENGTH, (PAGE / 8).wrapping_shl(order));
        self.pages().iter().for_each(|word| word.store(0, Relaxed));
        self.set(INDEX, IN_REGISTER);
        Ok(first | u64::from(order))
    }

    /// The buffer of architectural PEBS.
    pub(super) fn pages(self) -> &'static [AtomicU64] {
        let rest = self.0.get(self.get(PAGES_START) as usize..).unwrap_or_default();
        rest.get(..self.get(PAGES_LENGTH) as usize).unwrap_or_default()
    }

    pub(super) fn bts_fields(self) -> Option<&'static [AtomicU64; BASE]> {
        self.0.first_chunk()
    }

    /// Lets another driver claim it. The processor must be done with it.
    pub(crate) fn release(self) {
        self.set(IN_USE, 0);
    }

    /// How many records of so many words fit.
    pub(crate) fn capacity(self, record_words: usize, pebs: &Pebs) -> usize {
        // Core 2 can hang with more than a page.
        let most = if pebs.format == 0 { 4096 / 8 } else { usize::MAX };
        let words = if pebs.is_architectural() {
            self.pages().len()
        } else {
            self.0.len().saturating_sub(TABLE)
        };
        words.min(most).checked_div(record_words).unwrap_or(0)
    }

    /// Sets the end of the buffer, and the fill at which it interrupts, both in words.
    pub(crate) fn set_limits(self, maximum: usize, threshold: usize) {
        let address = |words: usize| self.base().wrapping_add((words as u64) << 3);
        self.set(MAXIMUM, address(maximum.min(self.0.len().saturating_sub(TABLE))));
        self.set(THRESHOLD, address(threshold));
    }

    /// Sets what the processor loads into `counter` after each record. With architectural PEBS, the slot
    /// has the driver's copy of the counter's CFG_C register.
    pub(super) fn set_slot(self, counter: Counter, value: u64, pebs: &Pebs) {
        self.set(slot_of(counter, pebs), value);
    }

    pub(super) fn slot(self, counter: Counter, pebs: &Pebs) -> u64 {
        self.get(slot_of(counter, pebs))
    }

    /// Reads the index. No record has more than `largest` words.
    pub(super) fn fill(self, largest: usize) -> Fill {
        let index = self.0.get(INDEX).map_or(0, |word| word.load(SeqCst));
        let room = self.get(MAXIMUM).checked_sub(index);
        let bytes = room.and(index.checked_sub(self.base()));
        let is_empty = index == self.base();
        Fill {
            index,
            words: bytes.and_then(|bytes| self.0.get(TABLE..)?.get(..(bytes / 8) as usize)),
            // When it has no room, the processor does not say so.
            was_full: !is_empty && room.unwrap_or(0) / 8 < largest as u64,
            has_reached_threshold: !is_empty
                && !(self.base()..self.get(THRESHOLD)).contains(&index),
        }
    }

    /// Empties it, unless a late record has moved the index on. That is one instruction, which no
    /// record can split.
    pub(crate) fn rewind(self, index: u64) -> bool {
        let rewind = |word: &AtomicU64| word.compare_exchange(index, self.base(), SeqCst, SeqCst);
        self.0.get(INDEX).is_none_or(|word| rewind(word).is_ok())
    }

    #[inline(always)]
    fn base(self) -> u64 {
        self.address().wrapping_add(8 * TABLE as u64)
    }

    #[inline(always)]
    fn get(self, field: usize) -> u64 {
        self.0.get(field).map_or(0, |word| word.load(Relaxed))
    }

    fn set(self, field: usize, value: u64) {
        if let Some(word) = self.0.get(field) {
            word.store(value, SeqCst);
        }
    }
}

fn slot_of(counter: Counter, pebs: &Pebs) -> usize {
    let first = match pebs.format {
        _ if !counter.is_fixed() => GENERAL_RELOADS,
        ..5 => GENERAL_RELOADS + 8,
        5.. => GENERAL_RELOADS + 32,
    };
    first.wrapping_add(counter.number().into())
}

impl From<PinnedMemory> for DebugStore {
    fn from(memory: PinnedMemory) -> Self {
        PebsMemory::Pinned(memory).to_store()
    }
}

/// The memory of a debug store, in the form in which a kernel has given it.
#[derive(Debug)]
pub enum PebsMemory {
    /// Memory that can be freed or put to any other use.
    Pinned(PinnedMemory),
    /// A handle, of which the kernel may have copies.
    Store(DebugStore),
}

impl PebsMemory {
    /// See [`PinnedMemory::duplicate`].
    pub(crate) const fn duplicate(&self) -> Self {
        match self {
            Self::Pinned(memory) => Self::Pinned(memory.duplicate()),
            Self::Store(store) => Self::Store(*store),
        }
    }

    /// Pinned memory can hold anything, so it is first marked as unclaimed, and given its address.
    pub(crate) fn to_store(&self) -> DebugStore {
        match self {
            Self::Pinned(memory) => {
                let store = DebugStore(memory.contents());
                store.release();
                store.set(PHYSICAL, memory.physical().0 | 1);
                store
            }
            Self::Store(store) => *store,
        }
    }
}

impl From<PinnedMemory> for PebsMemory {
    fn from(memory: PinnedMemory) -> Self {
        Self::Pinned(memory)
    }
}

impl From<DebugStore> for PebsMemory {
    fn from(store: DebugStore) -> Self {
        Self::Store(store)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_buffer_is_full_when_no_record_fits_and_is_not_rewound_past_a_late_one() {
        static WORDS: [AtomicU64; 512] = [const { AtomicU64::new(0) }; _];
        let store = DebugStore(&WORDS);
        store.claim().unwrap();
        assert!(!store.fill(4).was_full && !store.fill(4).has_reached_threshold);
        store.set_limits(12, 8);
        for expected in [(4, false, false), (8, true, false), (12, true, true)] {
            let before = WORDS[INDEX].fetch_add(32, Relaxed);
            assert!(!store.rewind(before) && store.has_records());
            let Fill { words, has_reached_threshold, was_full, .. } = store.fill(4);
            assert_eq!((words.unwrap().len(), has_reached_threshold, was_full), expected);
        }
        assert!(store.rewind(store.fill(4).index) && !store.has_records());
    }
}
