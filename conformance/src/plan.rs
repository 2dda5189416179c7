//! What the simulator says that the processor has. Both runs of a check go by this.

use crate::msr;
use alloc::vec::Vec;
use core::fmt;
use pmu_core::{Cpuid, Enumeration, Hardware, NoPmu, Options, Pmu};
use pmu_sim::{Fidelity, Machine, Simulator};

/// In the global registers, the fixed counters start at this bit.
const FIXED: u32 = 32;

#[derive(Clone, Copy)]
pub(crate) struct Counter {
    /// Its bit in the global registers.
    pub(crate) index: u32,
    /// The address that takes the widest writes.
    pub(crate) value: u32,
    /// `None` for a fixed counter.
    pub(crate) select: Option<u32>,
    /// The bits that it has.
    pub(crate) mask: u64,
}

impl Counter {
    pub(crate) fn bit(self) -> u64 {
        1 << self.index
    }

    /// Among the counters of its kind.
    pub(crate) fn number(self) -> u32 {
        self.index % FIXED
    }

    /// The value from which it overflows at the last of so many events.
    pub(crate) fn before_overflow(self, events: u64) -> u64 {
        events.wrapping_neg() & self.mask
    }
}

impl fmt::Display for Counter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = if self.select.is_some() { "general" } else { "fixed" };
        write!(f, "{kind} counter {}", self.number())
    }
}

pub(crate) struct Plan {
    /// It is only ever read.
    reference: Simulator,
    pub(crate) cpuid: Enumeration,
    /// There is at least one.
    pub(crate) general: Vec<Counter>,
    pub(crate) fixed: Vec<Counter>,
}

impl Plan {
    pub(crate) fn new(machine: &Machine, cpuid: Enumeration) -> Result<Self, NoPmu> {
        let driver = Pmu::<_, 1, 2>::new();
        let found = match driver.init(Simulator::new(machine.clone()), Options::new()) {
            Ok(found) => found,
            Err(pmu_core::Error::NoPmu(why)) => return Err(why),
            Err(_) => return Err(NoPmu::Inconsistent),
        };
        let reference = Simulator::new(machine.clone());
        let first_of =
            |msrs: &[u32]| msrs.iter().copied().find(|&it| reference.read_msr(it).is_ok());
        let mask = |width: u8| u64::MAX >> (64 - width);
        let counter = |counter: pmu_core::Counter| {
            let n = u32::from(counter.number());
            Some(if counter.is_fixed() {
                let value = first_of(&[msr::V6_FIXED_CTR + 4 * n, msr::FIXED_CTR + n])?;
                Counter { index: FIXED + n, value, select: None, mask: mask(found.fixed_width) }
            } else {
                let value = first_of(&[msr::V6_PMC + 4 * n, msr::FULL_PMC + n, msr::PMC + n])?;
                let select = Some(first_of(&[msr::V6_SELECT + 4 * n, msr::SELECT + n])?);
                Counter { index: n, value, select, mask: mask(found.general_width) }
            })
        };
        let (general, fixed): (Vec<_>, _) =
            found.counters.iter().filter_map(counter).partition(|it| it.select.is_some());
        if general.is_empty() {
            return Err(NoPmu::Inconsistent);
        }
        Ok(Self { reference, cpuid, general, fixed })
    }

    /// What a register holds after a reset, if it is there.
    pub(crate) fn reset_value(&self, msr: u32) -> Option<u64> {
        self.reference.read_msr(msr).ok()
    }

    pub(crate) fn has(&self, msr: u32) -> bool {
        self.reset_value(msr).is_some()
    }

    pub(crate) fn leaf(&self, leaf: u32, subleaf: u32) -> Cpuid {
        self.reference.cpuid(leaf, subleaf)
    }

    /// IA32_PERF_CAPABILITIES.
    pub(crate) fn capabilities(&self) -> u64 {
        self.reset_value(msr::CAPABILITIES).unwrap_or(0)
    }

    /// Whether the simulator claims to know the count of this event exactly.
    pub(crate) fn is_exact(&self, event: u64) -> bool {
        self.reference.fidelity_of(event, 0) == Fidelity::Exact
    }

    pub(crate) fn counters(&self) -> impl Iterator<Item = Counter> {
        self.general.iter().chain(&self.fixed).copied()
    }

    pub(crate) fn fixed(&self, number: u32) -> Option<Counter> {
        self.fixed.iter().copied().find(|counter| counter.number() == number)
    }

    /// The first counter of each kind. Both can count instructions.
    pub(crate) fn one_of_each(&self) -> impl Iterator<Item = Counter> + use<> {
        [Some(self.general[0]), self.fixed(0)].into_iter().flatten()
    }
}
