//! What an event needs of one core: a selector, a choice of counters, perhaps an extra register.

use super::{Encoding, Event, Flags, Precision, Sampling};
use crate::cpu::discovery::{Capabilities, SLOTS_COUNTER, SLOTS_EVENT};
use crate::cpu::model::{Microarch, Quirks, constraints};
use crate::event::refusal::Refusal;
use crate::hw::counter::{Counter, CounterSet};
use crate::hw::msr::evtsel;
use crate::util::bits::bit;

/// For fixed counter `m`, the event that counts the same on a general-purpose counter.
pub(crate) const FIXED_EVENT_CODES: [u16; 7] =
    [0x00C0, 0x003C, 0x013C, 0x01A4, 0x0073, 0x019C, 0x02C2];
const REFERENCE_CYCLES: u8 = 2;
/// perf's pseudo-encodings have event number 0, and from this unit mask on name a metric.
const FIRST_METRIC: u8 = 0x80;
/// Linux has the same limit for `in_tx_cp`.
const SHORTEST_CHECKPOINTED_PERIOD: u64 = 0x7FFF_FFFF;

/// Where an event's count comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum CountSource {
    Counter,
    /// The slots counter, run together with PERF_METRICS for the rest of its group.
    SlotsWithMetrics,
    /// This byte of PERF_METRICS. It takes no counter.
    Metric(u8),
}

impl CountSource {
    /// Its part of so many slots, by the `fractions` of PERF_METRICS.
    pub(crate) const fn share_of(self, slots: u64, fractions: u64) -> u64 {
        match self {
            Self::Metric(byte) => slots.saturating_mul(fractions >> (byte % 8 * 8) & 0xFF) / 0xFF,
            _ => slots,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Constraint {
    /// The selector for a general-purpose counter, without ring, enable and interrupt bits.
    pub(crate) config: u64,
    pub(crate) config1: u64,
    pub(crate) counters: CounterSet,
    /// The extra registers that would do, by position in the model's list; 0 if it needs none.
    pub(crate) extra_registers: u8,
    pub(crate) source: CountSource,
    /// The general-purpose counters that must be idle while it runs.
    pub(crate) idle_counters: u8,
}

impl Constraint {
    pub(crate) fn of(event: &Event, on: &Capabilities) -> Result<Self, Refusal> {
        let encoding = event.stated_encoding(on).ok_or(Refusal::NotOnThisCore)?;
        let reserved = encoding.config & !on.config_mask();
        if reserved != 0 {
            return Err(Refusal::ReservedBits(reserved));
        }
        let mut constraint = match (encoding.config as u16).to_le_bytes() {
            [0, umask @ FIRST_METRIC..=u8::MAX] => {
                return Self::metric(umask % FIRST_METRIC, &encoding, on);
            }
            [0, umask @ 1..FIRST_METRIC] => {
                Self::fixed_by_convention(umask.wrapping_sub(1), &encoding, on)
            }
            _ => Self::general(&encoding, on),
        };
        constraint.extra_registers = extra_registers(&encoding, on)?;
        constraint.counters = constraint.counters & on.counters & event.only_on;
        if constraint.counters.is_empty() {
            return Err(Refusal::NoCounter);
        }
        constraint.counters = constraint.counters & on.usable_counters();
        if constraint.counters.is_empty() {
            return Err(Refusal::HeldByFirmware);
        }
        constraint.keep_others_idle(on).map(|()| constraint)
    }

    /// Asks for all the other general-purpose counters, if the event must be alone.
    pub(crate) fn keep_others_idle(&mut self, on: &Capabilities) -> Result<(), Refusal> {
        if on.microarch.takes_alone(self.code()) {
            if on.held_by_firmware.general() != 0 {
                return Err(Refusal::HeldByFirmware);
            }
            self.idle_counters = (on.counters.general() & !self.counters.general()) as u8;
        }
        Ok(())
    }

    /// Like [`of`](Self::of), and refuses what would spy on or disturb other code.
    pub(crate) fn permitted(
        event: &Event,
        on: &Capabilities,
        sibling_is_idle: bool,
    ) -> Result<Self, Refusal> {
        match Self::of(event, on)? {
            constraint if event.lacks_privilege(&constraint) => Err(Refusal::NeedsPrivilege),
            constraint if constraint.disturbs_sibling(on) && !sibling_is_idle => {
                Err(Refusal::DisturbsSibling)
            }
            constraint => constraint.check_transactions(event).map(|()| constraint),
        }
    }

    /// The event number and unit mask.
    pub(crate) const fn code(&self) -> u16 {
        self.config as u16
    }

    /// Whether running it changes what another logical processor counts.
    fn disturbs_sibling(&self, on: &Capabilities) -> bool {
        // These cores give a thread eight counters when it has no sibling.
        let leaks = on.has(Quirks::MEMORY_EVENTS_LEAK)
            && on.counters.general() <= 0xF
            && matches!(self.code() as u8, 0xD0..=0xD3);
        let shares = on.has(Quirks::OFF_CORE_IS_SHARED) && matches!(self.code() as u8, 0xB7 | 0xBB);
        !on.cpuid.hypervisor && (leaks || shares)
    }

    /// Whether an erratum makes its count of `event` differ from what the event stands for.
    pub(crate) fn miscounts(&self, event: &Event, on: &Capabilities) -> bool {
        // SRF7: IRET, far transfers and VM entries count more than once.
        let overcounts = |model: u8| event.counts_kernel() && on.cpuid.model == model;
        match (on.microarch, self.code()) {
            (Microarch::Crestmont, 0x00C0 | 0x0100 | 0x00C4) => overcounts(0xAF),
            (Microarch::Darkmont, 0x00C0 | 0x0100) => overcounts(0xDD),
            // AAJ80: the event for retired mispredictions is broken, and those executed stand in.
            (Microarch::Nehalem, 0x00C5) => true,
            (Microarch::Nehalem, 0x7F89) => event.name().is_some_and(|it| it.ends_with("misses")),
            _ => false,
        }
    }

    /// Whether erratum BDM11 and its kin restrict the period.
    pub(crate) fn has_coarse_periods(&self, on: &Capabilities) -> bool {
        on.has(Quirks::COARSE_INSTRUCTION_PERIODS) && self.code() == 0x01C0
    }

    pub(crate) fn shortest_period(&self, on: &Capabilities) -> u64 {
        if self.has_coarse_periods(on) { 128 } else { on.model.shortest_period.into() }
    }

    /// What to load into `counter` so that it overflows after `events`, or as near to that as it can. A
    /// longer wait than it allows is made of several runs.
    pub(crate) fn start_value(&self, events: u64, counter: Counter, on: &Capabilities) -> u64 {
        let step = if self.has_coarse_periods(on) { 63 } else { 0 };
        let wanted = events.max(self.shortest_period(on));
        let longest = on.longest_run(counter);
        // Halving keeps the last of several runs from being too short to load.
        let part = if wanted > longest { wanted / 2 } else { wanted };
        let run = part.saturating_add(step).min(longest) & !step;
        run.wrapping_neg() & on.value_mask(counter)
    }

    /// An interrupt aborts a transaction, which takes a checkpointed counter back to where it was.
    /// With a short period it would overflow at the same place on every try. A PEBS record aborts a
    /// transaction too, and a sibling's transactions are not told apart.
    fn check_transactions(&self, event: &Event) -> Result<(), Refusal> {
        let is_short = match event.sampling {
            Sampling::Off => false,
            Sampling::Period(period) => period < SHORTEST_CHECKPOINTED_PERIOD,
            Sampling::Frequency(_) | Sampling::Once(_) => true,
        };
        if self.config & (evtsel::IN_TX | evtsel::IN_TXCP) == 0 {
            Ok(())
        } else if self.config & evtsel::ANY != 0 || event.precision >= Precision::Record {
            Err(Refusal::NotInTransactions)
        } else if self.config & evtsel::IN_TXCP != 0 && is_short {
            Err(Refusal::PeriodTooShort(SHORTEST_CHECKPOINTED_PERIOD))
        } else {
            Ok(())
        }
    }

    const fn new(config: u64, encoding: &Encoding, counters: CounterSet) -> Self {
        let config1 = encoding.config1;
        Self {
            config,
            config1,
            counters,
            extra_registers: 0,
            source: CountSource::Counter,
            idle_counters: 0,
        }
    }

    fn metric(byte: u8, encoding: &Encoding, on: &Capabilities) -> Result<Self, Refusal> {
        match encoding.config & !evtsel::CODE {
            _ if byte >= on.metrics => Err(Refusal::NotOnThisCore),
            0 => Ok(Self {
                source: CountSource::Metric(byte),
                ..Self::new(encoding.config, encoding, CounterSet::EMPTY)
            }),
            modifiers => Err(Refusal::ReservedBits(modifiers)),
        }
    }

    /// Event lists write "event 0, unit mask m + 1" for fixed counter `m`. No selector takes that.
    fn fixed_by_convention(number: u8, encoding: &Encoding, on: &Capabilities) -> Self {
        match equivalent_of_fixed(number, on) {
            // Plain instructions are written C0/00. For fixed counter 0, this spelling asks for what
            // only that counter can do, so no general-purpose counter may stand in.
            Some(code) if number != 0 => {
                let config = encoding.config & !evtsel::CODE | u64::from(code);
                Self::general(&Encoding { config, counters: CounterSet::EMPTY, ..*encoding }, on)
            }
            _ if usize::from(number) < FIXED_EVENT_CODES.len() && suits_fixed(encoding.config) => {
                Self::new(encoding.config, encoding, Counter::fixed(number).only())
            }
            _ => Self::new(encoding.config, encoding, CounterSet::EMPTY),
        }
    }

    fn general(encoding: &Encoding, on: &Capabilities) -> Self {
        let Encoding { config, counters: stated, .. } = *encoding;
        let mut counters = match stated.general() {
            0 => CounterSet::new(
                constraints::allowed(on.model.constraints, on.cpuid.model, config),
                0,
            ),
            _ => stated,
        };
        if config & evtsel::IN_TXCP != 0 {
            counters = counters & Counter::general(2).only();
        }
        for number in 0..FIXED_EVENT_CODES.len() as u8 {
            if suits_fixed(config) && equivalent_of_fixed(number, on) == Some(config as u16) {
                counters = counters | Counter::fixed(number).only();
            }
        }
        Self::new(config, encoding, counters)
    }
}

/// A fixed counter has no threshold, inversion or edge.
const fn suits_fixed(config: u64) -> bool {
    config & !(evtsel::CODE | evtsel::ANY) == 0
}

/// The event code with which a general-purpose counter counts what fixed counter `number` does.
fn equivalent_of_fixed(number: u8, on: &Capabilities) -> Option<u16> {
    let exists = match number {
        0 | 1 => true,
        REFERENCE_CYCLES => on.has(Quirks::REFERENCE_CYCLES_ON_ANY_COUNTER),
        _ if Counter::fixed(number) == SLOTS_COUNTER => {
            u64::from(on.architectural_events) & bit(SLOTS_EVENT) != 0
        }
        _ => on.counters.contains(Counter::fixed(number)),
    };
    if exists { FIXED_EVENT_CODES.get(usize::from(number)).copied() } else { None }
}

/// The extra registers that can hold the event's `config1`.
fn extra_registers(encoding: &Encoding, on: &Capabilities) -> Result<u8, Refusal> {
    let registers = on.model.extra_registers;
    let code = encoding.config as u16;
    let Some(own) = registers.iter().find(|register| register.serves(code)) else {
        return if encoding.config1 == 0 { Ok(0) } else { Err(Refusal::NoExtraRegister) };
    };
    let (mut working, mut fitting) = (0, 0);
    for (position, register) in (0..8).zip(registers) {
        let stands_in = register.msr() == own.msr() || register.off_core && own.off_core;
        if stands_in && [0, register.msr()].contains(&encoding.only_msr) {
            let this = bit(position) as u8 & on.extra_registers;
            working |= this;
            fitting |= if encoding.config1 & !register.valid == 0 { this } else { 0 };
        }
    }
    match (working, fitting) {
        (0, _) => Err(Refusal::NoExtraRegister),
        (_, 0) => Err(Refusal::ExtraRegisterBits(encoding.config1 & !own.valid)),
        _ => Ok(fitting),
    }
}

impl Event {
    /// The event's encoding on a processor, with the counters there that can count it.
    pub fn encoding(&self, on: &Capabilities) -> Result<Encoding, Refusal> {
        let constraint = Constraint::of(self, on)?;
        let stated = self.stated_encoding(on).ok_or(Refusal::NotOnThisCore)?;
        Ok(stated.counters(constraint.counters))
    }

    /// Whether its owner would learn about other code without being allowed to.
    fn lacks_privilege(&self, constraint: &Constraint) -> bool {
        let sees_others = self.skid == super::Skid::Keep || constraint.config & evtsel::ANY != 0;
        sees_others && !self.has(Flags::PRIVILEGED)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cpu::enumeration::tests::intel;

    const ICE_LAKE: u32 = 0x706E5;
    const SAPPHIRE_RAPIDS: u32 = 0x806F8;

    /// With eight general-purpose counters and four fixed ones.
    fn processor(signature: u32) -> Capabilities {
        let leaves = [(1, 0, [signature, 0, 0, 0]), (0xA, 0, [0x0730_0805, 0, 0xF, 0x604])];
        Capabilities::expected(intel(&leaves)).unwrap()
    }

    #[test]
    fn a_pseudo_encoding_gets_the_counters_that_count_the_same_or_is_refused() {
        let on = |general, fixed| Ok(CounterSet::new(general, fixed));
        for (signature, config, expected) in [
            (ICE_LAKE, 0x20_0100, on(0, 1)),
            (ICE_LAKE, 0x0200, on(0xFF, 2)),
            (ICE_LAKE, 0x0100_0200, on(0xFF, 0)),
            (ICE_LAKE, 0x0300, on(0, 4)),
            (SAPPHIRE_RAPIDS, 0x0300, on(0xFF, 4)),
            (ICE_LAKE, 0x0100_0300, Err(Refusal::NoCounter)),
            (ICE_LAKE, 0x0400, on(0xFF, 8)),
            (ICE_LAKE, 0x0500, Err(Refusal::NoCounter)),
            (ICE_LAKE, 0x8400, Err(Refusal::NotOnThisCore)),
            (SAPPHIRE_RAPIDS, 0x8700, on(0, 0)),
            (ICE_LAKE, 0x4_8000, Err(Refusal::ReservedBits(0x4_0000))),
            (ICE_LAKE, 0x113_0001_003C, Err(Refusal::ReservedBits(0x113_0001_0000))),
        ] {
            let found = Event::raw(config).encoding(&processor(signature));
            assert_eq!(found.map(|it| it.counters), expected, "{config:#x}");
        }
    }

    #[test]
    fn an_event_is_refused_if_firmware_has_its_counter_or_one_that_must_be_idle() {
        let on = Capabilities { held_by_firmware: CounterSet::new(1, 4), ..processor(0x206A7) };
        let refusals = [0x0300, 0x01C0, 0x00C0].map(|it| Event::raw(it).encoding(&on).err());
        assert_eq!(refusals, [Some(Refusal::HeldByFirmware), Some(Refusal::HeldByFirmware), None]);
    }

    #[test]
    fn an_event_disturbs_a_sibling_only_where_there_is_one_on_bare_metal() {
        let (westmere, haswell) = (0x206C2, 0x306C3);
        for (signature, general, is_guest, config, disturbs) in [
            (haswell, 0xF, false, 0x81D0, true),
            (haswell, 0xFF, false, 0x81D0, false),
            (haswell, 0xF, true, 0x81D0, false),
            (haswell, 0xF, false, 0x01B7, false),
            (westmere, 0xF, false, 0x01B7, true),
            (westmere, 0xF, false, 0x01D0, false),
        ] {
            let mut on = Capabilities { counters: CounterSet(general), ..processor(signature) };
            on.cpuid.hypervisor = is_guest;
            let refusal = Constraint::permitted(&Event::raw(config), &on, false).err();
            assert_eq!(refusal, disturbs.then_some(Refusal::DisturbsSibling), "{config:#x}");
        }
    }

    #[test]
    fn only_the_servers_of_small_cores_overcount_and_only_the_newer_has_right_branches() {
        let miscounts = |signature| {
            let (on, events) = (processor(signature), [0xC0, 0xC4, 0x3C].map(Event::raw));
            events.map(|it| Constraint::of(&it, &on).unwrap().miscounts(&it, &on))
        };
        let found = [0xA06F3, 0xD06D1, 0xB0664].map(miscounts);
        assert_eq!(found, [[true, true, false], [true, false, false], [false; 3]]);
    }
}
