//! Giving a simulated processor memory to write.

use crate::machine::Machine;
use crate::memory::Memory;
use crate::simulator::Simulator;
use alloc::boxed::Box;
use pmu_core::{PhysicalAddress, PinnedMemory};

impl Simulator {
    /// Like [`new`](Self::new), for a processor whose PEBS and Intel PT use `memory`. It takes the
    /// place of the built-in memory, so the processor cannot reach what [`pin`](Self::pin) gives.
    pub fn with_memory(machine: Machine, memory: impl Memory + 'static) -> Self {
        let simulator = Self::new(machine);
        simulator.with(|cpu| cpu.memory.external = Some(Box::new(memory)));
        simulator
    }

    /// Zeroed memory for PEBS or Intel PT, of `bytes` rounded up to whole words. It starts a page.
    /// Its physical address is made up, and is aligned to its size rounded up to a power of two.
    ///
    /// Once the last handle to this processor is gone, another may be given the same memory.
    #[doc(alias("debug store", "ToPA"))]
    pub fn pin(&self, bytes: usize) -> PinnedMemory {
        let (words, physical) = self.with(|cpu| cpu.memory.pinned.allocate(bytes));
        // SAFETY: this processor finds the words at both addresses, whatever its CR3, and nobody
        // else is given them while it exists.
        unsafe { PinnedMemory::new(words, PhysicalAddress(physical)) }
    }

    /// Like [`pin`](Self::pin), for memory that is a [guest](crate::vmx)'s. All other is the host's.
    pub fn pin_for_guest(&self, bytes: usize) -> PinnedMemory {
        let pinned = self.pin(bytes);
        self.with(|cpu| cpu.memory.pinned.guest_regions.push(pinned.linear()));
        pinned
    }

    /// Lets the processor reach memory that a kernel already has.
    ///
    /// # Safety
    /// No real processor is given the memory. The simulator writes wherever its registers say.
    pub unsafe fn adopt(&self, memory: &PinnedMemory) {
        // SAFETY: the caller says that this is the only processor to follow the tables in it.
        let words = unsafe { memory.words() };
        self.with(|cpu| cpu.memory.pinned.map(words, memory.physical().0));
    }

    /// Takes away the memory that starts at this linear address, as a kernel that frees it would.
    pub fn unmap(&self, start: u64) {
        self.with(|cpu| cpu.memory.pinned.unmap(start));
    }
}
