//! The events that CPUID enumerates, under perf's names.

use super::{Encoding, Event, NamedEvent, Variant};
use crate::cpu::model::Microarch::*;

const fn on(designs: u32, config: u64) -> Variant {
    Variant::on(designs, Encoding::new(config))
}

/// A fraction in PERF_METRICS, by perf's pseudo-encoding, on the cores that have the first four.
const fn level_1(config: u64) -> Variant {
    on(IceLake.and_later(), config)
}

const fn level_2(config: u64) -> Variant {
    on(GoldenCove.and_later(), config)
}

/// For what a fixed counter gives whatever the event bits of CPUID say.
const fn everywhere(config: u64) -> Variant {
    on(u32::MAX, config)
}

/// The first line of each comment is also the event's description in the catalogue.
macro_rules! events {
    ($(
        #[doc = $summary:literal] $(#[$doc:meta])*
        $constant:ident = $name:literal, [$($variant:expr),+];
    )+) => {
        impl Event {
            $(
                #[doc = $summary]
                $(#[$doc])*
                #[doc = concat!(" perf calls it `", $name, "`.")]
                pub const $constant: Self = Self::named(&NamedEvent::new($name, &[$($variant),+]));
            )+
        }

        pub(super) static EVENTS: &[NamedEvent] = &[$(NamedEvent::new($name, &[$($variant),+])),+];
        pub(super) static DESCRIPTIONS: &[&str] = &[$($summary.trim_ascii()),+];
    };
}

events! {
    /// Core cycles while not halted.
    CYCLES = "cycles", [Variant::architectural(0, 0x003C)];
    /// Instructions retired.
    INSTRUCTIONS = "instructions", [Variant::architectural(1, 0x00C0)];
    /// Cycles while not halted, at the rate of the time-stamp counter.
    REF_CYCLES = "ref-cycles", [everywhere(0x0300)];
    /// Cycles while not halted, on a constant clock that is slower on older cores.
    BUS_CYCLES = "bus-cycles", [Variant::architectural(2, 0x013C)];
    /// References to the last-level cache.
    CACHE_REFERENCES = "cache-references", [Variant::architectural(3, 0x4F2E)];
    /// Misses in the last-level cache.
    CACHE_MISSES = "cache-misses", [Variant::architectural(4, 0x412E)];
    /// Branches retired.
    BRANCHES = "branches", [Variant::architectural(5, 0x00C4)];
    /// Mispredicted branches retired. Where erratum AAJ80 breaks that event, those executed.
    BRANCH_MISSES = "branch-misses", [Variant::architectural(6, 0x00C5), on(Nehalem.bit(), 0x7F89)];
    /// Issue slots: cycles times the width of the core.
    SLOTS = "slots", [Variant::architectural(7, 0x0400)];
    /// Slots that retired work.
    /// From PERF_METRICS it needs [`SLOTS`](Self::SLOTS) to lead its group, as all top-down events
    /// do.
    TOPDOWN_RETIRING = "topdown-retiring", [
        level_1(0x8000),
        Variant::architectural(11, 0x02C2),
        on(Tremont.through(Gracemont), 0x00C2),
        on(Crestmont.bit(), 0x0072)
    ];
    /// Slots wasted on wrong speculation.
    TOPDOWN_BAD_SPEC = "topdown-bad-spec", [
        level_1(0x8100),
        Variant::architectural(9, 0x0073),
        on(Tremont.bit(), 0x0673),
        on(Gracemont.through(Crestmont), 0x0073)
    ];
    /// Slots that the front end left empty.
    TOPDOWN_FE_BOUND = "topdown-fe-bound", [
        level_1(0x8200),
        Variant::architectural(10, 0x019C),
        on(Tremont.through(Crestmont), 0x0071)
    ];
    /// Slots that the back end could not take.
    TOPDOWN_BE_BOUND = "topdown-be-bound", [
        level_1(0x8300),
        Variant::architectural(8, 0x02A4),
        on(Tremont.through(Crestmont), 0x0074)
    ];
    /// The retiring slots of instructions with several micro-operations.
    TOPDOWN_HEAVY_OPS = "topdown-heavy-ops", [level_2(0x8400)];
    /// The wasted slots that are due to mispredicted branches.
    TOPDOWN_BR_MISPREDICT = "topdown-br-mispredict", [level_2(0x8500)];
    /// The front-end bound slots that are due to latency.
    TOPDOWN_FETCH_LAT = "topdown-fetch-lat", [level_2(0x8600)];
    /// The back-end bound slots that are due to memory.
    TOPDOWN_MEM_BOUND = "topdown-mem-bound", [level_2(0x8700)];
    /// Entries put into the last branch records.
    LBR_INSERTS = "lbr-inserts", [Variant::architectural(12, 0x01E4)];
}
