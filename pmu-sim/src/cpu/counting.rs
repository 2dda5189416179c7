//! Retiring instructions. They go in batches, which end only where something happens.

use super::Cpu;
use crate::bits::ones;
use crate::fault::Warning;
use crate::instruction::{Branch, Instruction};
use crate::registers::FIXED;
use crate::signal::{Signal, counts_cycles_by_inversion};
use pmu_core::Ring;

const RING_0: u8 = 1;
const OUTER_RINGS: u8 = 2;
pub(super) const COUNTERS_FROZEN: u64 = 1 << 59;

/// A counter that is enabled, with its settings decoded.
#[derive(Clone, Copy)]
pub(super) struct Running {
    pub(super) bit: u32,
    rings: u8,
    interrupts: bool,
    /// Whether it does PEBS.
    pub(super) is_precise: bool,
    pub(super) signal: Option<Signal>,
    /// For scripted events: the event's code, and the extra register that it consults.
    pub(super) code: u16,
    filter: Option<u32>,
    threshold: u8,
    equal: bool,
    invert: bool,
    pub(super) edge: bool,
}

impl Running {
    pub(super) fn counts_in(&self, ring: Ring) -> bool {
        self.rings & if ring == Ring::Kernel { RING_0 } else { OUTER_RINGS } != 0
    }

    /// Whether its condition holds in a cycle with so many events.
    pub(super) fn holds(&self, events: u64) -> bool {
        match u64::from(self.threshold) {
            0 => events > 0,
            threshold if self.equal => (events == threshold) != self.invert,
            threshold => (events >= threshold) != self.invert,
        }
    }

    /// Whether it just adds up its events, however they fall into cycles.
    pub(super) fn is_a_sum(&self) -> bool {
        let counts_cycles = || self.signal.is_some_and(|signal| signal.most_in_a_cycle(2) == 1);
        !self.edge
            && (self.threshold == 0 || self.threshold == 1 && !self.invert && counts_cycles())
    }
}

impl Cpu {
    /// The rings in which a counter's own controls let it count.
    pub(super) fn rings(&self, bit: u32) -> u8 {
        if let Some(m) = bit.checked_sub(FIXED) {
            return (self.registers.fixed_control >> (4 * m)) as u8 & (RING_0 | OUTER_RINGS);
        }
        let has =
            |field: u32| u8::from(self.registers.counters[bit as usize].selector >> field & 1 == 1);
        has(22) * (has(17) * RING_0 + has(16) * OUTER_RINGS)
    }

    /// Whether a counter's overflow requests a PMI.
    pub(super) fn interrupts(&self, bit: u32) -> bool {
        match bit.checked_sub(FIXED) {
            Some(m) => self.registers.fixed_control >> (4 * m + 3) & 1 == 1,
            None => self.registers.counters[bit as usize].selector >> 20 & 1 == 1,
        }
    }

    /// Retires up to `times` instructions like `first`, and returns how many. It stops early when
    /// an interrupt can be taken.
    pub(crate) fn retire(&mut self, first: &Instruction, times: u64) -> u64 {
        let mut done = 0;
        while done < times {
            done += self.retire_batch(&first.advanced(done), times - done);
            if self.has_interrupt() {
                break;
            }
        }
        done
    }

    fn retire_batch(&mut self, instruction: &Instruction, most: u64) -> u64 {
        self.find_running();
        self.land_late_record_before(instruction);
        let most = if self.traces_singly(instruction) { 1 } else { most };
        let mut batch = most.min(self.instructions_to_next_arrival());
        for index in 0..self.running.len() {
            batch = batch.min(self.longest_batch(&self.running[index], instruction));
        }
        let mut requesting = 0;
        for index in 0..self.running.len() {
            let running = self.running[index];
            requesting |= self.count(&running, instruction, batch);
        }
        self.truth.ring(instruction.ring).add(instruction, batch);
        self.time_stamp = self.time_stamp.wrapping_add(batch);

        self.record(instruction, batch);
        self.pass_instructions(batch);
        self.conclude(&instruction.advanced(batch - 1), requesting, 1);
        batch
    }

    /// Does what the counters asked for in the instruction that has just retired.
    pub(super) fn conclude(&mut self, instruction: &Instruction, requesting: u64, cycles: u64) {
        if requesting != 0 || self.is_triggered() {
            self.truth.last_overflow_ip = Some(instruction.ip);
        }
        if self.is_triggered() {
            self.make_records(instruction, cycles);
        }
        instruction.write_register(&mut self.register_file.general);
        if requesting != 0 {
            self.request_pmi(requesting);
        }
    }

    pub(super) fn find_running(&mut self) {
        if !core::mem::take(&mut self.running_is_stale) {
            return;
        }
        self.running.clear();
        self.find_lbr_filter_again();
        let enabled = match self.profile.version {
            1 => u64::MAX,
            _ if self.registers.status & COUNTERS_FROZEN != 0 => 0,
            _ => self.registers.control,
        };
        let design = self.profile.design;
        for bit in self.counter_bits().filter(|bit| enabled >> bit & 1 == 1) {
            let rings = self.rings(bit);
            if rings == 0 {
                continue;
            }
            self.audit_running(bit);
            if self.machine.dead_counters >> bit & 1 == 1 {
                continue;
            }
            let selector = self.registers.counters[bit as usize].selector;
            let [event, umask, _, threshold, ..] = selector.to_le_bytes();
            if bit < FIXED && design.counters_for(event, umask, threshold) >> bit & 1 == 0 {
                self.warn(Warning::MisplacedEvent { counter: bit, code: selector as u16 });
                continue;
            }
            let filter = design.filter_for(event, umask);
            let filter_value = filter.and_then(|address| self.stored(address)).unwrap_or(0);
            let signal = match bit.checked_sub(FIXED) {
                Some(m) => Signal::of_fixed_counter(m),
                None => Signal::of_selector(design, selector, filter_value),
            };
            let is_precise = self.audit_precise(bit, signal);
            let is_cycles = counts_cycles_by_inversion(selector);
            self.running.push(Running {
                bit,
                rings,
                interrupts: self.interrupts(bit),
                is_precise,
                signal: signal.filter(|signal| is_precise || !signal.needs_pebs()),
                code: selector as u16,
                filter,
                threshold: if is_cycles { 0 } else { threshold },
                equal: selector >> 36 & 1 == 1,
                invert: selector >> 23 & 1 == 1,
                edge: selector >> 18 & 1 == 1,
            });
        }
    }

    /// What a counter adds in this instruction's cycle, and whether its condition holds there;
    /// `None` if it does not count in that ring.
    fn step(&self, running: &Running, instruction: &Instruction) -> Option<(u64, bool)> {
        if !running.counts_in(instruction.ring) {
            return None;
        }
        let mut events = running.signal.map_or(0, |signal| self.occurrences(signal, instruction));
        if running.signal.is_none_or(Signal::is_a_miss) {
            events = events.max(self.scripted(running, instruction));
        }
        if instruction.branch == Some(Branch::Far) && instruction.ring == Ring::Kernel {
            events += u8::from(self.overcounts_far_transfers(running.signal));
        }
        let holds = running.holds(events.into());
        let was_true = self.registers.counters[running.bit as usize].was_true;
        let added = match running.threshold {
            _ if running.edge => u8::from(holds && !was_true),
            0 => events,
            _ => holds.into(),
        };
        Some((u64::from(added) * self.machine.gain, holds))
    }

    /// Erratum SRF7, of the Atom servers: IRET, VM entries and their like count more than once.
    fn overcounts_far_transfers(&self, signal: Option<Signal>) -> bool {
        matches!(
            (self.profile.model, signal),
            (0xAF | 0xDD, Some(Signal::Instructions)) | (0xAF, Some(Signal::AllBranches))
        )
    }

    fn occurrences(&self, signal: Signal, instruction: &Instruction) -> u8 {
        signal.occurrences(instruction, self.profile.design.width(), self.last_level)
    }

    fn scripted(&self, running: &Running, instruction: &Instruction) -> u8 {
        let Some(scripted) = instruction.scripted else { return 0 };
        let [event, umask] = scripted.code.to_le_bytes();
        // Off-core events see the same traffic, each through its own register.
        let off_core = |filter| matches!(filter, Some(0x1A6 | 0x1A7 | 0x3E0..=0x3E3));
        let same = scripted.code == running.code
            || off_core(running.filter) && off_core(self.profile.design.filter_for(event, umask));
        let passes = running.filter.is_none_or(|address| {
            self.stored(address).unwrap_or(0) & scripted.filter_bits == scripted.filter_bits
        });
        if same && passes { scripted.times } else { 0 }
    }

    /// How many of these instructions a counter can take before it does something new.
    fn longest_batch(&self, running: &Running, instruction: &Instruction) -> u64 {
        let Some((added @ 1.., _)) = self.step(running, instruction) else { return u64::MAX };
        let room = ones(self.profile.width(running.bit))
            - self.registers.counters[running.bit as usize].value;
        if running.edge || self.pebs.is_armed(running.bit) {
            1
        } else if running.is_precise || running.interrupts && self.would_notice_a_request() {
            (room / added).saturating_add(1)
        } else {
            u64::MAX
        }
    }

    /// Returns the counter's bit if it requests a PMI.
    fn count(&mut self, running: &Running, instruction: &Instruction, times: u64) -> u64 {
        let Some((added, holds)) = self.step(running, instruction) else { return 0 };
        self.registers.counters[running.bit as usize].was_true = holds;
        let (width, last_level) = (self.profile.design.width(), self.last_level);
        self.add(running, u128::from(added) * u128::from(times), |class| {
            let slots = Signal::SlotClass(class).occurrences(instruction, width, last_level);
            times.saturating_mul(slots.into())
        })
    }

    /// Adds to a counter, and returns its bit if it requests a PMI. `slots_of` splits slots by
    /// class.
    pub(super) fn add(
        &mut self,
        running: &Running,
        added: u128,
        slots_of: impl Fn(usize) -> u64,
    ) -> u64 {
        let all = ones(self.profile.width(running.bit));
        let counter = &mut self.registers.counters[running.bit as usize];
        let sum = u128::from(counter.value) + added;
        counter.value = sum as u64 & all;
        let counted = &mut self.truth.counted[running.bit as usize];
        *counted = counted.wrapping_add(added as u64);

        if running.bit == FIXED + 3 && self.registers.control >> 48 & 1 == 1 {
            for (class, slots) in self.registers.slot_classes.iter_mut().enumerate() {
                *slots = slots.saturating_add(slots_of(class));
            }
        } else if running.bit == FIXED + 3 && added != 0 {
            self.registers.metrics_out_of_step = true;
        }
        let overflowed = sum > all.into();
        self.registers.status |= u64::from(overflowed) << running.bit;
        if running.is_precise && added != 0 {
            self.follow_precise(running, overflowed);
        }
        u64::from(overflowed && running.interrupts) << running.bit
    }
}
