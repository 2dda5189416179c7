//! What will arrive after some more instructions: a PMI that is skidding, and injected surprises.

use crate::cpu::Cpu;
use crate::hostility::{Moment, Surprise};
use crate::instruction::Instruction;
use crate::registers::layout::{debugctl, global};
use core::ops::Range;
use pmu_core::Ring;

pub(super) const MOST_PLANNED: usize = 32;
/// Where firmware's code runs.
pub(in crate::cpu) const SMM_CODE: Range<u64> = 0x3_8000..0xA_0000;

#[derive(Clone, Copy)]
pub(super) enum Arrival {
    Pmi,
    TraceResumes,
    Surprise(Surprise),
}

impl Cpu {
    pub(crate) fn plan_surprise(&mut self, moment: Moment, surprise: Surprise) {
        self.plan(moment, Arrival::Surprise(surprise));
    }

    pub(super) fn plan(&mut self, moment: Moment, arrival: Arrival) {
        let is_full = self.lines.planned.len() >= MOST_PLANNED;
        match (moment, arrival) {
            (Moment::AfterInstructions(0), _) => self.arrive(arrival),
            // It merges with one of the many that are on their way.
            (_, Arrival::Pmi) if is_full => {}
            _ => self.lines.planned.push((moment, arrival)),
        }
    }

    pub(in crate::cpu) fn instructions_to_next_arrival(&self) -> u64 {
        let instructions = |(moment, _): &(Moment, Arrival)| match moment {
            Moment::AfterInstructions(left) => Some(*left),
            Moment::AfterAccesses(_) => None,
        };
        self.lines.planned.iter().filter_map(instructions).min().unwrap_or(u64::MAX).max(1)
    }

    pub(in crate::cpu) fn pass_instructions(&mut self, instructions: u64) {
        for (moment, _) in &mut self.lines.planned {
            if let Moment::AfterInstructions(left) = moment {
                *left = left.saturating_sub(instructions);
            }
        }
        self.arrive_if(|moment, _| moment == Moment::AfterInstructions(0));
    }

    /// Lets happen what was planned, or is drawn, for just before a register access.
    pub(crate) fn approach_access(&mut self) {
        self.arrive_if(|moment, _| moment == Moment::AfterAccesses(0));
        for (moment, _) in &mut self.lines.planned {
            if let Moment::AfterAccesses(left) = moment {
                *left = left.saturating_sub(1);
            }
        }
        self.draw_surprise();
    }

    /// Handlers are spared, or a high rate would keep the processor in them for ever.
    pub(crate) fn draw_surprise(&mut self) {
        let one_in = self.hostility.surprises_one_in;
        if one_in != 0 && !self.lines.nmis_blocked && self.random.u32(..one_in) == 0 {
            let choices = [
                Surprise::ForeignNmi,
                Surprise::SpuriousPmi,
                Surprise::PmiArrives,
                Surprise::StatusBits(global::COND_CHGD),
            ];
            let surprise = choices[self.random.u32(..choices.len() as u32) as usize];
            self.arrive(Arrival::Surprise(surprise));
        }
    }

    fn arrive_if(&mut self, is_due: impl Fn(Moment, Arrival) -> bool) {
        while let Some(index) =
            self.lines.planned.iter().position(|&(moment, arrival)| is_due(moment, arrival))
        {
            let (_, arrival) = self.lines.planned.remove(index);
            self.arrive(arrival);
        }
    }

    fn arrive(&mut self, arrival: Arrival) {
        match arrival {
            Arrival::Pmi | Arrival::Surprise(Surprise::SpuriousPmi) => self.deliver_pmi(),
            Arrival::Surprise(Surprise::ForeignNmi) => self.lines.nmi_foreign = true,
            Arrival::Surprise(Surprise::PmiArrives) => {
                self.arrive_if(|_, arrival| matches!(arrival, Arrival::Pmi))
            }
            Arrival::Surprise(Surprise::StatusBits(bits)) => {
                self.registers.global_status |= bits;
                self.running_is_stale = true;
            }
            Arrival::Surprise(Surprise::StuckStatusBits(bits)) => self.lines.stuck_status |= bits,
            Arrival::Surprise(Surprise::Smi(instructions)) => {
                self.run_firmware(instructions.into(), Ring::Kernel)
            }
            Arrival::Surprise(Surprise::UserSmi(instructions)) => {
                self.run_firmware(instructions.into(), Ring::User)
            }
            Arrival::Surprise(Surprise::DamagedRecord { offset, value }) => {
                self.pebs.damage = Some((offset, value))
            }
            Arrival::Surprise(Surprise::MovedPebsIndex(bytes)) => self.move_pebs_index(bytes),
            Arrival::Surprise(Surprise::TraceOverflow(instructions)) => {
                self.begin_trace_overflow();
                self.plan(Moment::AfterInstructions(instructions.into()), Arrival::TraceResumes);
            }
            Arrival::TraceResumes => self.end_trace_overflow(),
            Arrival::Surprise(Surprise::TraceError) => self.fail_trace(),
        }
    }

    fn run_firmware(&mut self, instructions: u64, ring: Ring) {
        self.truth.smis += 1;
        if self.registers.debugctl & debugctl::FREEZE_WHILE_SMM != 0 {
            // Intel's manual has RSM set the enable bits, not restore them.
            self.registers.global_ctrl |= self.profile.counters;
            self.running_is_stale = true;
            self.time_stamp = self.time_stamp.wrapping_add(instructions);
        } else {
            // The records of the instruction before the SMI are still to be made, and are not firmware's.
            let triggered = core::mem::take(&mut self.pebs.triggered);
            self.hide_smm_from_trace(true);
            self.retire_uninterrupted(&Instruction::at(SMM_CODE.start, ring), instructions);
            self.hide_smm_from_trace(false);
            self.pebs.triggered = triggered;
        }
    }

    pub(crate) fn retire_uninterrupted(&mut self, first: &Instruction, times: u64) {
        let mut done = 0;
        while done < times {
            done += self.retire(&first.advanced(done), times - done);
        }
    }
}
