//! Register addresses and bit layouts, under the names of Intel's manual.

use crate::bits::bit;

pub(crate) const SMI_COUNT: u32 = 0x34;
pub(crate) const BIOS_SIGN_ID: u32 = 0x8B;
pub(crate) const PMC0: u32 = 0xC1;
pub(crate) const PLATFORM_INFO: u32 = 0xCE;
pub(crate) const TSX_FORCE_ABORT: u32 = 0x10F;
pub(crate) const PERFEVTSEL0: u32 = 0x186;
pub(crate) const MISC_ENABLE: u32 = 0x1A0;
pub(crate) const LBR_SELECT: u32 = 0x1C8;
pub(crate) const LBR_TOS: u32 = 0x1C9;
pub(crate) const DEBUGCTL: u32 = 0x1D9;
pub(crate) const FIXED_CTR0: u32 = 0x309;
pub(crate) const PERF_METRICS: u32 = 0x329;
pub(crate) const PERF_CAPABILITIES: u32 = 0x345;
pub(crate) const FIXED_CTR_CTRL: u32 = 0x38D;
pub(crate) const GLOBAL_STATUS: u32 = 0x38E;
pub(crate) const GLOBAL_CTRL: u32 = 0x38F;
pub(crate) const GLOBAL_STATUS_RESET: u32 = 0x390;
pub(crate) const GLOBAL_STATUS_SET: u32 = 0x391;
pub(crate) const GLOBAL_INUSE: u32 = 0x392;
pub(crate) const PEBS_ENABLE: u32 = 0x3F1;
pub(crate) const PEBS_DATA_CFG: u32 = 0x3F2;
pub(crate) const VMX_MISC: u32 = 0x485;
pub(crate) const A_PMC0: u32 = 0x4C1;
pub(crate) const RTIT_OUTPUT_BASE: u32 = 0x560;
pub(crate) const RTIT_OUTPUT_MASK_PTRS: u32 = 0x561;
pub(crate) const RTIT_CTL: u32 = 0x570;
pub(crate) const RTIT_STATUS: u32 = 0x571;
pub(crate) const RTIT_CR3_MATCH: u32 = 0x572;
pub(crate) const RTIT_ADDR0_A: u32 = 0x580;
pub(crate) const DS_AREA: u32 = 0x600;
pub(crate) const LBR_CTL: u32 = 0x14CE;
pub(crate) const LBR_DEPTH: u32 = 0x14CF;

/// Version 6 gives each counter a block of four addresses.
pub(crate) const V6_STRIDE: u32 = 4;
pub(crate) const V6_GP0_CTR: u32 = 0x1900;
pub(crate) const V6_GP0_CFG: u32 = 0x1901;
pub(crate) const V6_FX0_CTR: u32 = 0x1980;

pub(crate) const RDPMC_METRICS: u32 = 1 << 29;

/// IA32_PERFEVTSELn.
pub(crate) mod select {
    use super::bit;

    /// The event number and the unit mask.
    pub(crate) const CODE: u64 = 0xFFFF;
    pub(crate) const USER: u64 = bit(16);
    pub(crate) const KERNEL: u64 = bit(17);
    pub(crate) const EDGE: u64 = bit(18);
    pub(crate) const INTERRUPT: u64 = bit(20);
    pub(crate) const ANY_THREAD: u64 = bit(21);
    pub(crate) const ENABLE: u64 = bit(22);
    pub(crate) const INVERT: u64 = bit(23);
    pub(crate) const CMASK: u64 = 0xFF << 24;
    pub(crate) const IN_TX: u64 = bit(32);
    pub(crate) const IN_TX_CHECKPOINTED: u64 = bit(33);
    pub(crate) const ADAPTIVE: u64 = bit(34);
    pub(crate) const EQUAL: u64 = bit(36);
    pub(crate) const UMASK2: u64 = 0xFF << 40;
}

/// One counter's four bits in IA32_FIXED_CTR_CTRL.
pub(crate) mod fixed_control {
    pub(crate) const KERNEL: u64 = 1;
    pub(crate) const USER: u64 = 2;
    pub(crate) const ANY_THREAD: u64 = 4;
    pub(crate) const INTERRUPT: u64 = 8;
    pub(crate) const ADAPTIVE: u64 = 1 << 32;
}

/// The bits of the global registers that belong to no counter.
pub(crate) mod global {
    use super::bit;

    pub(crate) const METRICS: u64 = bit(48);
    pub(crate) const TRACE_REGION_FULL: u64 = bit(55);
    pub(crate) const LBRS_FROZEN: u64 = bit(58);
    pub(crate) const COUNTERS_FROZEN: u64 = bit(59);
    pub(crate) const UNCORE: u64 = bit(61);
    pub(crate) const PEBS_THRESHOLD: u64 = bit(62);
    pub(crate) const CONDITION_CHANGED: u64 = bit(63);
}

pub(crate) mod debugctl {
    pub(crate) const LBR: u64 = 1;
    pub(crate) const STEP_BRANCHES: u64 = 1 << 1;
    pub(crate) const BUS_LOCK_TRAP: u64 = 1 << 2;
    pub(crate) const FREEZE_LBRS: u64 = 1 << 11;
    pub(crate) const FREEZE_ON_PMI: u64 = 1 << 12;
    pub(crate) const FREEZE_IN_SMM: u64 = 1 << 14;
    pub(crate) const DEBUG_TRANSACTIONS: u64 = 1 << 15;
}

pub(crate) mod misc_enable {
    pub(crate) const PERFMON_AVAILABLE: u64 = 1 << 7;
    pub(crate) const BTS_UNAVAILABLE: u64 = 1 << 11;
    pub(crate) const PEBS_UNAVAILABLE: u64 = 1 << 12;
    pub(crate) const LIMIT_CPUID: u64 = 1 << 22;
}

pub(crate) mod perf_capabilities {
    pub(crate) const PEBS_TRAP: u64 = 1 << 6;
    pub(crate) const PEBS_REGISTERS: u64 = 1 << 7;
    pub(crate) const SMM_FREEZE: u64 = 1 << 12;
    pub(crate) const FULL_WIDTH_WRITES: u64 = 1 << 13;
    pub(crate) const PEBS_BASELINE: u64 = 1 << 14;
    pub(crate) const METRICS: u64 = 1 << 15;
}

/// IA32_RTIT_CTL.
pub(crate) mod trace_control {
    use super::bit;

    pub(crate) const ON: u64 = 1;
    pub(crate) const CYC: u64 = bit(1);
    pub(crate) const KERNEL: u64 = bit(2);
    pub(crate) const USER: u64 = bit(3);
    pub(crate) const PTWRITE_IP: u64 = bit(5);
    pub(crate) const CR3_FILTER: u64 = bit(7);
    pub(crate) const TABLE: u64 = bit(8);
    pub(crate) const MTC: u64 = bit(9);
    pub(crate) const TSC: u64 = bit(10);
    pub(crate) const NO_RETURN_COMPRESSION: u64 = bit(11);
    pub(crate) const PTWRITE: u64 = bit(12);
    pub(crate) const BRANCHES: u64 = bit(13);
    /// The values of the first range's four bits.
    pub(crate) const RANGE_FILTERS: u64 = 1 << 32;
    pub(crate) const RANGE_STOPS: u64 = 2 << 32;
}

pub(crate) mod trace_status {
    pub(crate) const ERROR: u64 = 1 << 4;
    pub(crate) const STOPPED: u64 = 1 << 5;
}

/// The performance entry of the local vector table.
pub(crate) mod lvt {
    pub(crate) const NMI: u32 = 0x400;
    pub(crate) const MASKED: u32 = 1 << 16;
    /// The vector, the delivery mode and the mask.
    pub(crate) const WRITABLE: u32 = 0x7FF | MASKED;
}
