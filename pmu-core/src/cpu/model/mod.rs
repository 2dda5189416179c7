//! What CPUID does not tell: one row of facts for each core design.

pub(crate) mod constraints;
mod extra;
mod microarch;
mod precise;

pub(crate) use extra::ExtraRegister;
pub use microarch::Microarch;
pub(crate) use precise::PREC_DIST_CYCLES;

use constraints::ConstraintRow;

/// When the PMI handler unmasks the LVT entry. The wrong moment gives spurious NMIs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Unmask {
    /// Before the status is cleared.
    Early,
    /// After the status is cleared, before the counters start.
    Midway,
    /// After the counters have started.
    Late,
}

bitflags::bitflags! {
    /// Errata and oddities, with Intel's identifiers.
    #[derive(Clone, Copy, Debug)]
    pub(crate) struct Quirks: u8 {
        /// AAK100, AAP53, BD53: a counter given a new event miscounts until all four are reset.
        const RESET_SEQUENCE = 1;
        /// BJ122, BV98, HSD29: events D0 to D3 leak into the SMT sibling's counter.
        const MEMORY_EVENTS_LEAK = 1 << 1;
        /// The off-core registers serve two logical processors.
        const OFF_CORE_IS_SHARED = 1 << 2;
        /// HSD11, BDM11, BDM55: event C0/01 needs a period of 128 or more, in steps of 64.
        const COARSE_INSTRUCTION_PERIODS = 1 << 3;
        /// Freeze-on-PMI works only with recent microcode.
        const FREEZE_NEEDS_MICROCODE = 1 << 4;
        /// Event 3C/01 runs at the rate of fixed counter 2, and not on a slower clock.
        const REFERENCE_CYCLES_ON_ANY_COUNTER = 1 << 5;
    }
}

#[derive(Debug)]
pub(crate) struct Model {
    pub(crate) constraints: &'static [ConstraintRow],
    pub(crate) extra_registers: &'static [ExtraRegister],
    pub(crate) unmask: Unmask,
    /// A counter loaded closer to its overflow than this may miss it, or interrupt without end.
    pub(crate) shortest_period: u8,
    /// The number of fractions in PERF_METRICS, where the core has the register.
    pub(crate) metrics: u8,
    pub(crate) quirks: Quirks,
}

/// A late unmask is harmless on old cores, and the only right choice on most new ones.
const BASE: Model = Model {
    constraints: &[],
    extra_registers: &[],
    unmask: Unmask::Late,
    shortest_period: 2,
    metrics: 4,
    quirks: Quirks::empty(),
};
const UNKNOWN: Model = Model { constraints: constraints::UNKNOWN, ..BASE };
const BONNELL: Model = Model { unmask: Unmask::Early, metrics: 0, ..BASE };
const CORE2: Model = Model { constraints: constraints::CORE2, ..BONNELL };
const WESTMERE: Model = Model {
    constraints: constraints::WESTMERE,
    extra_registers: extra::WESTMERE,
    quirks: Quirks::RESET_SEQUENCE.union(Quirks::OFF_CORE_IS_SHARED),
    ..BONNELL
};
const NEHALEM: Model = Model {
    constraints: constraints::NEHALEM,
    extra_registers: extra::NEHALEM,
    shortest_period: 32,
    ..WESTMERE
};
const SANDY_BRIDGE_SERVER: Model = Model {
    constraints: constraints::SANDY_BRIDGE,
    extra_registers: extra::HASWELL,
    quirks: Quirks::MEMORY_EVENTS_LEAK,
    ..BONNELL
};
const SANDY_BRIDGE: Model =
    Model { extra_registers: extra::SANDY_BRIDGE_CLIENT, ..SANDY_BRIDGE_SERVER };
const BROADWELL: Model = Model {
    unmask: Unmask::Late,
    quirks: Quirks::COARSE_INSTRUCTION_PERIODS,
    ..SANDY_BRIDGE_SERVER
};
const HASWELL: Model = Model {
    shortest_period: 32,
    quirks: Quirks::COARSE_INSTRUCTION_PERIODS.union(Quirks::MEMORY_EVENTS_LEAK),
    ..BROADWELL
};
const SKYLAKE: Model = Model {
    constraints: constraints::SKYLAKE,
    extra_registers: extra::SKYLAKE,
    metrics: 0,
    ..BASE
};
const ICE_LAKE: Model =
    Model { constraints: constraints::ICE_LAKE, extra_registers: extra::ICE_LAKE, ..BASE };
const GOLDEN_COVE: Model = Model {
    constraints: constraints::GOLDEN_COVE,
    extra_registers: extra::GOLDEN_COVE,
    metrics: 8,
    quirks: Quirks::REFERENCE_CYCLES_ON_ANY_COUNTER,
    ..BASE
};
const REDWOOD_COVE: Model = Model { extra_registers: extra::REDWOOD_COVE, ..GOLDEN_COVE };
const LION_COVE: Model =
    Model { constraints: constraints::LION_COVE, extra_registers: extra::LION_COVE, ..GOLDEN_COVE };
const COYOTE_COVE: Model = Model { extra_registers: extra::COYOTE_COVE, ..LION_COVE };
const SILVERMONT: Model =
    Model { extra_registers: extra::SILVERMONT, quirks: Quirks::OFF_CORE_IS_SHARED, ..BONNELL };
const KNIGHTS_LANDING: Model = Model { extra_registers: extra::KNIGHTS_LANDING, ..SILVERMONT };
const GOLDMONT: Model =
    Model { extra_registers: extra::GOLDMONT, quirks: Quirks::FREEZE_NEEDS_MICROCODE, ..BONNELL };
const TREMONT: Model = Model {
    extra_registers: extra::TREMONT,
    metrics: 0,
    quirks: Quirks::REFERENCE_CYCLES_ON_ANY_COUNTER,
    ..BASE
};
const GRACEMONT: Model = Model {
    constraints: constraints::GRACEMONT,
    extra_registers: extra::GRACEMONT,
    unmask: Unmask::Midway,
    ..TREMONT
};
const CRESTMONT: Model = Model { extra_registers: extra::CRESTMONT, ..GRACEMONT };
const ARCTIC_WOLF: Model = Model {
    constraints: constraints::ARCTIC_WOLF,
    extra_registers: extra::ARCTIC_WOLF,
    ..GRACEMONT
};

impl Model {
    #[inline(never)]
    pub(crate) fn of(microarch: Microarch, model_number: u8) -> &'static Self {
        use Microarch::*;
        match microarch {
            Unknown => &UNKNOWN,
            Core2 => &CORE2,
            Nehalem => &NEHALEM,
            Westmere => &WESTMERE,
            SandyBridge | IvyBridge if matches!(model_number, 0x2D | 0x3E) => &SANDY_BRIDGE_SERVER,
            SandyBridge | IvyBridge => &SANDY_BRIDGE,
            Haswell => &HASWELL,
            Broadwell => &BROADWELL,
            Skylake => &SKYLAKE,
            IceLake => &ICE_LAKE,
            GoldenCove => &GOLDEN_COVE,
            RedwoodCove => &REDWOOD_COVE,
            LionCove | CougarCove => &LION_COVE,
            PantherCove | CoyoteCove => &COYOTE_COVE,
            Bonnell => &BONNELL,
            Silvermont => &SILVERMONT,
            KnightsLanding => &KNIGHTS_LANDING,
            Goldmont | GoldmontPlus => &GOLDMONT,
            Tremont => &TREMONT,
            Gracemont => &GRACEMONT,
            Crestmont | Skymont | Darkmont => &CRESTMONT,
            ArcticWolf => &ARCTIC_WOLF,
        }
    }
}

/// The first microcode revision of a Goldmont part with which freeze-on-PMI works.
pub(crate) const fn first_microcode_with_freeze(model_number: u8, stepping: u8) -> Option<u32> {
    match (model_number, stepping) {
        (0x5C, 2) => Some(0x0E),
        (0x5C, 9) => Some(0x2E),
        (0x5C, 10) => Some(0x08),
        (0x5F | 0x7A, 1) => Some(0x28),
        (0x7A, 8) => Some(0x06),
        _ => None,
    }
}

/// The first microcode revision of a Sandy Bridge part with which PEBS works.
pub(crate) const fn first_microcode_with_pebs(model_number: u8, stepping: u8) -> Option<u32> {
    match (model_number, stepping) {
        (0x2A, 7) => Some(0x28),
        (0x2D, 6) => Some(0x618),
        (0x2D, 7) => Some(0x70C),
        _ => None,
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;
    use Microarch::*;

    #[rustfmt::skip]
    const DESIGNS: [&[Microarch]; 6] = [
        &[Unknown],
        &[Core2, Nehalem, Westmere],
        &[SandyBridge, IvyBridge, Haswell, Broadwell, Skylake],
        &[IceLake, GoldenCove, RedwoodCove, LionCove, CougarCove, PantherCove, CoyoteCove],
        &[Bonnell, Silvermont, KnightsLanding, Goldmont, GoldmontPlus, Tremont],
        &[Gracemont, Crestmont, Skymont, Darkmont, ArcticWolf],
    ];

    /// `row` has a word for each line of [`DESIGNS`], and in that a hexadecimal digit for each
    /// design. A dot, or a row that ends early, leaves a design out.
    #[track_caller]
    pub(crate) fn check<T: Into<u32>>(row: &str, find: impl Fn(Microarch) -> T) {
        for (word, designs) in row.split(' ').zip(DESIGNS) {
            assert_eq!(word.len(), designs.len(), "{row}");
            for (digit, &design) in word.chars().zip(designs).filter(|it| it.0 != '.') {
                assert_eq!(Some(find(design).into()), digit.to_digit(16), "{design:?} in {row}");
            }
        }
    }

    #[test]
    fn each_design_has_its_errata_its_fractions_and_its_moment_to_unmask() {
        let of = |design| Model::of(design, 0);
        for (quirk, row) in [
            (Quirks::RESET_SEQUENCE, "0 011 00000 0000000 000000 00000"),
            (Quirks::MEMORY_EVENTS_LEAK, "0 000 11100 0000000 000000 00000"),
            (Quirks::OFF_CORE_IS_SHARED, "0 011 00000 0000000 01.000 00000"),
            (Quirks::COARSE_INSTRUCTION_PERIODS, "0 000 00110 0000000 000000 00000"),
            (Quirks::FREEZE_NEEDS_MICROCODE, "0 000 00000 0000000 000110 00000"),
            (Quirks::REFERENCE_CYCLES_ON_ANY_COUNTER, "0 000 00000 0111111 000001 11111"),
        ] {
            check(row, |it| of(it).quirks.contains(quirk));
        }
        check("0 010 00100 0000000 000000 00000", |it| of(it).shortest_period == 32);
        check("4 000 00000 4888888 000000 00000", |it| of(it).metrics);
        check(". 111 11000 0000000 111110 00000", |it| of(it).unmask == Unmask::Early);
        check("0 000 00000 0000000 000000 11111", |it| of(it).unmask == Unmask::Midway);
    }

    #[test]
    fn an_event_finds_its_extra_register_and_the_bits_that_it_takes() {
        for (design, model, code, msr, valid) in [
            (Nehalem, 0x1A, 0x01BB, 0, 0),
            (Westmere, 0x2C, 0x01BB, 0x1A7, 0xFFFF),
            (SandyBridge, 0x2A, 0x01B7, 0x1A6, 0x3F_807F_8FFF),
            (IvyBridge, 0x3E, 0x01B7, 0x1A6, 0x3F_FFFF_8FFF),
            (GoldenCove, 0x8F, 0x40AD, 0x3F7, 0x7F_FF1F),
            (GoldenCove, 0x8F, 0x03C6, 0, 0),
            (RedwoodCove, 0xAD, 0x02C6, 0x3F7, 0x7F_FF1F),
            (RedwoodCove, 0xAD, 0x03C6, 0x3F7, 0x7F_FF1F),
            (LionCove, 0xBD, 0x012B, 0x1A7, 0xFFF_FFFF_FFFF),
            (CoyoteCove, 1, 0x02D6, 0x3E1, 0x40FF_FFFF_0000_FFFF),
            (CoyoteCove, 1, 0x082A, 0x3E3, 0x40FF_FFFF_0000_FFFF),
            (Silvermont, 0x37, 0x01B7, 0x1A6, 0x76_8005_FFFF),
            (Goldmont, 0x5C, 0x02B7, 0x1A7, 0x36_0005_FFBF),
            (Tremont, 0x96, 0x01B7, 0x1A6, 0x800F_F0FF_FFFF_9FFF),
            (Gracemont, 0xBE, 0x05D0, 0x3F6, 0xFFFF),
            (Skymont, 0xBD, 0x02B7, 0x1A7, 0xF_F3FF_FFFF_FFFF),
        ] {
            let found = Model::of(design, model).extra_registers.iter().find(|it| it.serves(code));
            assert_eq!(found.map_or((0, 0), |it| (it.msr(), it.valid)), (msr, valid), "{design:?}");
        }
    }

    #[test]
    fn the_microcode_that_mends_a_part_depends_on_its_stepping() {
        let pebs =
            [(0x2A, 7), (0x2D, 6), (0x2D, 7)].map(|it| first_microcode_with_pebs(it.0, it.1));
        assert_eq!(pebs, [0x28, 0x618, 0x70C].map(Some));
        let parts = [(0x5C, 2), (0x5C, 9), (0x5C, 10), (0x5F, 1), (0x7A, 8)];
        let freeze = parts.map(|it| first_microcode_with_freeze(it.0, it.1));
        assert_eq!(freeze, [0x0E, 0x2E, 0x08, 0x28, 0x06].map(Some));
    }
}
