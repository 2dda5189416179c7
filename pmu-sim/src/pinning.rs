//! Giving a simulated processor memory to write.

use crate::memory::{PAGE, borrow, linear};
use crate::simulator::Simulator;
use pmu_core::{PhysicalAddress, PinnedMemory};

impl Simulator {
    /// Zeroed memory for PEBS or Intel PT, of `bytes` rounded up to whole words. It starts a page.
    /// Its physical address is made up, and is aligned to its size rounded up to a power of two.
    ///
    /// Once the last handle to this processor is gone, another may be given the same memory.
    pub fn pin(&self, bytes: usize) -> PinnedMemory {
        let size = bytes.max(PAGE).next_power_of_two();
        let all = borrow(size);
        let words = &all[..bytes.div_ceil(8)];
        let physical = self.with(|cpu| {
            let memory = &mut cpu.memory;
            let physical = memory.next_physical.next_multiple_of(size as u64);
            // With a gap, so that an overrun finds nothing.
            memory.next_physical = physical + (size + PAGE) as u64;
            memory.borrowed.push(all);
            memory.mapped.push((words, physical));
            physical
        });
        // SAFETY: this processor finds the words at both addresses, whatever its CR3, and nobody
        // else is given them while it exists.
        unsafe { PinnedMemory::new(words, PhysicalAddress(physical)) }
    }

    /// Like [`pin`](Self::pin), for memory that is a [guest](crate::vmx)'s. All other is the host's.
    pub fn pin_for_guest(&self, bytes: usize) -> PinnedMemory {
        let pinned = self.pin(bytes);
        self.with(|cpu| cpu.memory.of_guests.push(pinned.linear()));
        pinned
    }

    /// Lets the processor reach memory that a kernel already has.
    ///
    /// # Safety
    /// No real processor is given the memory. The simulator writes wherever its registers say.
    pub unsafe fn adopt(&self, memory: &PinnedMemory) {
        // SAFETY: the caller says that this is the only processor to follow the tables in it.
        let words = unsafe { memory.words() };
        self.with(|cpu| cpu.memory.mapped.push((words, memory.physical().0)));
    }

    /// Takes away the memory that starts at this linear address, as a kernel that frees it would.
    pub fn unmap(&self, start: u64) {
        self.with(|cpu| cpu.memory.mapped.retain(|(words, _)| linear(words) != start));
    }
}
