//! From the thread's single steps to what the simulator is told of each instruction.

use pmu_core::Ring;
use pmu_sim::internal::Access;
use pmu_sim::trap::Registers;
use pmu_sim::{Instruction, Stepper};
use std::ptr;

/// The few accesses of one instruction. A signal handler must not allocate.
#[derive(Clone, Copy, Default)]
pub(super) struct Accesses([Access; 8], usize);

impl Accesses {
    pub(super) fn all(&self) -> &[Access] {
        &self.0[..self.1]
    }
}

#[derive(Default)]
pub(super) struct Steps {
    pub(super) stepper: Stepper,
    /// The accesses of the instruction that is about to run.
    accesses: Accesses,
}

impl Steps {
    /// Returns what has retired on the way to `ip`, and the accesses of the step.
    pub(super) fn arrive(
        &mut self,
        ip: u64,
        ring: Ring,
        registers: &Registers,
    ) -> (Option<Instruction>, Accesses) {
        let has_run = self.stepper.pending().is_some();
        let retired = self.stepper.retired(ip);
        self.stepper
            .stop_at(ip, ring, registers.general[1], |address, bytes| _ = read(address, bytes));
        let mut next = Accesses::default();
        for (place, access) in
            next.0.iter_mut().zip(self.stepper.accesses(&registers.general, fs_base(), 0))
        {
            (*place, next.1) = (*access, next.1 + 1);
        }
        let made = std::mem::replace(&mut self.accesses, next);
        (retired, if has_run { made } else { Accesses::default() })
    }

    /// See [`Stepper::emulate_ptwrite`].
    pub(super) fn emulate_ptwrite(&mut self, registers: &Registers) -> Option<u64> {
        self.stepper.emulate_ptwrite(&registers.general, [fs_base(), 0], read)
    }
}

fn fs_base() -> u64 {
    let base;
    // SAFETY: the ABI keeps the address of a thread's control block in its first word.
    unsafe {
        std::arch::asm!("mov {}, fs:0", out(reg) base, options(nostack, readonly, preserves_flags))
    };
    base
}

fn read(address: u64, bytes: &mut [u8]) -> bool {
    bytes.iter_mut().zip(address..).for_each(|(byte, address)| *byte = byte_at(address));
    true
}

pub(super) fn byte_at(address: u64) -> u8 {
    // SAFETY: the callers ask only for bytes that this thread is about to run or to read. If those
    // cannot be read, the process was about to crash anyway.
    unsafe { ptr::with_exposed_provenance::<u8>(address as usize).read_volatile() }
}
