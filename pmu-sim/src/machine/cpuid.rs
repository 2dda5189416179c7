//! A processor's answers to CPUID.

use alloc::collections::BTreeMap;
use pmu_core::Cpuid;

const EXTENDED: u32 = 0x8000_0000;
const HYPERVISOR: u32 = 0x4000_0000;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct CpuidTable(BTreeMap<(u32, u32), Cpuid>);

/// Whether ECX selects a subleaf. Other leaves ignore it.
pub(crate) fn has_subleaves(leaf: u32) -> bool {
    matches!(leaf, 4 | 7 | 0xB | 0xD | 0xF | 0x10 | 0x12 | 0x14 | 0x17 | 0x18 | 0x1B | 0x1D..=0x20)
        || matches!(leaf, 0x23 | 0x24 | 0x27..=0x29 | 0x8000_001D | 0x8000_0020 | 0x8000_0026)
}

impl CpuidTable {
    pub(crate) fn entry(&mut self, leaf: u32, subleaf: u32) -> &mut Cpuid {
        self.0.entry((leaf, subleaf)).or_default()
    }

    pub(crate) fn has(&self, leaf: u32, subleaf: u32) -> bool {
        self.0.contains_key(&(leaf, subleaf))
    }

    /// What the instruction returns. Above its highest leaf, an Intel processor repeats that one.
    pub(crate) fn execute(&self, leaf: u32, subleaf: u32) -> Cpuid {
        let range = match leaf {
            EXTENDED.. => EXTENDED,
            HYPERVISOR.. => HYPERVISOR,
            _ => 0,
        };
        if leaf <= self.recorded(range, 0).eax {
            self.recorded(leaf, subleaf)
        } else if self.is_intel() {
            self.recorded(self.recorded(0, 0).eax, subleaf)
        } else {
            Cpuid::default()
        }
    }

    /// A basic leaf as a statement about the processor: zero if it is above the highest.
    pub(crate) fn basic(&self, leaf: u32, subleaf: u32) -> Cpuid {
        if leaf <= self.recorded(0, 0).eax {
            self.recorded(leaf, subleaf)
        } else {
            Cpuid::default()
        }
    }

    pub(crate) fn is_intel(&self) -> bool {
        let Cpuid { ebx, ecx, edx, .. } = self.recorded(0, 0);
        [ebx, edx, ecx].map(u32::to_le_bytes).as_flattened() == b"GenuineIntel"
    }

    fn recorded(&self, leaf: u32, subleaf: u32) -> Cpuid {
        let subleaf = if has_subleaves(leaf) { subleaf } else { 0 };
        self.0.get(&(leaf, subleaf)).copied().unwrap_or_default()
    }
}
