//! What a processor offers of Intel PT.

use super::Machine;
use super::designs::Design;
use crate::bits::ones;
use pmu_core::Cpuid;

/// Where CPUID does not give the width of a physical address.
const USUAL_PHYSICAL_BITS: u32 = 46;

/// Bits of CPUID leaf 0x14: those of EBX, and from 32 on those of ECX.
#[derive(Clone, Copy)]
pub(crate) enum Feature {
    Cr3Filter = 0,
    CyclesAndPsb = 1,
    Mtc = 3,
    Ptwrite = 4,
    PowerEvents = 5,
    Preservation = 6,
    EventTrace = 7,
    NoTnt = 8,
    Topa = 32,
    ManyEntries = 33,
    SingleRange = 34,
    Fabric = 35,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct TraceProfile {
    features: u64,
    pub(crate) ranges: u32,
    /// The legal values of MTCFreq, CycThresh and PSBFreq, a bit for each.
    pub(crate) periods: [u16; 3],
    /// The crystal makes the first number of ticks while the time stamp makes the second.
    pub(crate) crystal: (u64, u64),
    /// The core's clock, in units of 100 MHz.
    pub(crate) ratio: u8,
    pub(crate) physical_mask: u64,
}

impl TraceProfile {
    /// Only the clocks mean anything on a processor without Intel PT.
    pub(crate) fn of(machine: &Machine) -> Self {
        let leaf = |leaf, subleaf| machine.cpuid.basic(leaf, subleaf);
        let (features, clock) = (leaf(0x14, 0), leaf(0x15, 0));
        let limits = if features.eax >= 1 { leaf(0x14, 1) } else { Cpuid::default() };
        let has_crystal = clock.eax != 0 && clock.ebx != 0;
        let crystal = if has_crystal { (clock.eax.into(), clock.ebx.into()) } else { (1, 100) };
        let megahertz = match u64::from(clock.ecx) * crystal.1 / crystal.0 / 1_000_000 {
            0 => u64::from(leaf(0x16, 0).eax & 0xFFFF),
            megahertz => megahertz,
        };
        let physical_bits = match machine.cpuid(0x8000_0000, 0).eax {
            0x8000_0008.. => machine.cpuid(0x8000_0008, 0).eax & 0xFF,
            _ => USUAL_PHYSICAL_BITS,
        };
        Self {
            features: u64::from(features.ebx) | u64::from(features.ecx) << 32,
            ranges: (limits.eax & 7).min(4),
            periods: [limits.eax >> 16, limits.ebx, limits.ebx >> 16].map(|bits| bits as u16),
            crystal,
            ratio: if megahertz == 0 { 20 } else { ((megahertz + 50) / 100).clamp(1, 255) as u8 },
            physical_mask: ones(physical_bits),
        }
    }

    pub(crate) fn has(&self, feature: Feature) -> bool {
        self.features >> feature as u32 & 1 == 1
    }
}

/// The errata that the simulator can show, by Intel's names.
#[derive(Clone, Copy, Default)]
pub(crate) struct Errata {
    /// A PSB+ just before a TIP.PGE has a FUP and a MODE.Exec.
    pub(crate) bdm70: bool,
    /// No FUP follows an OVF.
    pub(crate) skd010: bool,
    /// A direct branch out of a range gives a TIP.PGD with no address.
    pub(crate) skl014: bool,
    /// A TIP.PGD follows an OVF.
    pub(crate) apl11: bool,
    /// TGL052, ADL037 and RPL017: a single range over 4 KiB is unreliable.
    pub(crate) long_ranges_fail: bool,
}

impl Errata {
    pub(crate) fn of(design: Design, model: u32) -> Self {
        Self {
            bdm70: design.within(Design::Broadwell, Design::CoyoteCove),
            skd010: matches!(model, 0x4E | 0x5E | 0x8E | 0x9E | 0xA5 | 0xA6),
            skl014: design.within(Design::Skylake, Design::IceLake),
            apl11: design >= Design::Goldmont,
            long_ranges_fail: matches!(
                model,
                0x8C | 0x8D | 0x97 | 0x9A | 0xB7 | 0xBA | 0xBE | 0xBF | 0xD7
            ),
        }
    }
}
