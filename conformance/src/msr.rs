//! The registers that the checks use, and their names.

use alloc::format;
use alloc::string::String;

pub(crate) const MICROCODE: u32 = 0x8B;
pub(crate) const MISC_ENABLE: u32 = 0x1A0;

pub(crate) const PMC: u32 = 0xC1;
pub(crate) const SELECT: u32 = 0x186;
pub(crate) const LBR_SELECT: u32 = 0x1C8;
pub(crate) const LBR_TOS: u32 = 0x1C9;
pub(crate) const DEBUGCTL: u32 = 0x1D9;
pub(crate) const FIXED_CTR: u32 = 0x309;
pub(crate) const METRICS: u32 = 0x329;
pub(crate) const CAPABILITIES: u32 = 0x345;
pub(crate) const FIXED_CTRL: u32 = 0x38D;
pub(crate) const STATUS: u32 = 0x38E;
pub(crate) const GLOBAL_CTRL: u32 = 0x38F;
pub(crate) const STATUS_RESET: u32 = 0x390;
pub(crate) const STATUS_SET: u32 = 0x391;
pub(crate) const IN_USE: u32 = 0x392;
pub(crate) const PEBS_ENABLE: u32 = 0x3F1;
pub(crate) const PEBS_DATA_CFG: u32 = 0x3F2;
pub(crate) const FULL_PMC: u32 = 0x4C1;
pub(crate) const RTIT_BASE: u32 = 0x560;
pub(crate) const RTIT_POINTERS: u32 = 0x561;
pub(crate) const RTIT_CTL: u32 = 0x570;
pub(crate) const RTIT_STATUS: u32 = 0x571;
pub(crate) const RTIT_CR3: u32 = 0x572;
pub(crate) const RTIT_BOUND: u32 = 0x580;
pub(crate) const DS_AREA: u32 = 0x600;
pub(crate) const LBR_CTL: u32 = 0x14CE;
pub(crate) const LBR_DEPTH: u32 = 0x14CF;
/// Version 6 has a block of four addresses for each counter.
pub(crate) const V6_PMC: u32 = 0x1900;
pub(crate) const V6_SELECT: u32 = 0x1901;
pub(crate) const V6_FIXED_CTR: u32 = 0x1980;

/// FROM, TO and INFO of entry 0: on the oldest cores, on later ones, and in architectural LBR.
pub(crate) const LBR_ENTRIES: [[u32; 3]; 3] =
    [[0x40, 0x60, 0xDC0], [0x680, 0x6C0, 0xDC0], [0x1500, 0x1600, 0x1200]];
/// The registers that say more of an event.
pub(crate) const EXTRA: [u32; 5] = [0x1A6, 0x1A7, 0x3E0, 0x3F6, 0x3F7];

/// Bits of an event select.
pub(crate) const USER: u64 = 1 << 16;
pub(crate) const KERNEL: u64 = 1 << 17;
pub(crate) const INTERRUPT: u64 = 1 << 20;
pub(crate) const ENABLE: u64 = 1 << 22;
pub(crate) const ADAPTIVE: u64 = 1 << 34;

/// The architectural events.
pub(crate) const CYCLES: u64 = 0x3C;
pub(crate) const INSTRUCTIONS: u64 = 0xC0;
pub(crate) const BRANCHES: u64 = 0xC4;

/// Bits of the global status. Firmware and microcode set the last at any time.
pub(crate) const LBRS_FROZEN: u64 = 1 << 58;
pub(crate) const COUNTERS_FROZEN: u64 = 1 << 59;
pub(crate) const CONDITION_CHANGED: u64 = 1 << 63;

/// A bit of IA32_RTIT_CTL.
pub(crate) const TRACE_ON: u64 = 1;

/// Fields of the LVT entry.
pub(crate) const LVT_NMI: u32 = 0x400;
pub(crate) const LVT_MASKED: u32 = 1 << 16;

/// Registers that differ only by a number, for which `#` stands in the name.
#[derive(Clone, Copy)]
pub(crate) struct Family {
    pub(crate) name: &'static str,
    pub(crate) first: u32,
    pub(crate) count: u32,
    stride: u32,
}

const fn several(name: &'static str, first: u32, count: u32) -> Family {
    Family { name, first, count, stride: 1 }
}

const fn one(name: &'static str, address: u32) -> Family {
    several(name, address, 1)
}

/// Every register that is the PMU's on some processor.
pub(crate) const FAMILIES: [Family; 42] = [
    several("IA32_PMC#", PMC, 10),
    several("IA32_A_PMC#", FULL_PMC, 10),
    several("IA32_PERFEVTSEL#", SELECT, 10),
    several("IA32_FIXED_CTR#", FIXED_CTR, 7),
    Family { stride: 4, ..several("IA32_PMC_GP#_CTR", V6_PMC, 16) },
    Family { stride: 4, ..several("IA32_PMC_GP#_CFG_A", V6_SELECT, 16) },
    Family { stride: 4, ..several("IA32_PMC_FX#_CTR", V6_FIXED_CTR, 8) },
    one("IA32_FIXED_CTR_CTRL", FIXED_CTRL),
    one("IA32_PERF_GLOBAL_CTRL", GLOBAL_CTRL),
    one("IA32_PERF_GLOBAL_STATUS", STATUS),
    one("IA32_PERF_GLOBAL_STATUS_RESET", STATUS_RESET),
    one("IA32_PERF_GLOBAL_STATUS_SET", STATUS_SET),
    one("IA32_PERF_GLOBAL_INUSE", IN_USE),
    one("IA32_PERF_CAPABILITIES", CAPABILITIES),
    one("IA32_DEBUGCTL", DEBUGCTL),
    one("PERF_METRICS", METRICS),
    one("MSR_TSX_FORCE_ABORT", 0x10F),
    several("MSR_OFFCORE_RSP_#", 0x1A6, 2),
    several("MSR_OMR_#", 0x3E0, 4),
    one("MSR_PEBS_LD_LAT_THRESHOLD", 0x3F6),
    one("MSR_PEBS_FRONTEND", 0x3F7),
    one("IA32_PEBS_ENABLE", PEBS_ENABLE),
    one("MSR_PEBS_DATA_CFG", PEBS_DATA_CFG),
    one("IA32_DS_AREA", DS_AREA),
    one("MSR_LBR_SELECT", LBR_SELECT),
    one("MSR_LASTBRANCH_TOS", LBR_TOS),
    several("MSR_LASTBRANCH_#_FROM_IP", 0x40, 8),
    several("MSR_LASTBRANCH_#_TO_IP", 0x60, 8),
    several("MSR_LASTBRANCH_#_FROM_IP", 0x680, 32),
    several("MSR_LASTBRANCH_#_TO_IP", 0x6C0, 32),
    several("MSR_LBR_INFO_#", 0xDC0, 32),
    one("IA32_LBR_CTL", LBR_CTL),
    one("IA32_LBR_DEPTH", LBR_DEPTH),
    several("IA32_LBR_#_FROM_IP", 0x1500, 64),
    several("IA32_LBR_#_TO_IP", 0x1600, 64),
    several("IA32_LBR_#_INFO", 0x1200, 64),
    one("IA32_RTIT_CTL", RTIT_CTL),
    one("IA32_RTIT_STATUS", RTIT_STATUS),
    one("IA32_RTIT_OUTPUT_BASE", RTIT_BASE),
    one("IA32_RTIT_OUTPUT_MASK_PTRS", RTIT_POINTERS),
    one("IA32_RTIT_CR3_MATCH", RTIT_CR3),
    several("IA32_RTIT_ADDR_BOUND#", RTIT_BOUND, 8),
];

impl Family {
    pub(crate) fn addresses(self) -> impl Iterator<Item = u32> {
        (0..self.count).map(move |number| self.first + number * self.stride)
    }
}

/// The register's name and address.
pub(crate) fn name(msr: u32) -> String {
    let in_family = |family: &Family| {
        let number = family.addresses().position(|address| address == msr)?;
        Some(family.name.replace('#', &format!("{number}")))
    };
    format!("{} ({msr:#x})", FAMILIES.iter().find_map(in_family).as_deref().unwrap_or("MSR"))
}
