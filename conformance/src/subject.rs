//! What the checks need of a processor.

use crate::Program;
use alloc::sync::Arc;
use pmu_core::{Cpuid, Interrupted, MsrFault, PinnedMemory};

/// The size of [`Subject::memory`], and its alignment in physical memory.
pub const MEMORY_BYTES: usize = 64 * 1024;

/// It neither waits nor allocates.
pub type NmiHandler = Arc<dyn Fn(Interrupted) + Send + Sync>;

/// One logical processor, in ring 0 with interrupts off. Every access survives a fault.
pub trait Subject: Send + Sync {
    /// Runs CPUID.
    fn cpuid(&self, leaf: u32, subleaf: u32) -> Cpuid;

    /// Runs RDMSR.
    fn rdmsr(&self, msr: u32) -> Result<u64, MsrFault>;

    /// Runs WRMSR.
    ///
    /// # Safety
    /// The register is the PMU's, and the write makes it use no memory but [`memory`](Self::memory).
    unsafe fn wrmsr(&self, msr: u32, value: u64) -> Result<(), MsrFault>;

    /// Runs RDPMC.
    fn rdpmc(&self, index: u32) -> Result<u64, MsrFault>;

    /// Reads the performance entry of the local APIC's vector table.
    fn read_lvt(&self) -> u32;

    /// Makes that entry ask for an NMI, and sets or clears its mask.
    fn mask_lvt(&self, is_masked: bool);

    /// Reads the time-stamp counter.
    fn timestamp(&self) -> u64;

    /// Runs the loop of [`Hardware::spin`](pmu_core::Hardware::spin).
    fn spin(&self, turns: u64);

    /// Replaces the handler of NMIs.
    fn on_nmi(&self, handler: NmiHandler);

    /// Zeroed memory for PEBS and Intel PT.
    ///
    /// # Safety
    /// What earlier calls gave is not used any more.
    unsafe fn memory(&self) -> PinnedMemory;

    /// Where programs run: an address below 2 GiB.
    fn code_address(&self) -> u64;

    /// Runs a program to its end. It goes on after a WRMSR that faults, and then gives the error.
    ///
    /// # Safety
    /// As for [`wrmsr`](Self::wrmsr), for each of the program's writes.
    unsafe fn run(&self, program: &Program) -> Result<(), MsrFault>;
}
