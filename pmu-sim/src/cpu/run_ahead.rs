//! A lower bound on the instructions until the next PMI.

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
    pub(crate) fn is_counting(&mut self) -> bool {
        self.find_running();
        !self.running.is_empty()
    }

    pub(crate) fn is_recording_branches(&mut self) -> bool {
        self.find_running();
        [Ring::Kernel, Ring::User].into_iter().any(|ring| self.lbr_filter.kinds_in(ring) != 0)
    }

    /// No fewer instructions than this can make a counter request a PMI.
    pub(crate) fn instructions_to_pmi(&mut self) -> u64 {
        self.find_running();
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
