//! How far off the next PMI is, at the least.

use super::Cpu;
use crate::bits::ones;
use crate::instruction::{Branch, Instruction};
use crate::signal::Signal;
use pmu_core::Ring;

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

impl Cpu {
    /// Whether a counter runs, whether the LBRs record, and whether a counter detects edges.
    pub(crate) fn interests(&mut self) -> [bool; 3] {
        self.find_running();
        let records_in = |ring| self.lbr_filter.kinds_in(ring) != 0;
        [
            !self.running.is_empty(),
            records_in(Ring::Kernel) || records_in(Ring::User),
            self.running.iter().any(|running| running.edge),
        ]
    }

    /// No fewer instructions than this can make a counter request a PMI.
    pub(crate) fn instructions_to_pmi(&self) -> u64 {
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
