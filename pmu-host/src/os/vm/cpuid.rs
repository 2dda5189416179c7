//! The guest's CPUID: QEMU's instruction set, under the name and with the PMU of the chosen processor.

use pmu_core::Cpuid;
use pmu_sim::Machine;

/// Bits of leaf 1's ECX.
const PDCM: u32 = 1 << 15;
/// Bits of leaf 7's EDX.
const HYBRID: u32 = 1 << 15;
const ARCH_LBR: u32 = 1 << 19;
/// A bit of leaf 0x80000001's ECX.
const SVM: u32 = 1 << 2;
/// QEMU needs this leaf to describe XSAVE.
const LEAST_LEVEL: u32 = 0xD;

/// The value of QEMU's `-cpu`. The monitor reaches the APIC through memory, and the simulator's
/// addresses have 48 bits.
pub(crate) fn qemu_cpu(machine: &Machine) -> String {
    let level = machine.cpuid(0, 0).eax.max(LEAST_LEVEL);
    format!("max,vendor=GenuineIntel,level={level},x2apic=off,la57=off")
}

/// The answer that replaces `qemu`'s. The virtual PMU then changes the leaves that describe it.
pub(super) fn cpuid(machine: &Machine, leaf: u32, subleaf: u32, qemu: Cpuid) -> Cpuid {
    let chosen = match leaf <= machine.cpuid(0, 0).eax {
        true => machine.cpuid(leaf, subleaf),
        false => Cpuid::default(),
    };
    match (leaf, subleaf) {
        (1, _) => Cpuid { eax: chosen.eax, ecx: qemu.ecx | chosen.ecx & PDCM, ..qemu },
        (7, 0) => Cpuid { edx: qemu.edx | chosen.edx & (HYBRID | ARCH_LBR), ..qemu },
        (0xA | 0x1A | 0x1C | 0x23, _) => chosen,
        (0x8000_0001, _) => Cpuid { ecx: qemu.ecx & !SVM, ..qemu },
        (0x8000_000A, _) => Cpuid::default(),
        _ => qemu,
    }
}
