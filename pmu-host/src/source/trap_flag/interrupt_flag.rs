//! PUSHF and POPF, which outside ring 0 neither show nor change RFLAGS.IF, and do not trap.
//!
//! So from a CLI until interrupts are on again the code is single-stepped, and each of the two is
//! put right once it has run.

use super::controls::TRAP_FLAG;
use super::steps::byte_at;
use pmu_sim::Simulator;
use pmu_sim::trap::Registers;
use std::ptr;

const RSP: usize = 4;
/// IF and TF are both in the second byte of RFLAGS.
const IF_IN_BYTE_1: u8 = 1 << 1;
const TF_IN_BYTE_1: u8 = (TRAP_FLAG >> 8) as u8;

/// A PUSHF or POPF that is about to run.
#[derive(Clone, Copy)]
pub(super) enum FlagsAccess {
    Push,
    Pop { enables_interrupts: bool },
}

impl FlagsAccess {
    pub(super) fn at(registers: &Registers) -> Option<Self> {
        let is_prefix = |byte: &u8| matches!(byte, 0x66 | 0x40..=0x4F);
        match (registers.rip..).map(byte_at).find(|byte| !is_prefix(byte))? {
            0x9C => Some(Self::Push),
            0x9D => Some(Self::Pop {
                enables_interrupts: byte_at(registers.general[RSP] + 1) & IF_IN_BYTE_1 != 0,
            }),
            _ => None,
        }
    }

    /// Gives it the effect that it has in ring 0. The `registers` are those after it.
    pub(super) fn complete(self, simulator: &Simulator, registers: &Registers) {
        match self {
            Self::Pop { enables_interrupts } => simulator.enable_interrupts(enables_interrupts),
            Self::Push => {
                let hidden = if simulator.interrupts_are_enabled() { 0 } else { IF_IN_BYTE_1 };
                let byte =
                    ptr::with_exposed_provenance_mut::<u8>(registers.general[RSP] as usize + 1);
                // SAFETY: the thread has just pushed this byte, and nothing has read it yet.
                unsafe { byte.write_volatile(byte.read_volatile() & !(hidden | TF_IN_BYTE_1)) };
            }
        }
    }
}
