//! What becomes of the thread's instructions for the length of one call.

use super::controls::{self, fault_on_cpuid, fault_on_rdtsc, set_trap_flag};
use super::steps::{Steps, byte_at};
use pmu_core::{Interrupted, Ring};
use pmu_sim::internal::Pipeline;
use pmu_sim::trap::{Registers, Trapped};
use pmu_sim::{Fault, Simulator};
use std::cell::{Cell, RefCell};
use std::ptr;

pub(super) type Recover = fn(u64) -> Option<u64>;

#[derive(Clone, Copy, Default)]
pub(super) struct Mode {
    pub(super) counts_in: Option<Ring>,
    pub(super) is_modelled: bool,
    /// Set while privileged instructions are answered.
    pub(super) recover: Option<Recover>,
    pub(super) cpuid_faults: bool,
}

impl Mode {
    /// Where CPUID cannot be made to fault, single steps are the only way to see it coming.
    fn looks_for_cpuid(self) -> bool {
        self.recover.is_some() && !self.cpuid_faults
    }

    pub(super) fn enter(self) {
        fault_on_cpuid(self.cpuid_faults);
        fault_on_rdtsc(self.recover.is_some());
        set_trap_flag(self.counts_in.is_some() || self.looks_for_cpuid());
    }
}

pub(super) struct Scope<'a> {
    pub(super) simulator: &'a Simulator,
    pub(super) mode: Mode,
    pub(super) steps: RefCell<Steps>,
    pub(super) model: Option<RefCell<Pipeline>>,
    pub(super) fault: Cell<Option<Fault>>,
}

thread_local! {
    pub(super) static SCOPE: Cell<*const Scope<'static>> = const { Cell::new(ptr::null()) };
}

pub(super) fn current_scope<'a>() -> Option<&'a Scope<'a>> {
    // SAFETY: the pointer is set only while `within`, further up this thread's stack, keeps the
    // scope alive, and the callers here do not keep the reference.
    unsafe { SCOPE.get().cast::<Scope<'a>>().as_ref() }
}

impl Scope<'_> {
    pub(super) fn after_step(&self, registers: &mut Registers) {
        // The simulator's own code is being stepped, and cannot be entered twice.
        if self.simulator.is_busy() {
            return self.steps.borrow_mut().stepper.abandon();
        }
        self.catch_up(registers);
        self.arrive(registers.rip, registers);
        loop {
            let after_ptwrite = self.steps.borrow_mut().emulate_ptwrite(self.simulator, registers);
            if let Some(ip) = after_ptwrite {
                registers.rip = ip;
            } else if self.mode.looks_for_cpuid()
                && let Some(cpuid @ (Trapped::Cpuid, _)) = decode(registers.rip)
            {
                self.emulate(cpuid, registers);
            } else {
                return;
            }
            self.arrive(registers.rip, registers);
        }
    }

    /// Returns whether the instruction was one to answer.
    pub(super) fn after_fault(&self, registers: &mut Registers, stepping: bool) -> bool {
        let Some(instruction) = self.mode.recover.and_then(|_| decode(registers.rip)) else {
            return false;
        };
        if stepping {
            self.catch_up(registers);
        }
        self.emulate(instruction, registers);
        if stepping {
            // An instruction that never ran raises no single-step trap.
            self.after_step(registers);
        }
        if !stepping || self.mode.counts_in.is_none() {
            self.simulator.deliver(Interrupted::at(registers.rip, Ring::Kernel));
        }
        true
    }

    /// Linux raises no trap between a system call and the instruction after it.
    fn catch_up(&self, registers: &Registers) {
        let steps = self.steps.borrow();
        let stepper = &steps.stepper;
        let skipped = stepper
            .pending()
            .filter(|syscall| stepper.is_at_syscall() && syscall.next_ip != registers.rip);
        drop(steps);
        if let Some(syscall) = skipped {
            self.arrive(syscall.next_ip, registers);
        }
    }

    fn arrive(&self, ip: u64, registers: &Registers) {
        let Some(ring) = self.mode.counts_in else { return };
        let (retired, accesses) = self.steps.borrow_mut().arrive(ip, ring, registers);
        match (retired, &self.model) {
            (Some(instruction), Some(model)) => {
                model.borrow_mut().retire(instruction, accesses.all())
            }
            (Some(instruction), None) => self.simulator.execute(accesses.locate(instruction)),
            (None, Some(model)) => model.borrow_mut().touch(accesses.all()),
            (None, None) => {}
        }
    }

    fn emulate(&self, instruction: (Trapped, u64), registers: &mut Registers) {
        // The process's own clocks keep the real time.
        if let (read @ (Trapped::Rdtsc | Trapped::Rdtscp), length) = instruction
            && controls::vdso().contains(&registers.rip)
        {
            let (time_stamp, processor) = controls::real_time_stamp();
            let [rax, rcx, rdx, ..] = &mut registers.general;
            (*rax, *rdx) = (time_stamp & 0xFFFF_FFFF, time_stamp >> 32);
            if read == Trapped::Rdtscp {
                *rcx = processor.into();
            }
            registers.rip += length;
            return;
        }
        let Err(fault) = self.simulator.emulate(instruction, registers) else { return };
        self.steps.borrow_mut().stepper.abandon();
        registers.rip =
            self.mode.recover.and_then(|recover| recover(registers.rip)).unwrap_or_else(|| {
                self.fault.set(self.fault.get().or(Some(fault)));
                registers.rip + instruction.1
            });
    }
}

fn decode(ip: u64) -> Option<(Trapped, u64)> {
    Trapped::decode(|offset| byte_at(ip + offset))
}
