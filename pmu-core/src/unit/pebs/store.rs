//! The debug store: a table that tells the processor where to write, and the buffer after it.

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
/// No format reaches this far. It is set once a driver has the store.
const IN_USE: usize = 63;
const TABLE: usize = 64;

/// The memory into which one CPU writes its PEBS records.
///
/// 64 KiB are usual. It is a handle, which [`before_unmap`](crate::Driver::before_unmap) takes too.
#[derive(Clone, Copy, Debug)]
#[doc(alias = "DS area")]
pub struct DebugStore(&'static [AtomicU64]);

impl DebugStore {
    /// The fewest bytes that will do. Records with XMM registers or branches need more.
    pub const SMALLEST: usize = 4096;

    /// A debug store in `words`, for a `const`. Otherwise, make it from [`PinnedMemory`].
    ///
    /// # Safety
    /// The memory is mapped at this address in every address space, user page tables included:
    /// present, writable, and with the accessed and dirty bits already set. It starts as zeros,
    /// and nothing else writes it.
    pub const unsafe fn new(words: &'static [AtomicU64]) -> Self {
        Self(words)
    }

    /// Whether records are waiting, with one load. Any CPU may ask.
    #[inline(always)]
    pub fn has_records(self) -> bool {
        self.get(INDEX) > self.base()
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
        for word in self.0.iter().take(IN_USE) {
            word.store(0, Relaxed);
        }
        for field in [BASE, INDEX, MAXIMUM, THRESHOLD] {
            self.set(field, self.base());
        }
        Ok(())
    }

    /// Lets another driver claim it. The processor must be done with it.
    pub(crate) fn release(self) {
        self.set(IN_USE, 0);
    }

    /// How many records of so many words fit.
    pub(crate) fn capacity(self, record_words: usize, pebs: &Pebs) -> usize {
        // Core 2 can hang with more than a page.
        let most = if pebs.format == 0 { 4096 / 8 } else { usize::MAX };
        self.0.len().saturating_sub(TABLE).min(most).checked_div(record_words).unwrap_or(0)
    }

    /// Sets the end of the buffer, and the fill at which it interrupts, both in words.
    pub(crate) fn set_limits(self, maximum: usize, threshold: usize) {
        let address = |words: usize| self.base().wrapping_add((words as u64) << 3);
        self.set(MAXIMUM, address(maximum.min(self.0.len().saturating_sub(TABLE))));
        self.set(THRESHOLD, address(threshold));
    }

    /// Sets what the processor loads into `counter` after each record.
    pub(crate) fn set_reload(self, counter: Counter, value: u64, pebs: &Pebs) {
        let first = match pebs.format {
            _ if !counter.is_fixed() => GENERAL_RELOADS,
            ..5 => GENERAL_RELOADS + 8,
            5.. => GENERAL_RELOADS + 32,
        };
        self.set(first.wrapping_add(counter.number().into()), value);
    }

    /// Whether it has asked for an interrupt, or its index makes no sense.
    pub(crate) fn has_reached_threshold(self) -> bool {
        let index = self.get(INDEX);
        index != self.base() && !(self.base()..self.get(THRESHOLD)).contains(&index)
    }

    /// The index, and the words below it; `None` if it has left the buffer.
    pub(crate) fn filled(self) -> (u64, Option<&'static [AtomicU64]>) {
        let index = self.0.get(INDEX).map_or(0, |word| word.load(SeqCst));
        if index > self.get(MAXIMUM) {
            return (index, None);
        }
        let bytes = index.checked_sub(self.base());
        (index, bytes.and_then(|bytes| self.0.get(TABLE..)?.get(..(bytes / 8) as usize)))
    }

    /// Whether a record of so many words may have found no room at `index`.
    pub(crate) fn was_full_at(self, index: u64, record_words: usize) -> bool {
        self.get(MAXIMUM).saturating_sub(index) / 8 < record_words as u64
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

    /// Pinned memory can hold anything, so it is first marked as unclaimed.
    pub(crate) fn to_store(&self) -> DebugStore {
        match self {
            Self::Pinned(memory) => {
                let store = DebugStore(memory.contents());
                store.release();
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
