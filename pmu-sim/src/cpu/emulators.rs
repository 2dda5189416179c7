//! What an emulator of whole machines needs, to run ahead of the simulator and catch up in bulk.

use super::Cpu;
use crate::Simulator;
use crate::instruction::{Branch, Instruction};
use crate::machine::profile::ones;
use crate::signal::Signal;
use pmu_core::{Interrupted, Ring};

const BRANCHES: [Branch; 8] = [
    Branch::Taken,
    Branch::NotTaken,
    Branch::Jump,
    Branch::IndirectJump,
    Branch::Call,
    Branch::IndirectCall,
    Branch::Return,
    Branch::Far,
];

/// What the PMU wants to know of the code that runs next. It holds until an MSR is written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Outlook {
    /// Whether a counter is running.
    pub counts: bool,
    /// Whether the LBRs are recording.
    pub records_branches: bool,
    /// Whether a counter detects edges, and so depends on the order of instructions.
    pub minds_order: bool,
    /// No fewer instructions than this can make a counter request a PMI, if each takes one cycle
    /// and misses nowhere.
    pub instructions_to_pmi: u64,
}

impl Simulator {
    /// See [`Outlook`].
    pub fn outlook(&self) -> Outlook {
        self.with(|cpu| {
            cpu.find_running();
            let records_in = |ring| cpu.lbr_filter.kinds_in(ring) != 0;
            Outlook {
                counts: !cpu.running.is_empty(),
                records_branches: records_in(Ring::Kernel) || records_in(Ring::User),
                minds_order: cpu.running.iter().any(|running| running.edge),
                instructions_to_pmi: cpu.instructions_to_pmi(),
            }
        })
    }

    /// Shows the LBRs an interrupt or an exception that did not come from the simulator. No
    /// instruction retires.
    pub fn divert(&self, from: Interrupted, to: Interrupted) {
        self.with(|cpu| cpu.record_interrupt(from, to));
    }
}

impl Cpu {
    fn instructions_to_pmi(&self) -> u64 {
        let interrupting = self.running.iter().filter(|running| self.interrupts(running.bit));
        let distances = interrupting.filter_map(|running| {
            let most = match running.is_a_sum() {
                true => self.most_in_an_instruction(running.signal?),
                false => 1,
            };
            let value = self.registers.counters[running.bit as usize].value;
            Some((ones(self.profile.width(running.bit)) - value).checked_div(most)? + 1)
        });
        distances.fold(self.instructions_to_next_arrival(), u64::min)
    }

    fn most_in_an_instruction(&self, signal: Signal) -> u64 {
        let busiest = Instruction::at(0, Ring::Kernel).load().store();
        let occurrences = BRANCHES.map(|kind| {
            signal.occurrences(
                &busiest.branch(kind, 0),
                self.profile.design.width(),
                self.last_level,
            )
        });
        occurrences.into_iter().fold(0, u8::max).into()
    }
}

#[cfg(feature = "decode")]
impl Instruction {
    /// The instruction that is all of `code`, in 64-bit mode or else in the widest mode in which it
    /// has that length. A direct branch is taken. What is no instruction is a plain one.
    pub fn decode(ip: u64, ring: Ring, code: &[u8]) -> Self {
        use iced_x86::{Decoder, DecoderOptions, InstructionInfoFactory};
        let in_mode = |bits| Decoder::with_ip(bits, code, ip, DecoderOptions::NONE).decode();
        let mut readings = [64, 32, 16].into_iter().map(in_mode);
        let Some(decoded) = readings.find(|it| !it.is_invalid() && it.len() == code.len()) else {
            return Self::at(ip, ring).of_length(code.len() as u8);
        };
        let found = crate::decode::classify(&mut InstructionInfoFactory::new(), &decoded, ring);
        match found.branch {
            Some(Branch::NotTaken) => found.branch(Branch::Taken, decoded.near_branch_target()),
            Some(kind @ (Branch::Jump | Branch::Call)) => {
                found.branch(kind, decoded.near_branch_target())
            }
            _ => found,
        }
    }
}
