//! One thread that is stepped, from each of its stops to the next.

use super::requests::{self, TRAP_FLAG};
use crate::job::Error;
use crate::sys::maps;

use crate::os::linux::System;
use libc::{pid_t, user_regs_struct};
use pmu_core::Ring;
use pmu_sim::internal::Access;
use pmu_sim::{RegisterFile, Stepper};
use pmu_trace::Thread;

const CS_64_BIT: u64 = 0x33;

const MAPS_CODE: [i64; 6] = [
    libc::SYS_mmap,
    libc::SYS_mprotect,
    libc::SYS_mremap,
    libc::SYS_munmap,
    libc::SYS_pkey_mprotect,
    libc::SYS_shmat,
];

pub(super) struct Tracee {
    pub(super) thread: Thread,
    pub(super) stepper: Stepper,
    /// The accesses that its next instruction makes, if anybody wants them.
    accesses: Vec<Access>,
    /// RAX at its last stop: the number of the system call, if it is about to make one.
    rax: i64,
    /// A new thread has a SIGSTOP waiting, which is the tracer's and not the program's.
    pub(super) is_new: bool,
}

impl Tracee {
    pub(super) fn new(thread: Thread, is_new: bool) -> Self {
        Self { thread, stepper: Stepper::new(), accesses: Vec::new(), rax: 0, is_new }
    }

    pub(super) fn is_at_syscall(&self, numbers: &[i64]) -> bool {
        self.stepper.is_at_syscall() && numbers.contains(&self.rax)
    }

    /// Retires what the stopped thread has done, and decodes what it does next. Unless it is known
    /// to have `stepped`, it has done something only if it has moved.
    pub(super) fn arrive(&mut self, stepped: bool, system: &mut System<'_>) -> Result<(), Error> {
        let tid = self.thread.tid as pid_t;
        let mut registers = requests::registers(tid).map_err(Error::Engine)?;
        if registers.cs != CS_64_BIT {
            return Err(Error::Not64Bit);
        } else if !stepped && self.stepper.pending().is_some_and(|it| it.ip == registers.rip) {
            return Ok(());
        }
        system.kernel.switch_to(self.thread)?;
        loop {
            self.retire(&registers, stepped, system)?;
            self.prepare(&registers, system)?;
            let bases = [registers.fs_base, registers.gs_base];
            let read = |address, bytes: &mut [u8]| requests::read(tid, address, bytes);
            match self.stepper.emulate_ptwrite(&general(&registers), bases, read) {
                Some(ip) if system.cpu.has_ptwrite() => registers.rip = ip,
                _ => return Ok(()),
            }
            requests::set_ip(tid, registers.rip).map_err(Error::Engine)?;
        }
    }

    /// Retires a system call that does not come back to the program that made it.
    pub(super) fn retire_syscall(&mut self, system: &mut System<'_>) -> Result<(), Error> {
        let Some(syscall) = self.stepper.pending() else { return Ok(()) };
        self.stepper.abandon();
        system.kernel.switch_to(self.thread)?;
        system.cpu.retire(syscall, syscall.next_ip, &[], &mut system.kernel)
    }

    fn retire(
        &mut self,
        now: &user_regs_struct,
        stepped: bool,
        system: &mut System<'_>,
    ) -> Result<(), Error> {
        if system.kernel.needs.registers {
            let mut file = RegisterFile::default();
            (file.general, file.flags) = (general(now), now.eflags & !TRAP_FLAG);
            system.cpu.set_registers(file);
        }
        let may_have_mapped = self.is_at_syscall(&MAPS_CODE);
        let following_ip = self.stepper.pending().map_or(0, |pending| pending.next_ip);
        match self.stepper.retired(now.rip) {
            Some(instruction) => {
                system.cpu.retire(instruction, following_ip, &self.accesses, &mut system.kernel)?
            }
            None if stepped => system.cpu.access(&self.accesses, Ring::User),
            None => {}
        }
        if may_have_mapped { report_code(self.thread, system) } else { Ok(()) }
    }

    fn prepare(&mut self, now: &user_regs_struct, system: &mut System<'_>) -> Result<(), Error> {
        let (tid, needs) = (self.thread.tid as pid_t, system.kernel.needs);
        let fetch = |address, bytes: &mut [u8]| _ = requests::read(tid, address, bytes);
        self.stepper.stop_at(now.rip, Ring::User, now.rcx, fetch);
        self.rax = now.rax as i64;
        if needs.stacks || needs.all_accesses() {
            self.stepper
                .accesses(&general(now), now.fs_base, now.gs_base)
                .clone_into(&mut self.accesses);
        }
        if needs.lookups
            && self.stepper.is_at_syscall()
            && pmu_qemu::user::may_unmap(self.rax, now.r10)
        {
            system.kernel.before_unmap()?;
        }
        system.kernel.before_code(now.rip, self.stepper.pending_code())
    }
}

/// Tells the kernel of all the code that a thread's process has mapped.
pub(super) fn report_code(thread: Thread, system: &mut System<'_>) -> Result<(), Error> {
    let mut mappings = maps::mappings(thread.tid).unwrap_or_default().into_iter();
    mappings.try_for_each(|mapping| system.kernel.map_code(thread, mapping, 0))
}

/// In the processor's order.
fn general(it: &user_regs_struct) -> [u64; 16] {
    [
        it.rax, it.rcx, it.rdx, it.rbx, it.rsp, it.rbp, it.rsi, it.rdi, it.r8, it.r9, it.r10,
        it.r11, it.r12, it.r13, it.r14, it.r15,
    ]
}
