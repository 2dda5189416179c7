//! The monitor: a thin SVM hypervisor under each CPU, and the host's view of it.
//!
//! The monitor lives in the memory of a PCI device that firmware and kernels do not find, and the host maps
//! the same memory. There is no nested paging, so the guest keeps all of its memory, devices and
//! interrupts. The monitor decides nothing. It saves the state at each exit and runs the block at which the
//! plugin asks the host, and the host edits that state.
//!
//! A system-management interrupt (SMI) serves two ends, since nothing in the guest can mask it and the
//! guest has no other use for it. It makes a CPU exit. And it saves the whole state of a CPU that has just
//! started, so that the CPU can be taken over in whatever mode its firmware or kernel has put it.

#[cfg(not(plugin))]
mod cpu;
#[cfg(not(plugin))]
mod image;
pub mod layout;
#[cfg(not(plugin))]
mod smm;
#[cfg(not(plugin))]
mod state;

#[cfg(not(plugin))]
pub use {
    cpu::MonitorCpu,
    image::Monitor,
    smm::SavedState,
    state::{Apic, Cause, CodeSegment, Entry, Event, Exception, Exit, Paging, Registers},
};
