//! Guests under VMX, as far as the PMU is concerned.
//!
//! A hypervisor fills in a [`Vmcs`], and [`Simulator::run_guest`] runs a [`Guest`] from one VM entry
//! to the next exit. Every interrupt causes an exit, and MSR bitmaps are in use.

mod guest;

pub use guest::{Guest, Step};

use crate::Simulator;
use crate::cpu::Cpu;
use crate::fault::Fault;
use alloc::collections::{BTreeMap, BTreeSet};
use alloc::vec::Vec;
use pmu_core::{Interrupted, MsrFault};

/// The encodings of the VMCS fields that the simulator heeds.
#[allow(missing_docs, reason = "they are Intel's names")]
pub mod field {
    pub const GUEST_DEBUGCTL: u32 = 0x2802;
    pub const GUEST_GLOBAL_CTRL: u32 = 0x2808;
    pub const GUEST_RTIT_CTL: u32 = 0x2814;
    pub const GUEST_LBR_CTL: u32 = 0x2816;
    pub const HOST_GLOBAL_CTRL: u32 = 0x2C04;
    pub const PRIMARY_CONTROLS: u32 = 0x4002;
    pub const EXIT_CONTROLS: u32 = 0x400C;
    pub const ENTRY_CONTROLS: u32 = 0x4012;
}

/// The bit of RDPMC exiting in the primary controls.
const RDPMC_EXITING: u32 = 11;

/// The control structure of one virtual CPU. At first its fields are zero, and every access to an
/// MSR exits.
#[derive(Clone, Debug, Default)]
pub struct Vmcs {
    fields: BTreeMap<u32, u64>,
    /// The accesses that do not exit: each MSR, and whether it is a write.
    open: BTreeSet<(u32, bool)>,
    /// The MSRs that an entry loads, with their values.
    pub entry_loads: Vec<(u32, u64)>,
    /// The MSRs that an exit stores, with the values that it last did.
    pub exit_stores: Vec<(u32, u64)>,
    /// The MSRs that an exit loads, with their values.
    pub exit_loads: Vec<(u32, u64)>,
}

impl Vmcs {
    /// VMREAD.
    pub fn read(&self, encoding: u32) -> u64 {
        self.fields.get(&encoding).copied().unwrap_or(0)
    }

    /// VMWRITE.
    pub fn write(&mut self, encoding: u32, value: u64) {
        self.fields.insert(encoding, value);
    }

    /// Sets an MSR's two bits in the bitmaps: whether a read exits, and whether a write does.
    pub fn intercept(&mut self, msr: u32, read: bool, write: bool) {
        for (access, exits) in [((msr, false), read), ((msr, true), write)] {
            _ = if exits { self.open.remove(&access) } else { self.open.insert(access) };
        }
    }

    pub(crate) fn has(&self, controls: u32, bit: u32) -> bool {
        self.read(controls) >> bit & 1 == 1
    }

    fn exits_on(&self, step: &Step) -> bool {
        match *step {
            Step::Run(..) => false,
            Step::Rdmsr(msr) => !self.open.contains(&(msr, false)),
            Step::Wrmsr(msr, _) => !self.open.contains(&(msr, true)),
            Step::Rdpmc(_) => self.has(field::PRIMARY_CONTROLS, RDPMC_EXITING),
            Step::Cpuid(..) | Step::Exiting(_) => true,
        }
    }
}

/// Why a guest has stopped running.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Exit {
    /// It has nothing more to do.
    Halt,
    /// An interrupt stopped it in this state. That is still waiting, for [`Simulator::deliver`].
    Interrupt(Interrupted),
    /// This step did not run. It is the next again, unless the hypervisor
    /// [completes](Guest::complete) it.
    Step(Step),
}

impl Simulator {
    /// Enters a guest, and runs it until it exits. The error is a value in the VMCS that the
    /// processor refuses.
    pub fn run_guest(&self, vmcs: &mut Vmcs, guest: &mut Guest) -> Result<Exit, Fault> {
        self.with(|cpu| {
            let exit = cpu.vm_entry(vmcs).map(|()| run(cpu, vmcs, guest));
            cpu.vm_exit(vmcs).and(exit)
        })
    }
}

fn run(cpu: &mut Cpu, vmcs: &Vmcs, guest: &mut Guest) -> Exit {
    loop {
        if cpu.has_interrupt() {
            return Exit::Interrupt(guest.state());
        }
        let Some(step) = guest.next_step() else { return Exit::Halt };
        let instruction = step.instruction();
        let answer = match step {
            _ if vmcs.exits_on(&step) => return Exit::Step(step),
            Step::Rdmsr(msr) => cpu.untallied(|cpu| cpu.rdmsr(msr)),
            Step::Wrmsr(msr, value) => cpu.untallied(|cpu| cpu.wrmsr(msr, value)).map(|()| 0),
            Step::Rdpmc(index) => cpu.untallied(|cpu| cpu.rdpmc(index, instruction.ring)),
            Step::Run(_, times) => {
                guest.advance(cpu.retire(&instruction, times));
                cpu.draw_surprise();
                continue;
            }
            Step::Cpuid(..) | Step::Exiting(_) => return Exit::Step(step),
        };
        cpu.retire(&instruction, answer.is_ok().into());
        guest.complete(answer.map_err(|_| MsrFault));
    }
}
