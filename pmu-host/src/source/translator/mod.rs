//! A translator from x86-64 to x86-64, which makes a program log the basic blocks that it runs.
//!
//! The translations run in the program's own process, in an [`Arena`] that it shares with this one.
//! Instructions are copied as they are, except for branches and RIP-relative operands. A call pushes the
//! original return address, so the program's memory is as it would be natively. The added code changes no flag,
//! and finds the thread's own data through the GS base.
//!
//! Translated code stops with INT3 when it needs the tracer. The thread's native registers can be recovered
//! at any address in it. So all that is hard, such as a signal, a fault or a fork, is done by leaving the
//! translations, and letting the tracer single-step the original code.
//!
//! | Module | Job |
//! |---|---|
//! | [`plan`] | Decodes a block, and decides what it logs |
//! | [`assembler`], [`emit`] | Write its translation, and say what state each address in it has |
//! | [`cache`] | Places, links and invalidates translations |
//! | [`log`], [`undo`] | Turn a thread's log into retired blocks, and into the registers at a sample |
//! | [`threads`] | Moves threads in and out |

mod arena;
mod assembler;
mod cache;
mod emit;
mod log;
mod plan;
mod syscalls;
mod threads;
mod undo;

pub(crate) use arena::Arena;
pub(crate) use syscalls::{Argument, Watched};
pub(crate) use threads::{Translator, Trap};

use crate::os::linux::Needs;

/// What translated code logs, beyond which blocks ran.
#[derive(Clone, Copy)]
pub(crate) struct Detail {
    /// The address of each access to data.
    accesses: bool,
    /// The addresses of the accesses of calls and returns, and each load of the stack pointer.
    stacks: bool,
    /// The old value of each register that is written.
    old_registers: bool,
    /// The old contents of the memory that is written.
    old_memory: bool,
    /// The operand of each PTWRITE, which then does not run.
    ptwrite: bool,
}

impl Detail {
    pub(crate) fn new(needs: Needs, has_ptwrite: bool) -> Self {
        Self {
            accesses: needs.all_accesses(),
            stacks: needs.stacks,
            old_registers: needs.registers,
            old_memory: needs.stack_copies,
            ptwrite: has_ptwrite,
        }
    }
}

/// The program that is translated.
pub(crate) trait Program {
    /// Fills `bytes` with as much code as one mapping has at `ip`. Returns how much that is, and whether it can
    /// change without a system call.
    fn read_code(&self, ip: u64, bytes: &mut [u8]) -> Option<(usize, bool)>;

    /// Reads what it can of any memory, and returns how much that is.
    fn read(&self, address: u64, bytes: &mut [u8]) -> usize;

    /// Whether the tracer wants to deal with an instruction itself.
    fn is_stepped(&mut self, instruction: &iced_x86::Instruction) -> bool;
}
