//! The simulator as a [`Subject`].

use crate::program::{Effect, RSI};
use crate::{MEMORY_BYTES, NmiHandler, Program, Subject, msr};
use alloc::vec::Vec;
use pmu_core::{Cpuid, Hardware, MsrFault, PinnedMemory, Ring};
use pmu_sim::{Branch, Instruction, Machine, Simulator};

const CODE: u64 = 0x40_0000;

/// A simulated processor.
pub struct Simulated(Simulator);

impl Simulated {
    /// The machine, as firmware leaves it.
    pub fn new(machine: Machine) -> Self {
        Self(Simulator::new(machine))
    }

    /// The simulator behind it.
    pub fn simulator(&self) -> &Simulator {
        &self.0
    }

    /// A WRMSR that starts counters is counted, and one that stops them is not. A trace starts
    /// after the WRMSR that enables it.
    fn write(&self, instruction: Instruction, address: u32, value: u64) -> Result<(), MsrFault> {
        let starts_trace = address == msr::RTIT_CTL && value & msr::TRACE_ON != 0;
        if starts_trace {
            self.0.execute(instruction);
        }
        let result = self.0.write_msr(address, value);
        if !starts_trace {
            self.0.execute(instruction);
        }
        result.map_err(|_| MsrFault)
    }
}

impl Subject for Simulated {
    fn cpuid(&self, leaf: u32, subleaf: u32) -> Cpuid {
        self.0.cpuid(leaf, subleaf)
    }

    fn rdmsr(&self, msr: u32) -> Result<u64, MsrFault> {
        self.0.read_msr(msr).map_err(|_| MsrFault)
    }

    unsafe fn wrmsr(&self, msr: u32, value: u64) -> Result<(), MsrFault> {
        self.0.write_msr(msr, value).map_err(|_| MsrFault)
    }

    fn rdpmc(&self, index: u32) -> Result<u64, MsrFault> {
        self.0.read_pmc(index, Ring::Kernel).map_err(|_| MsrFault)
    }

    fn read_lvt(&self) -> u32 {
        self.0.read_lvt()
    }

    fn mask_lvt(&self, is_masked: bool) {
        // SAFETY: neither field is reserved.
        unsafe { self.0.write_lvt(msr::LVT_NMI | if is_masked { msr::LVT_MASKED } else { 0 }) }
    }

    fn timestamp(&self) -> u64 {
        self.0.timestamp()
    }

    fn spin(&self, turns: u64) {
        self.0.spin(turns);
    }

    fn on_nmi(&self, handler: NmiHandler) {
        self.0.on_interrupt(move |interrupt| handler(interrupt.state));
    }

    unsafe fn memory(&self) -> PinnedMemory {
        self.0.pin(MEMORY_BYTES)
    }

    fn code_address(&self) -> u64 {
        CODE
    }

    unsafe fn run(&self, program: &Program) -> Result<(), MsrFault> {
        let (mut result, mut turns, mut returns, mut next) = (Ok(()), 0, Vec::new(), 0);
        while let Some((_, step)) = program.step_at(next) {
            next = step.offset + step.length;
            let at = Instruction::at(CODE + step.offset as u64, Ring::Kernel);
            let plain = at.of_length(step.length as u8);
            let to = |kind, offset: usize| plain.branch(kind, CODE + offset as u64);
            let instruction = match step.effect {
                Effect::Plain(count) => {
                    self.0.repeat(at.of_length((step.length / count) as u8), count as u64);
                    continue;
                }
                Effect::Wrmsr(address, value) => {
                    result = result.and(self.write(plain, address, value));
                    continue;
                }
                Effect::Set(register, value) => {
                    turns = if register == RSI { value } else { turns };
                    plain.setting(register, value.into())
                }
                Effect::Load => plain.load_from(CODE),
                Effect::Store => plain.store(),
                Effect::Ptwrite(value) => plain.ptwrite_32(value),
                Effect::CountDown => {
                    turns -= 1;
                    plain.setting(RSI, turns.into())
                }
                Effect::Repeat(_) if turns == 0 => to(Branch::NotTaken, next),
                Effect::Repeat(start) => {
                    next = start;
                    to(Branch::Taken, next)
                }
                Effect::Branch(kind @ (Branch::Call | Branch::IndirectCall), target) => {
                    returns.push(core::mem::replace(&mut next, target));
                    to(kind, next).store()
                }
                Effect::Branch(kind, target) => {
                    next = target;
                    to(kind, next)
                }
                Effect::Return => {
                    // The last one leaves the program.
                    next = returns.pop().unwrap_or(Program::MOST_BYTES);
                    to(Branch::Return, next).load()
                }
            };
            self.0.execute(instruction);
        }
        result
    }
}
