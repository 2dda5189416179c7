//! Letting most system calls run in translated code, where they cost no stop.

use super::arena::{Arena, FILTER};
use super::assembler::{Assembler, Cause, at, near};
use iced_x86::{Code, Instruction, MemoryOperand, Register};

/// The first table has a byte for the low 16 bits of each number.
const NUMBERS: u64 = 1 << 16;

/// The system calls at which a thread stops.
pub(crate) struct Watched {
    pub(crate) always: Vec<i64>,
    /// Calls that stop only for some values of one argument.
    pub(crate) sometimes: &'static [Argument],
}

pub(crate) struct Argument {
    pub(crate) call: i64,
    /// From 0.
    pub(crate) position: usize,
    /// Gets the argument's low byte.
    pub(crate) stops: fn(u8) -> bool,
}

impl Watched {
    pub(super) fn write_tables(&self, arena: &Arena) {
        self.always
            .iter()
            .for_each(|&number| arena.store(arena.base + FILTER + number as u64, 1u8));
        for (index, argument) in self.sometimes.iter().enumerate() {
            let row = Vec::from_iter((0..=u8::MAX).map(|value| u8::from((argument.stops)(value))));
            arena.write(row_of(arena.base, index), &row);
        }
    }

    /// Emits code that traps if the call is watched. It uses only the two registers that SYSCALL overwrites.
    pub(super) fn emit_filter(&self, asm: &mut Assembler, base: u64) {
        use Register::*;
        asm.borrow(RCX);
        asm.borrow(R11);
        asm.emit(Instruction::with2(Code::Movzx_r32_rm16, ECX, AX));
        trap_if_listed(asm, base + FILTER);
        for (index, argument) in self.sometimes.iter().enumerate() {
            // The length of the rest of this loop's code.
            const TEST_BYTES: u8 = 19;
            asm.emit(Instruction::with2(Code::Lea_r32_m, ECX, at(RAX, -argument.call)));
            asm.skip_if_zero(2);
            asm.bytes(&[0xEB, TEST_BYTES]);
            let start = asm.ip;
            let low_byte = [DIL, SIL, DL, R10L, R8L, R9L][argument.position];
            asm.emit(Instruction::with2(Code::Movzx_r64_rm8, RCX, low_byte));
            trap_if_listed(asm, row_of(base, index));
            assert_eq!(asm.ip - start, u64::from(TEST_BYTES));
        }
    }
}

fn row_of(base: u64, index: usize) -> u64 {
    base + FILTER + NUMBERS + 256 * index as u64
}

/// RCX is the index in the table.
fn trap_if_listed(asm: &mut Assembler, table: u64) {
    asm.lea(Register::R11, near(table));
    asm.load_bytes(Register::RCX, MemoryOperand::with_base_index(Register::R11, Register::RCX), 1);
    asm.trap_unless_zero(Cause::Syscall);
}
