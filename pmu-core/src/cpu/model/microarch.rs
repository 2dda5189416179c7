//! Telling core designs apart.

use crate::cpu::enumeration::Enumeration;

// The big cores come first and the Atom line second, each in order of age: ranges of designs rely on
// that. docs/architecture.md has the steps for adding one.

/// A core design. Parts that share one share their events and quirks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the variants are Intel's code names")]
pub enum Microarch {
    /// Not in the driver's table: only what CPUID enumerates is used.
    Unknown,
    Core2,
    Nehalem,
    Westmere,
    SandyBridge,
    IvyBridge,
    Haswell,
    Broadwell,
    /// Skylake to Comet Lake, and Cascade Lake.
    Skylake,
    /// Ice, Tiger and Rocket Lake.
    IceLake,
    /// Sapphire and Emerald Rapids, Bartlett Lake, and the big cores of Alder and Raptor Lake.
    GoldenCove,
    /// Granite Rapids, and the big cores of Meteor Lake.
    RedwoodCove,
    /// The big cores of Lunar and Arrow Lake.
    LionCove,
    /// The big cores of Panther Lake.
    CougarCove,
    /// Diamond Rapids.
    PantherCove,
    /// The big cores of Nova Lake.
    CoyoteCove,
    Bonnell,
    /// Silvermont and Airmont.
    Silvermont,
    KnightsLanding,
    Goldmont,
    GoldmontPlus,
    Tremont,
    /// The small cores of Alder and Raptor Lake.
    Gracemont,
    /// Sierra Forest, and the small cores of Meteor Lake.
    Crestmont,
    /// The small cores of Lunar and Arrow Lake.
    Skymont,
    /// Clearwater Forest, and the small cores of Panther Lake.
    Darkmont,
    /// The small cores of Nova Lake.
    ArcticWolf,
}

const ATOM: u8 = 0x20;
const CORE: u8 = 0x40;

impl Microarch {
    /// The design of the core that gave this CPUID.
    pub fn of(cpuid: &Enumeration) -> Self {
        match (cpuid.is_intel(), cpuid.family) {
            (true, 6) => Self::of_family_6(cpuid),
            (true, 18) => Self::by_native_model(cpuid),
            (true, 19) if cpuid.model == 1 => Self::PantherCove,
            _ => Self::Unknown,
        }
    }

    fn of_family_6(cpuid: &Enumeration) -> Self {
        // Every kernel carries this, and the `match` itself would take four times the room.
        #[allow(clippy::indexing_slicing, reason = "the compiler runs it")]
        static BY_MODEL: [Microarch; 256] = {
            let (mut table, mut model) = ([Microarch::Unknown; 256], 0);
            while model < table.len() {
                table[model] = Microarch::by_model_alone(model as u8);
                model += 1;
            }
            table
        };
        // Parts sold with big cores alone report no core type.
        let is_big_alone = cpuid.core_type == 0 && !cpuid.hypervisor;
        match (cpuid.model, cpuid.core_type) {
            (0x8A, CORE) => Self::IceLake,
            (0x8A, ATOM) => Self::Tremont,
            // Bartlett Lake has big cores alone.
            (0xD7, core_type) if core_type != ATOM => Self::GoldenCove,
            (0x97 | 0x9A | 0xB7 | 0xBA | 0xBF, _) if is_big_alone => Self::GoldenCove,
            (model, _) => match BY_MODEL.get(usize::from(model)) {
                None | Some(Self::Unknown) => Self::by_native_model(cpuid),
                Some(&known) => known,
            },
        }
    }

    const fn by_model_alone(model: u8) -> Self {
        match model {
            0x0F | 0x16 | 0x17 | 0x1D => Self::Core2,
            0x1A | 0x1E | 0x1F | 0x2E => Self::Nehalem,
            0x25 | 0x2C | 0x2F => Self::Westmere,
            0x2A | 0x2D => Self::SandyBridge,
            0x3A | 0x3E => Self::IvyBridge,
            0x3C | 0x3F | 0x45 | 0x46 => Self::Haswell,
            0x3D | 0x47 | 0x4F | 0x56 => Self::Broadwell,
            0x4E | 0x5E | 0x55 | 0x66 | 0x8E | 0x9E | 0xA5 | 0xA6 => Self::Skylake,
            0x6A | 0x6C | 0x7D | 0x7E | 0x8C | 0x8D | 0x9D | 0xA7 => Self::IceLake,
            0x8F | 0xCF => Self::GoldenCove,
            0xAD | 0xAE => Self::RedwoodCove,
            0x1C | 0x26 | 0x27 | 0x35 | 0x36 => Self::Bonnell,
            0x37 | 0x4A | 0x4C | 0x4D | 0x5A | 0x5D | 0x75 => Self::Silvermont,
            0x57 | 0x85 => Self::KnightsLanding,
            0x5C | 0x5F => Self::Goldmont,
            0x7A => Self::GoldmontPlus,
            0x86 | 0x96 | 0x9C => Self::Tremont,
            0xBE => Self::Gracemont,
            0xAF | 0xB6 => Self::Crestmont,
            0xDD => Self::Darkmont,
            _ => Self::Unknown,
        }
    }

    fn by_native_model(cpuid: &Enumeration) -> Self {
        match (cpuid.core_type, cpuid.native_model) {
            (CORE, 1) => Self::GoldenCove,
            (CORE, 2) => Self::RedwoodCove,
            (CORE, 3) => Self::LionCove,
            (CORE, 4) => Self::CougarCove,
            (CORE, 5) => Self::CoyoteCove,
            (ATOM, 1) => Self::Gracemont,
            (ATOM, 2) => Self::Crestmont,
            (ATOM, 3) => Self::Skymont,
            (ATOM, 4) => Self::Darkmont,
            (ATOM, 5) => Self::ArcticWolf,
            _ => Self::Unknown,
        }
    }

    /// Whether a core of this design belongs to the Atom line, if the design or CPUID tells.
    pub(crate) const fn is_atom(self, cpuid: &Enumeration) -> Option<bool> {
        match (self, cpuid.core_type) {
            (Self::Unknown, ATOM | CORE) => Some(cpuid.core_type == ATOM),
            (Self::Unknown, _) => None,
            _ => Some(self as u32 >= Self::Bonnell as u32),
        }
    }

    /// Whether its LBR records nothing while Intel PT is on.
    pub(crate) const fn shares_lbr_with_trace(self) -> bool {
        matches!(self, Self::Broadwell | Self::Skylake)
    }

    /// The set of the designs from `self` to `last`. Each line is declared in order of age.
    pub(crate) const fn through(self, last: Self) -> u32 {
        (last.bit() << 1).wrapping_sub(self.bit())
    }

    /// Whether it is one of the designs from `first` to `last` of one line.
    pub(crate) const fn is_in(self, first: Self, last: Self) -> bool {
        first.through(last) & self.bit() != 0
    }

    /// The set of this design and all later ones of its line.
    pub(crate) const fn and_later(self) -> u32 {
        let atom_line = Self::Bonnell.bit().wrapping_neg();
        let from_here = self.bit().wrapping_neg();
        if self.bit() & atom_line != 0 { from_here } else { from_here & !atom_line }
    }

    /// Whether it is `first`, or a later design of the same line.
    pub(crate) const fn is_from(self, first: Self) -> bool {
        first.and_later() & self.bit() != 0
    }

    /// This design's bit in a set of designs.
    pub(crate) const fn bit(self) -> u32 {
        1 << self as u32
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cpu::enumeration::tests::intel;
    use Microarch::*;

    #[test]
    fn a_design_is_known_by_its_signature_or_by_its_native_model() {
        let of = |eax, core| Microarch::of(&intel(&[(1, 0, [eax, 0, 0, 0]), (0x1A, 0, [core; 4])]));
        let older = [0x6F6, 0x106A5, 0x206C2, 0x206A7, 0x306A9, 0x406F1].map(|it| of(it, 0));
        assert_eq!(older, [Core2, Nehalem, Westmere, SandyBridge, IvyBridge, Broadwell]);
        let atoms = [0x106C2, 0x406C3, 0x50671, 0x706A1, 0x906C0, 0xB06E0].map(|it| of(it, 0));
        assert_eq!(atoms, [Bonnell, Silvermont, KnightsLanding, GoldmontPlus, Tremont, Gracemont]);
        let others = [0xA06D1, 0x40_0F10, 0x40_0F20, 0xF41].map(|it| of(it, 0));
        assert_eq!(others, [RedwoodCove, PantherCove, Unknown, Unknown]);
        let hybrid = |kind: u32| [1, 2, 3, 4, 5].map(|native| of(0x30_0F10, kind << 24 | native));
        assert_eq!(hybrid(0x40), [GoldenCove, RedwoodCove, LionCove, CougarCove, CoyoteCove]);
        assert_eq!(hybrid(0x20), [Gracemont, Crestmont, Skymont, Darkmont, ArcticWolf]);
        assert_eq!(of(0xD0670, 0x2000_0001), Gracemont);
        let is_atom = |core| Unknown.is_atom(&intel(&[(0x1A, 0, [core; 4])]));
        assert_eq!([0x2000_0009, 0x4000_0009, 0].map(is_atom), [Some(true), Some(false), None]);
    }
}
