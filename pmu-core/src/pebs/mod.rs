//! Precise event-based sampling (PEBS): what a core offers, and the memory that it writes.
//!
//! An overflow arms the counter. The next event makes the processor append a record to a buffer and
//! reload the counter, with no interrupt. One comes only when the buffer reaches a threshold.

mod events;
mod record;
mod store;

pub(crate) use events::Precise;
pub(crate) use record::{Groups, Record};
pub use store::{DebugStore, PebsMemory};

use crate::counter::{Counter, CounterSet};
use crate::discovery::{Capabilities, keeps_writes, peek};
use crate::hardware::Hardware;
use crate::model::{Microarch, first_microcode_with_pebs};
use crate::msr::{self, misc_enable, perf_capabilities};

/// What PEBS can do on one core.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Pebs {
    /// The format of the records, from 0 to 6.
    pub format: u8,
    /// Whether a record's contents can be chosen, and any event on any counter can have them.
    pub is_adaptive: bool,
    /// Whether records name the instruction that caused the event, and not only the next.
    pub has_exact_ip: bool,
    /// The counters that can write records.
    pub counters: CounterSet,
    has_registers: bool,
}

/// Why PEBS cannot be had.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum NoPebs {
    /// CPUID has no 64-bit debug store, or IA32_MISC_ENABLE says that PEBS is unavailable.
    #[error("this processor, or its hypervisor, does not offer it")]
    NotOffered,
    /// The records have this format, which the driver cannot read.
    #[error("its records have format {0}, and the driver knows 0 to 6")]
    UnknownFormat(u8),
    /// An erratum of the first Core 2 parts.
    #[error("it is broken on this processor")]
    Broken,
    /// A Sandy Bridge part whose microcode writes wrong records.
    #[error("it is broken with this processor's microcode; update that")]
    OldMicrocode,
    /// It is running on a counter that firmware holds, and there is only one debug store.
    #[error("firmware is using it")]
    HeldByFirmware,
    /// The debug store has no room for its table and a few records.
    #[error("the debug store must have at least {0} bytes")]
    StoreTooSmall(usize),
    /// The debug store has been given to a driver before.
    #[error("another CPU has that debug store; give each its own")]
    StoreInUse,
    /// PEBS cannot be turned off under its events.
    #[error("a precise event is still open; close it first")]
    EventsAreOpen,
    /// There is none to turn off.
    #[error("it is not on")]
    NotOn,
}

impl Pebs {
    const NEWEST_FORMAT: u8 = 6;

    pub(crate) fn discover<H: Hardware>(hardware: &H, on: &Capabilities) -> Result<Self, NoPebs> {
        const DTES64: u32 = 1 << 2;
        let cpuid = &on.cpuid;
        let is_offered = cpuid.debug_store
            && on.version() >= 2
            && hardware.cpuid(1, 0).ecx & DTES64 != 0
            && peek(hardware, msr::MISC_ENABLE)
                .is_some_and(|bits| bits & misc_enable::PEBS_UNAVAILABLE == 0);
        let features = is_offered && cpuid.pdcm;
        let features = features.then(|| peek(hardware, msr::PERF_CAPABILITIES)).flatten();
        let features = features.ok_or(NoPebs::NotOffered)?;
        let format = (features >> 8 & 0xF) as u8;
        let first_good_microcode = first_microcode_with_pebs(cpuid.model, cpuid.stepping);
        let microcode = || peek(hardware, msr::BIOS_SIGN_ID).map(|id| (id >> 32) as u32);
        if format > Self::NEWEST_FORMAT {
            return Err(NoPebs::UnknownFormat(format));
        } else if (cpuid.family, cpuid.model) == (6, 0x0F) {
            return Err(NoPebs::Broken);
        } else if first_good_microcode.is_some_and(|first| microcode() < Some(first)) {
            return Err(NoPebs::OldMicrocode);
        } else if peek(hardware, msr::PEBS_ENABLE).ok_or(NoPebs::NotOffered)? != 0 {
            return Err(NoPebs::HeldByFirmware);
        } else if cpuid.hypervisor && !keeps_writes(hardware, msr::DS_AREA, 1 << 12) {
            return Err(NoPebs::NotOffered);
        }
        // KVM shows formats 4 and 5 without the rest of the baseline.
        let is_adaptive = format >= 4 && features & perf_capabilities::PEBS_BASELINE != 0;
        let is_trap_like = features & perf_capabilities::PEBS_TRAP != 0;
        Ok(Self {
            format,
            is_adaptive,
            has_exact_ip: format >= 2 || !is_trap_like,
            counters: on.usable_counters() & capable_counters(format, is_adaptive, on),
            has_registers: match format {
                ..4 => features & perf_capabilities::PEBS_REGISTERS != 0,
                4.. => is_adaptive,
            },
        })
    }

    /// Whether a record says exactly which counters it is for, and when it was written.
    pub(crate) const fn has_owner_and_time(&self) -> bool {
        self.format >= 3
    }
}

fn capable_counters(format: u8, is_adaptive: bool, on: &Capabilities) -> CounterSet {
    use Microarch::*;
    // The debug store has only so many reload values.
    let with_reload_value = match format {
        ..5 => CounterSet::new(0xFF, 0xF),
        5.. => CounterSet::new(u32::MAX, u32::MAX),
    };
    match on.microarch {
        _ if is_adaptive => with_reload_value,
        _ if format >= 4 => CounterSet::new(with_reload_value.general(), 0),
        _ if format == 0 => Counter::general(0).only(),
        GoldmontPlus => with_reload_value,
        Unknown | Bonnell | Silvermont | KnightsLanding | Goldmont => Counter::general(0).only(),
        _ => CounterSet::new(0xF, 0),
    }
}
