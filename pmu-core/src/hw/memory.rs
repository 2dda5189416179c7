//! Memory that the processor writes by itself: the debug store, and the buffers of Intel PT.

use core::sync::atomic::AtomicU64;

/// An address as the memory bus sees it. In a guest, it is a guest-physical address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PhysicalAddress(pub u64);

/// Memory that a kernel lends to the processor. PEBS reaches it by its linear address, and
/// Intel PT by its physical one.
#[derive(Debug)]
pub struct PinnedMemory {
    words: &'static [AtomicU64],
    /// Those words and all that has been split off behind them.
    extent: &'static [AtomicU64],
    physical: PhysicalAddress,
}

impl PinnedMemory {
    /// The memory of `words`, whose first byte is at `physical`.
    ///
    /// # Safety
    ///
    /// - It is contiguous in physical memory, starts at `physical`, and never moves. It is
    ///   ordinary write-back memory.
    /// - If any of it is ever made a [`DebugStore`](crate::DebugStore), or given to a
    ///   [`Profiler`](crate::Profiler) with a precise event, it is mapped at this address in every
    ///   address space, user page tables included: present, writable, and with the accessed and
    ///   dirty bits already set.
    /// - No other `PinnedMemory` has it, and nothing else writes it while a driver does.
    pub const unsafe fn new(words: &'static [AtomicU64], physical: PhysicalAddress) -> Self {
        Self { words, extent: words, physical }
    }

    /// Takes so many bytes off its end, or all that it has.
    pub fn split_off(&mut self, bytes: usize) -> Self {
        let kept = self.words.len().saturating_sub(bytes.div_ceil(8));
        let (first, words) = self.words.split_at_checked(kept).unwrap_or((self.words, &[]));
        self.words = first;
        let physical = PhysicalAddress(self.physical.0.wrapping_add(size_of_val(first) as u64));
        Self { words, extent: self.extent.get(kept..).unwrap_or(words), physical }
    }

    /// Undoes [`split_off`](Self::split_off). Any other memory comes back as the error.
    pub fn join(&mut self, tail: Self) -> Result<(), Self> {
        let is_next = self.words.as_ptr_range().end == tail.words.as_ptr();
        let joined = self.extent.get(..self.words.len().saturating_add(tail.words.len()));
        match joined {
            Some(joined) if is_next => self.words = joined,
            _ => return Err(tail),
        }
        Ok(())
    }

    /// Its contents.
    ///
    /// # Safety
    ///
    /// They are not written while a driver has the memory. It keeps tables there that say where the
    /// processor writes.
    pub const unsafe fn words(&self) -> &'static [AtomicU64] {
        self.words
    }

    /// A second owner, for a driver to keep. The first must be dropped if the driver keeps it.
    pub(crate) const fn duplicate(&self) -> Self {
        Self { words: self.words, extent: self.extent, physical: self.physical }
    }

    /// Its contents, for the driver that has been given it.
    pub(crate) const fn contents(&self) -> &'static [AtomicU64] {
        self.words
    }

    /// The linear address of its first byte.
    pub fn linear(&self) -> u64 {
        self.words.as_ptr().addr() as u64
    }

    /// The physical address of its first byte.
    pub const fn physical(&self) -> PhysicalAddress {
        self.physical
    }
}
