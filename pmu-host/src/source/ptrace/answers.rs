//! What a program is told in place of the values that differ between runs and between hosts.

use super::profile;
use crate::sys::registers::{ARITHMETIC_FLAGS, Registers};
use iced_x86::{Instruction, Mnemonic};

const CARRY_FLAG: u64 = 1;

/// A thread's random numbers. Each thread's come from its parent's, so they do not depend on the schedule.
pub(super) struct Answers(fastrand::Rng);

impl Answers {
    pub(super) fn new(seed: u64) -> Self {
        Self(fastrand::Rng::with_seed(seed))
    }

    pub(super) fn for_child(&mut self) -> Self {
        Self(self.0.fork())
    }

    pub(super) fn random_bytes(&mut self, count: usize) -> Vec<u8> {
        let mut bytes = vec![0; count];
        self.0.fill(&mut bytes);
        bytes
    }

    /// The vDSO works out the real time from the real time-stamp counter.
    pub(super) fn covers(instruction: &Instruction, is_in_vdso: impl FnOnce() -> bool) -> bool {
        match instruction.mnemonic() {
            Mnemonic::Cpuid | Mnemonic::Rdrand | Mnemonic::Rdseed => true,
            Mnemonic::Rdtsc | Mnemonic::Rdtscp => !is_in_vdso(),
            _ => false,
        }
    }

    /// Carries out an instruction that it [`covers`](Self::covers). The time-stamp counter counts the
    /// `instructions` that the whole run has retired.
    pub(super) fn carry_out(
        &mut self,
        instruction: &Instruction,
        registers: &mut Registers,
        instructions: u64,
    ) {
        match instruction.mnemonic() {
            Mnemonic::Cpuid => {
                let answer =
                    profile::cpuid(registers.rax as u32, registers.rcx as u32).map(u64::from);
                let it = &mut **registers;
                [it.rax, it.rbx, it.rcx, it.rdx] = answer;
            }
            Mnemonic::Rdrand | Mnemonic::Rdseed => {
                let register = instruction.op0_register();
                let (number, written) =
                    (register.full_register().number(), u64::MAX >> (64 - 8 * register.size()));
                let kept =
                    if register.size() == 2 { registers.general()[number] & !written } else { 0 };
                registers.set(number, kept | self.0.u64(..) & written);
                registers.eflags = registers.eflags & !ARITHMETIC_FLAGS | CARRY_FLAG;
            }
            mnemonic => {
                (registers.rax, registers.rdx) = (instructions & 0xFFFF_FFFF, instructions >> 32);
                registers.rcx = if mnemonic == Mnemonic::Rdtscp { 0 } else { registers.rcx };
            }
        }
        registers.rip = instruction.next_ip();
    }
}
