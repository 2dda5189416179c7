//! Events by name, with one encoding for each kind of core that has them.

use crate::cpu::discovery::Capabilities;
use crate::cpu::enumeration::Enumeration;
use crate::hw::counter::CounterSet;
use crate::util::bits::{bit, flag};

/// The register values that select an event on one kind of core.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Encoding {
    /// perf's raw `config`: the event select without its enable, ring and interrupt bits.
    pub config: u64,
    /// The value of the event's extra register, or 0.
    pub config1: u64,
    /// The counters that can count it. If empty, the driver's own table decides.
    pub counters: CounterSet,
    /// The one extra register that will do, or 0 if any of the event's will.
    pub only_msr: u32,
}

impl Encoding {
    /// An event that needs no extra register.
    pub const fn new(config: u64) -> Self {
        Self { config, config1: 0, counters: CounterSet::EMPTY, only_msr: 0 }
    }

    /// Gives the extra register's value.
    pub const fn config1(self, config1: u64) -> Self {
        Self { config1, ..self }
    }

    /// Gives the counters that can count the event.
    pub const fn counters(self, counters: CounterSet) -> Self {
        Self { counters, ..self }
    }

    /// Ties an off-core event to one of the registers.
    pub const fn only_msr(self, only_msr: u32) -> Self {
        Self { only_msr, ..self }
    }
}

/// Processors as Intel's event files tell them apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Signature {
    /// The family.
    pub family: u16,
    /// The model.
    pub model: u8,
    /// Bit `s` is set if stepping `s` belongs.
    pub steppings: u16,
    /// On a hybrid part, the core type and the native model of CPUID leaf 0x1A.
    pub core: Option<(u8, u32)>,
}

impl Signature {
    /// Every stepping and core of a model.
    pub const fn new(family: u16, model: u8) -> Self {
        Self { family, model, steppings: u16::MAX, core: None }
    }

    /// Narrows it to the steppings in a bitmap.
    pub const fn steppings(self, steppings: u16) -> Self {
        Self { steppings, ..self }
    }

    /// Narrows it to one kind of core of a hybrid part.
    pub const fn core(self, core_type: u8, native_model: u32) -> Self {
        Self { core: Some((core_type, native_model)), ..self }
    }

    /// Whether the processor that gave `cpuid` belongs.
    pub fn matches(&self, cpuid: &Enumeration) -> bool {
        // A hybrid model that is sold without small cores reports no core type.
        let is_core = |(core_type, native_model)| match cpuid.core_type {
            0 => core_type == 0x40 && !cpuid.hypervisor,
            reported => (reported, cpuid.native_model) == (core_type, native_model),
        };
        cpuid.is_intel()
            && (self.family, self.model) == (cpuid.family, cpuid.model)
            && u64::from(self.steppings) & bit(cpuid.stepping.into()) != 0
            && self.core.is_none_or(is_core)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Target {
    /// Processors that enumerate the architectural event with this number.
    Architectural(u8),
    /// A bitmap of [`Microarch`](crate::Microarch) values.
    Designs(u32),
    Processors(Signature),
}

/// An event's encoding on some processors.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Variant {
    target: Target,
    encoding: Encoding,
}

impl Variant {
    /// The encoding on the processors that match `signature`.
    pub const fn new(signature: Signature, encoding: Encoding) -> Self {
        Self { target: Target::Processors(signature), encoding }
    }

    pub(crate) const fn architectural(number: u8, config: u64) -> Self {
        Self { target: Target::Architectural(number), encoding: Encoding::new(config) }
    }

    pub(crate) const fn on(designs: u32, encoding: Encoding) -> Self {
        Self { target: Target::Designs(designs), encoding }
    }
}

/// An event with a name. It is encoded anew on each core, so it can follow a task from a big core
/// to a small one. `pmu-events` writes tables of these from Intel's files.
#[derive(Debug, PartialEq, Eq)]
pub struct NamedEvent {
    name: &'static str,
    variants: &'static [Variant],
}

impl NamedEvent {
    /// An event for which the first variant that matches a processor holds.
    pub const fn new(name: &'static str, variants: &'static [Variant]) -> Self {
        Self { name, variants }
    }

    /// Its name.
    pub const fn name(&self) -> &'static str {
        self.name
    }

    /// Its encoding on a processor, if that has the event.
    pub fn encoding(&self, on: &Capabilities) -> Option<Encoding> {
        let applies = |variant: &&Variant| match variant.target {
            Target::Architectural(number) => flag(on.architectural_events, number.into()),
            Target::Designs(designs) => designs & on.microarch.bit() != 0,
            Target::Processors(signature) => signature.matches(&on.cpuid),
        };
        self.variants.iter().find(applies).map(|variant| variant.encoding)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cpu::enumeration::tests::intel;

    #[test]
    fn a_core_that_reports_no_type_is_a_big_one_unless_it_is_a_guests() {
        let model = Signature::new(6, 0x97);
        let matches = |ecx, core| {
            let cpuid = intel(&[(1, 0, [0x90675, 0, ecx, 0]), (0x1A, 0, [core; 4])]);
            [model, model.core(0x40, 1), model.core(0x20, 1)].map(|it| it.matches(&cpuid))
        };
        assert_eq!(matches(0, 0), [true, true, false]);
        assert_eq!(matches(1 << 31, 0), [true, false, false]);
        assert_eq!(matches(0, 0x2000_0001), [true, false, true]);
    }
}
