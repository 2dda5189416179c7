//! Finding out what one processor's PMU offers.
//!
//! CPUID is asked first, and no PMU register is touched unless it promises one. The model table
//! then corrects the known understatements of bare metal. Under a hypervisor the model promises
//! nothing, so what is known by model alone is tried before it is trusted.

mod no_pmu;
mod probe;

pub use no_pmu::NoPmu;
pub(crate) use probe::microcode_revision;

use crate::cpu::enumeration::Enumeration;
use crate::cpu::model::{Microarch, Model, Quirks};
use crate::hw::counter::{Counter, CounterSet};
use crate::hw::msr::evtsel;
use crate::util::bits::{bit, low_bits};

/// The fixed counter for top-down slots, and its bit among the architectural events.
pub(crate) const SLOTS_COUNTER: Counter = Counter::fixed(3);
pub(crate) const SLOTS_EVENT: u32 = 7;

/// What the driver can use on one logical processor.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
#[doc(alias = "x86_pmu", alias = "IA32_PERF_CAPABILITIES")]
pub struct Capabilities {
    /// What CPUID says, uncorrected.
    pub cpuid: Enumeration,
    /// The design of this core.
    pub microarch: Microarch,
    /// The counters that exist. Some processors have more than CPUID says.
    pub counters: CounterSet,
    /// Those that were running at start-up, which the driver leaves alone.
    pub held_by_firmware: CounterSet,
    /// The width of general-purpose counters, in bits.
    pub general_width: u8,
    /// The width of fixed counters, in bits.
    pub fixed_width: u8,
    /// Whether general-purpose counters take writes of more than 31 bits.
    pub full_width_writes: bool,
    /// The number of top-down fractions in PERF_METRICS: 0, 4 or 8.
    pub metrics: u8,
    pub(crate) architectural_events: u32,
    pub(crate) model: &'static Model,
    /// Which of the model's extra registers work, by position.
    pub(crate) extra_registers: u8,
    /// Counters that exist, but that an erratum or a hypervisor makes useless.
    pub(crate) broken: CounterSet,
    pub(crate) smm_freeze: bool,
    /// Whether reading PERF_METRICS can zero it and the slots counter.
    pub(crate) metrics_clear: bool,
}

impl Capabilities {
    /// What a processor with this CPUID offers, as far as that is known without reading an MSR.
    /// It serves to plan for a processor that is not at hand.
    pub fn expected(cpuid: Enumeration) -> Result<Self, NoPmu> {
        match (cpuid.is_intel(), cpuid.perfmon_version, cpuid.hypervisor) {
            (false, _, false) => return Err(NoPmu::NotIntel),
            (false, _, true) => return Err(NoPmu::NotIntelGuest),
            (true, 0, false) => return Err(NoPmu::TooOld),
            (true, 0, true) => return Err(NoPmu::HiddenByHypervisor),
            (true, 1.., _) => {}
        }
        let microarch = Microarch::of(&cpuid);
        let model = Model::of(microarch, cpuid.model);
        let counters = existing_counters(&cpuid, microarch);
        let general_width = cpuid.general_width;
        let fixed_width = if cpuid.fixed_width == 0 { general_width } else { cpuid.fixed_width };
        let plausible = |width| (8..=64).contains(&width);
        if counters.general() == 0 || !plausible(general_width) || !plausible(fixed_width) {
            return Err(NoPmu::Inconsistent);
        }
        let has_slots = counters.contains(SLOTS_COUNTER);
        let slots_event = if has_slots { bit(SLOTS_EVENT) as u32 } else { 0 };
        Ok(Self {
            cpuid,
            microarch,
            counters,
            held_by_firmware: CounterSet::EMPTY,
            general_width,
            fixed_width,
            full_width_writes: cpuid.perfmon_version >= 6,
            metrics: if has_slots { model.metrics } else { 0 },
            architectural_events: cpuid.architectural_events | slots_event,
            model,
            extra_registers: low_bits(model.extra_registers.len() as u32) as u8,
            broken: CounterSet::EMPTY,
            smm_freeze: false,
            metrics_clear: false,
        })
    }

    /// The counters on which events are put.
    pub const fn usable_counters(&self) -> CounterSet {
        self.counters.without(self.held_by_firmware).without(self.broken)
    }

    pub(crate) const fn version(&self) -> u8 {
        self.cpuid.perfmon_version
    }

    pub(crate) const fn has(&self, quirk: Quirks) -> bool {
        self.model.quirks.contains(quirk)
    }

    /// The bits that `counter` has.
    pub(crate) const fn value_mask(&self, counter: Counter) -> u64 {
        let width = if counter.is_fixed() { self.fixed_width } else { self.general_width };
        // Discovery accepts neither a width of 0 nor one above 64.
        u64::MAX.wrapping_shr(width.wrapping_neg() as u32)
    }

    /// The most events that `counter` can be set to count before it overflows. Half its range is
    /// kept back, so that a late interrupt still finds an unambiguous value.
    pub(crate) const fn longest_run(&self, counter: Counter) -> u64 {
        let half_range = self.value_mask(counter) >> 1;
        if counter.is_fixed() || self.full_width_writes {
            half_range
        } else {
            // A legacy write keeps 32 bits, and extends the highest as a sign.
            half_range & low_bits(31)
        }
    }

    /// The bits of an event's `config` that this processor accepts.
    pub(crate) fn config_mask(&self) -> u64 {
        let optional = |present: bool, bits: u64| if present { bits } else { 0 };
        (evtsel::CODE | evtsel::EDGE | evtsel::INV | evtsel::CMASK)
            | optional(self.cpuid.any_thread, evtsel::ANY)
            | optional(self.cpuid.tsx, evtsel::IN_TX | evtsel::IN_TXCP)
            | optional(self.cpuid.equal, evtsel::EQ)
            | optional(self.cpuid.umask2, evtsel::UMASK2)
    }
}

fn existing_counters(cpuid: &Enumeration, microarch: Microarch) -> CounterSet {
    let mut general = cpuid.general_mask;
    let mut fixed = cpuid.fixed_mask | cpuid.contiguous_fixed;
    if !cpuid.hypervisor {
        // Early Core 2 and Atom parts have three fixed counters, and report fewer.
        if cpuid.perfmon_version >= 2 && matches!(microarch, Microarch::Core2 | Microarch::Bonnell)
        {
            fixed |= 0b111;
        }
        // Alder and Raptor Lake report on their big cores only what the small ones have too.
        if microarch == Microarch::GoldenCove && cpuid.hybrid && general == 0x3F {
            (general, fixed) = (0xFF, fixed | 0b1000);
        }
    }
    // Past these numbers, a counter's address would be that of some other register.
    let addressable = match cpuid.perfmon_version {
        ..6 => CounterSet::new(0x3FF, 0x7F),
        6.. => CounterSet::new(0xFFFF, 0xFF),
    };
    CounterSet::new(general, fixed) & addressable
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cpu::enumeration::tests::intel;

    #[test]
    fn a_pmu_needs_a_general_counter_and_widths_that_can_be() {
        let is_usable =
            |eax, edx| Capabilities::expected(intel(&[(0xA, 0, [eax, 0, 0, edx])])).is_ok();
        assert!(is_usable(0x08_0102, 64 << 5 | 3) && !is_usable(0x08_0102, 65 << 5 | 3));
        assert!(!is_usable(0x07_0102, 48 << 5 | 3) && !is_usable(0x30_0002, 48 << 5 | 3));
    }
}
