//! What a guest is to run, and what it has really run.

use crate::Simulator;
use crate::cpu::Retired;
use crate::instruction::Instruction;
use alloc::collections::VecDeque;
use alloc::vec::Vec;
use pmu_core::{Interrupted, MsrFault, Ring};

/// One thing that a guest does. Its accesses are single instructions in its ring 0.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Step {
    /// So many instructions like this one, as for [`Simulator::repeat`].
    Run(Instruction, u64),
    /// RDMSR of this register.
    Rdmsr(u32),
    /// WRMSR of this register, with this value.
    Wrmsr(u32, u64),
    /// RDPMC with this ECX.
    Rdpmc(u32),
    /// CPUID of this leaf and subleaf, which always exits.
    Cpuid(u32, u32),
    /// Any other instruction that always exits, such as an access to an emulated device.
    Exiting(Instruction),
    /// A debug exception that the guest takes itself, with no exit. No instruction retires.
    DebugException,
}

impl Step {
    /// Its first or only instruction.
    pub const fn instruction(&self) -> Instruction {
        match *self {
            Self::Run(instruction, _) | Self::Exiting(instruction) => instruction,
            _ => Instruction::at(Simulator::KERNEL_IP, Ring::Kernel),
        }
    }
}

/// The code of one virtual CPU. It may run on any simulator, and move between them.
#[derive(Clone, Debug, Default)]
pub struct Guest {
    steps: VecDeque<Step>,
    last: Option<Instruction>,
    answers: Vec<Result<u64, MsrFault>>,
    user: Retired,
    kernel: Retired,
}

impl Guest {
    /// Adds to what it is to run.
    pub fn push(&mut self, step: Step) {
        if !matches!(step, Step::Run(_, 0)) {
            self.steps.push_back(step);
        }
    }

    /// Drops what it has yet to run.
    pub fn skip_rest(&mut self) {
        self.steps.clear();
    }

    pub(super) fn skip_step(&mut self) {
        self.steps.pop_front();
    }

    /// Ends the step that exited, with the value that it reads or else 0, or with a #GP. No counter
    /// sees that.
    pub fn complete(&mut self, answer: Result<u64, MsrFault>) {
        self.answers.push(answer);
        match answer {
            Ok(_) => self.advance(1),
            Err(MsrFault) => self.skip_step(),
        }
    }

    /// What each step but a [`Run`](Step::Run) has given, since the last call.
    pub fn take_answers(&mut self) -> Vec<Result<u64, MsrFault>> {
        core::mem::take(&mut self.answers)
    }

    /// All that it has run in `ring`, with what the hypervisor has completed for it.
    pub const fn truth(&self, ring: Ring) -> Retired {
        match ring {
            Ring::User => self.user,
            Ring::Kernel => self.kernel,
        }
    }

    pub(super) fn next_step(&self) -> Option<Step> {
        self.steps.front().copied()
    }

    pub(super) fn state(&self) -> Interrupted {
        let after_last = self.last.map(|last| Interrupted::at(last.next_ip, last.next_ring));
        after_last.unwrap_or(Interrupted::at(Simulator::KERNEL_IP, Ring::Kernel)).in_guest()
    }

    /// Passes so many instructions of the next step, at least one.
    pub(super) fn advance(&mut self, done: u64) {
        let Some(step) = self.steps.pop_front() else { return };
        let first = step.instruction();
        if first.ring == Ring::User { &mut self.user } else { &mut self.kernel }.add(&first, done);
        self.last = Some(first.advanced(done - 1));
        if let Step::Run(_, times) = step
            && done < times
        {
            self.steps.push_front(Step::Run(first.advanced(done), times - done));
        }
    }
}
