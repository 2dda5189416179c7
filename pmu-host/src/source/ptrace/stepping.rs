//! Retiring the instructions of a thread that is single-stepped.

use super::memory::Memory;
use crate::job::Error;
use crate::os::linux::{StackLoad, System, ThreadState};
use crate::source::translator::Program;
use crate::sys::registers::{Registers, TRAP_FLAG};
use iced_x86::{Instruction, Mnemonic};
use pmu_core::Ring;
use pmu_sim::internal::Access;
use pmu_sim::{RegisterFile, Stepper};

#[derive(Default)]
pub(super) struct Stepping {
    stepper: Stepper,
    /// The accesses that the next instruction makes, if anybody wants them.
    accesses: Vec<Access>,
    /// RSP before that instruction.
    stack_pointer: u64,
    /// Whether the program has set the trap flag itself. Linux cannot tell that from a tracer's once the
    /// program has run POPF.
    pub(super) has_trap_flag: bool,
}

/// The state of a thread that has stopped straight after the instruction that is retiring.
struct Stopped<'a>(&'a Registers, &'a Memory);

impl ThreadState for Stopped<'_> {
    fn registers(&mut self) -> Option<RegisterFile> {
        Some(self.0.file())
    }

    fn read(&mut self, address: u64, bytes: &mut [u8]) -> usize {
        self.1.read(address, bytes)
    }
}

impl Stepping {
    /// The instruction that the thread is about to run.
    pub(super) fn next(&self) -> Option<&Instruction> {
        self.stepper.decoded()
    }

    pub(super) fn is_at_syscall(&self) -> bool {
        self.stepper.is_at_syscall()
    }

    /// The thread does not run that instruction, or not by a step.
    pub(super) fn abandon(&mut self) {
        self.stepper.abandon();
    }

    /// Retires what the thread has done on its way to `now`. Unless it is known to have `stepped`, it has done
    /// something only if it has moved.
    pub(super) fn retire(
        &mut self,
        now: &Registers,
        stepped: bool,
        memory: &Memory,
        system: &mut System<'_>,
    ) -> Result<(), Error> {
        let Some(decoded) = self.next().copied().filter(|it| stepped || it.ip() != now.rip) else {
            return Ok(());
        };
        let Some(instruction) = self.stepper.retired(now.rip) else {
            system.cpu.access(&self.accesses, Ring::User);
            return Ok(());
        };
        match decoded.mnemonic() {
            Mnemonic::Popf | Mnemonic::Popfq => {
                self.has_trap_flag = memory.word(self.stack_pointer) & TRAP_FLAG != 0
            }
            Mnemonic::Pushf | Mnemonic::Pushfq if !self.has_trap_flag => {
                memory.write(now.rsp + 1, &[((memory.word(now.rsp) & !TRAP_FLAG) >> 8) as u8]);
            }
            _ => {}
        }
        if let Some(load) = StackLoad::of(&decoded) {
            system.kernel.load_stack_pointer(load, self.stack_pointer, now.rsp);
        }
        system.retire(instruction, decoded.next_ip(), &self.accesses, &mut Stopped(now, memory))
    }

    /// Retires a system call that does not come back to the program that made it.
    pub(super) fn retire_syscall(&mut self, system: &mut System<'_>) -> Result<(), Error> {
        let Some(syscall) = self.stepper.pending() else { return Ok(()) };
        self.stepper.abandon();
        system.retire(syscall, syscall.next_ip, &[], &mut ())
    }

    /// Decodes the instruction that the thread runs next.
    pub(super) fn prepare(
        &mut self,
        now: &Registers,
        memory: &mut Memory,
        system: &mut System<'_>,
    ) -> Result<(), Error> {
        let needs = system.kernel.needs;
        self.stepper.stop_at(now.rip, Ring::User, now.rcx, |address, bytes| {
            _ = memory.read(address, bytes)
        });
        self.stack_pointer = now.rsp;
        self.next().inspect(|instruction| memory.inspect(instruction));
        if needs.stacks || needs.all_accesses() {
            self.stepper
                .accesses(&now.general(), now.fs_base, now.gs_base)
                .clone_into(&mut self.accesses);
        }
        system.kernel.before_code(now.rip, self.stepper.pending_code()).map(drop)
    }

    /// Carries out that instruction if it is PTWRITE, which few hosts have. Returns whether it was.
    pub(super) fn emulate_ptwrite(&mut self, registers: &mut Registers, memory: &Memory) -> bool {
        let read = |address, bytes: &mut [u8]| memory.read(address, bytes) == bytes.len();
        let bases = [registers.fs_base, registers.gs_base];
        let next_ip = self.stepper.emulate_ptwrite(&registers.general(), bases, read);
        next_ip.inspect(|&ip| registers.rip = ip).is_some()
    }
}
