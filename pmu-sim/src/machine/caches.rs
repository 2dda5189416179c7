//! The sizes of a processor's caches and TLBs.

use super::Machine;
use super::designs::Design::{self, *};
use super::profile::Profile;

/// The shape of a cache or a TLB.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Geometry {
    /// The entries of each set.
    pub ways: u32,
    /// The sets.
    pub sets: u32,
}

impl Geometry {
    /// The bytes of a cache line.
    pub const LINE: u64 = 64;
    /// The most entries of a first-level cache or TLB.
    pub(crate) const MOST_IN_FIRST_LEVEL: usize = 2048;

    const fn of((ways, sets): (u32, u32)) -> Self {
        Self { ways, sets }
    }

    /// Its lines, or its pages.
    pub const fn entries(self) -> u64 {
        self.ways as u64 * self.sets as u64
    }

    /// The size of a cache.
    pub const fn bytes(self) -> u64 {
        self.entries() * Self::LINE
    }

    /// Whether to believe CPUID. Ice Lake claims an instruction TLB of eight entries.
    fn is_plausible(self, level: u32) -> bool {
        let most = if level == 1 { Self::MOST_IN_FIRST_LEVEL as u64 } else { 1 << 24 };
        (16..=most).contains(&self.entries()) && (level > 1 || self.sets.is_power_of_two())
    }
}

/// The caches and TLBs that the model gives a processor. The TLBs are those for pages of 4 KiB.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Caches {
    /// The level-1 instruction cache.
    pub l1i: Geometry,
    /// The level-1 data cache.
    pub l1d: Geometry,
    /// The level-2 cache.
    pub l2: Geometry,
    /// The level-3 cache, if there is one.
    pub l3: Option<Geometry>,
    /// The first-level instruction TLB.
    pub itlb: Geometry,
    /// The first-level data TLB.
    pub dtlb: Geometry,
    /// The second-level TLB, which both share.
    pub stlb: Geometry,
}

impl Caches {
    /// The level-3 cache, or else the level-2 cache.
    pub fn last_level(&self) -> Geometry {
        self.l3.unwrap_or(self.l2)
    }

    /// For what CPUID leaves unsaid.
    fn typical(design: Design) -> Self {
        let [l1i, l1d, l2] = match design {
            IceLake => [(8, 64), (12, 64), (8, 1024)],
            _ if design.within(GoldenCove, CoyoteCove) => [(8, 64), (12, 64), (16, 2048)],
            _ if design >= Gracemont => [(8, 128), (8, 64), (16, 2048)],
            _ if design >= Bonnell => [(8, 64), (6, 64), (16, 1024)],
            _ => [(8, 64), (8, 64), (8, 512)],
        }
        .map(Geometry::of);
        let [itlb, dtlb, stlb] = match design {
            Core2 | Nehalem | Westmere | SandyBridge => [(4, 32), (4, 16), (4, 128)],
            Haswell => [(4, 32), (4, 16), (8, 128)],
            Other | Broadwell | Skylake => [(8, 16), (4, 16), (12, 128)],
            IceLake => [(8, 16), (4, 16), (16, 128)],
            GoldenCove => [(8, 32), (4, 16), (16, 128)],
            _ if design.within(RedwoodCove, CoyoteCove) => [(8, 32), (6, 16), (16, 128)],
            _ if design >= Gracemont => [(64, 1), (48, 1), (4, 512)],
            _ => [(48, 1), (32, 1), (4, 128)],
        }
        .map(Geometry::of);
        let has_l3 = design != Core2 && !design.within(Bonnell, GoldmontPlus);
        Self { l1i, l1d, l2, l3: has_l3.then_some(Geometry::of((16, 8192))), itlb, dtlb, stlb }
    }
}

impl Machine {
    /// Its caches and TLBs: from CPUID leaves 4 and 0x18, or else those typical of its design.
    pub fn caches(&self) -> Caches {
        let mut caches = Caches::typical(Profile::of(self).design);
        let leaves = |leaf| (0..16).map(move |subleaf| self.cpuid.basic(leaf, subleaf));
        for leaf in leaves(4).take_while(|leaf| leaf.eax & 0x1F != 0) {
            let (kind, level) = (leaf.eax & 0x1F, leaf.eax >> 5 & 7);
            let partitions = (leaf.ebx >> 12 & 0x3FF) + 1;
            let sets = leaf.ecx.saturating_add(1).saturating_mul(partitions);
            let found = Geometry { ways: (leaf.ebx >> 22) + 1, sets };
            match (level, kind) {
                _ if !found.is_plausible(level) => {}
                (1, 1) => caches.l1d = found,
                (1, 2) => caches.l1i = found,
                (2, _) => (caches.l2, caches.l3) = (found, None),
                (3, _) => caches.l3 = Some(found),
                _ => {}
            }
        }
        let mut second_level_ways = 0;
        for leaf in leaves(0x18).filter(|leaf| leaf.ebx & 1 == 1) {
            let (kind, level) = (leaf.edx & 0x1F, leaf.edx >> 5 & 7);
            let found = Geometry { ways: leaf.ebx >> 16, sets: leaf.ecx };
            match (level, kind) {
                _ if !found.is_plausible(level) => {}
                (1, 1 | 4) => caches.dtlb = found,
                (1, 2) => caches.itlb = found,
                // Big cores list it in two halves, both of which hold small pages.
                (2, 3) => {
                    second_level_ways += found.ways;
                    caches.stlb = Geometry { ways: second_level_ways, ..found };
                }
                _ => {}
            }
        }
        caches
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_big_core_without_a_dump_has_the_caches_of_the_one_before() {
        for design in [PantherCove, CoyoteCove] {
            assert_eq!(Caches::typical(design), Caches::typical(CougarCove), "{design:?}");
        }
    }
}
