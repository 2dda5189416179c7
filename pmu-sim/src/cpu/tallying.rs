//! Retiring real code by the tally, and telling how much of it can pass unnoticed.

use super::Cpu;
use super::counting::Running;
use crate::bits::ones;
use crate::data::MemoryLevel;
use crate::instruction::Instruction;
use crate::signal::Signal;
use crate::tally::{Room, Tally};
use pmu_core::Ring;

impl Cpu {
    /// How much user code can retire as one tally; `None` if each instruction must be looked at.
    pub(crate) fn room(&mut self) -> Option<Room> {
        if self.has_interrupt()
            || self.hostility.surprises_one_in != 0
            || self.pebs.has_late_record()
        {
            return None;
        }
        self.find_running();
        let width = u64::from(self.profile.design.width());
        let mut room = Room {
            instructions: self.instructions_to_next_arrival() - 1,
            loads: u64::MAX,
            stores: u64::MAX,
            branches: u64::MAX,
            slots: u64::MAX,
            mishaps: u64::MAX,
        };
        for running in self.running.iter().filter(|running| running.counts_in(Ring::User)) {
            if !running.is_a_sum() {
                return None;
            }
            let Some(signal) = running.signal else { continue };
            let value = self.registers.counters[running.bit as usize].value;
            let is_armed = self.pebs.is_armed(running.bit);
            let left = if is_armed { 0 } else { ones(self.profile.width(running.bit)) - value };
            let left = left / self.machine.gain.max(1);
            let limit = |room: &mut u64, most: u64| *room = most.min(*room);
            match signal {
                Signal::Instructions => limit(&mut room.instructions, left),
                Signal::Branches(_) | Signal::AllBranches => limit(&mut room.branches, left),
                Signal::Loads | Signal::LoadHits(None, _) => limit(&mut room.loads, left),
                Signal::SlowLoads(threshold) if threshold < MemoryLevel::L1.latency() => {
                    limit(&mut room.loads, left)
                }
                Signal::Stores | Signal::SampledStores => limit(&mut room.stores, left),
                Signal::LoadsOrStores => {
                    limit(&mut room.loads, left / 2);
                    limit(&mut room.stores, left / 2);
                }
                Signal::Cycles | Signal::RecoveryCycles | Signal::EmptyCycles => {
                    limit(&mut room.slots, left.saturating_mul(width))
                }
                Signal::Slots | Signal::SlotClass(_) | Signal::Issued | Signal::RecoverySlots => {
                    limit(&mut room.slots, left)
                }
                Signal::Misses(..)
                | Signal::LoadHits(..)
                | Signal::Mispredicted(_)
                | Signal::SlowLoads(_) => limit(&mut room.mishaps, left),
            }
        }
        Some(room)
    }

    /// Retires what fitted the [`room`](Self::room), or else the one instruction at `ip`.
    pub(crate) fn retire_tally(&mut self, tally: &Tally, ring: Ring, ip: u64) {
        self.find_running();
        let requesting = self.count_tally(tally, ring);
        self.pass_instructions(tally.instructions);
        self.conclude(&Instruction::at(ip, ring), requesting, tally.cycles);
    }

    /// Retires and records one instruction of real code, whose events are in `tally`.
    pub(crate) fn retire_one(&mut self, tally: &Tally, instruction: &Instruction) {
        self.find_running();
        self.land_late_record_before(instruction);
        let requesting = self.count_tally(tally, instruction.ring);
        self.record(instruction, 1);
        self.pass_instructions(1);
        self.conclude(instruction, requesting, tally.cycles);
    }

    /// Returns the counters that request a PMI.
    fn count_tally(&mut self, tally: &Tally, ring: Ring) -> u64 {
        let mut requesting = 0;
        for index in 0..self.running.len() {
            let running = self.running[index];
            if !running.counts_in(ring) {
                continue;
            }
            let mut added = running.signal.map_or(0, |signal| signal.total(tally));
            if !running.is_a_sum() {
                added = self.cycles_that_count(&running, added, tally.cycles);
            }
            let added = added * self.machine.gain;
            requesting |= self.add(&running, added.into(), |class| tally.slots[class]);
        }
        let retired = self.truth.ring(ring);
        for (total, added) in [
            (&mut retired.instructions, tally.instructions),
            (&mut retired.branches, tally.branches.iter().sum()),
            (&mut retired.loads, tally.loads),
            (&mut retired.stores, tally.stores),
            (&mut self.time_stamp, tally.cycles),
        ] {
            *total = total.wrapping_add(added);
        }
        requesting
    }

    /// What a counter with a threshold or an edge adds for one instruction. Its events come as
    /// early in its cycles as they can. If it ends no cycle, they wait for the next one that does.
    fn cycles_that_count(&mut self, running: &Running, events: u64, mut cycles: u64) -> u64 {
        let width = self.profile.design.width().into();
        let peak = running.signal.map_or(u64::MAX, |signal| signal.most_in_a_cycle(width));
        let counter = &mut self.registers.counters[running.bit as usize];
        counter.events_this_cycle += events;
        let mut added = 0;
        while cycles > 0 {
            let each = counter.events_this_cycle.min(peak);
            let alike = counter.events_this_cycle.checked_div(each).unwrap_or(cycles).min(cycles);
            let holds = running.holds(each);
            added += match running.edge {
                true => u64::from(holds && !counter.was_true),
                false => u64::from(holds) * alike,
            };
            counter.was_true = holds;
            counter.events_this_cycle -= each * alike;
            cycles -= alike;
        }
        added
    }
}
