//! Register values in words.

use super::FIXED;
use super::Register::{self, *};
use crate::machine::profile::{MOST_FIXED, MOST_GENERAL, ones};
use core::fmt;

/// A name, the lowest bit, and the number of bits.
type Field = (&'static str, u32, u32);

const SELECT: &[Field] = &[
    ("event", 0, 8),
    ("umask", 8, 8),
    ("USR", 16, 1),
    ("OS", 17, 1),
    ("EDGE", 18, 1),
    ("PC", 19, 1),
    ("INT", 20, 1),
    ("ANY", 21, 1),
    ("EN", 22, 1),
    ("INV", 23, 1),
    ("cmask", 24, 8),
    ("IN_TX", 32, 1),
    ("IN_TXCP", 33, 1),
    ("ADAPTIVE", 34, 1),
    ("LBR_LOG", 35, 1),
    ("EQ", 36, 1),
    ("umask2", 40, 8),
];
const FIXED_CONTROL: &[Field] =
    &[("OS", 0, 1), ("USR", 1, 1), ("ANY", 2, 1), ("PMI", 3, 1), ("ADAPTIVE", 32, 1)];
const STATUS: &[Field] = &[
    ("METRICS", 48, 1),
    ("TRACE_TOPA", 55, 1),
    ("LBR_FRZ", 58, 1),
    ("CTR_FRZ", 59, 1),
    ("ASCI", 60, 1),
    ("UNCORE", 61, 1),
    ("OVF_BUF", 62, 1),
    ("COND_CHGD", 63, 1),
];
const DEBUG_CONTROL: &[Field] = &[
    ("LBR", 0, 1),
    ("BTF", 1, 1),
    ("BUS_LOCK", 2, 1),
    ("TR", 6, 1),
    ("BTS", 7, 1),
    ("BTINT", 8, 1),
    ("BTS_OFF_OS", 9, 1),
    ("BTS_OFF_USR", 10, 1),
    ("FREEZE_LBRS_ON_PMI", 11, 1),
    ("FREEZE_PERFMON_ON_PMI", 12, 1),
    ("UNCORE_PMI", 13, 1),
    ("FREEZE_IN_SMM", 14, 1),
    ("RTM_DEBUG", 15, 1),
];
const CAPABILITIES: &[Field] = &[
    ("lbr_format", 0, 6),
    ("PEBS_TRAP", 6, 1),
    ("PEBS_REGISTERS", 7, 1),
    ("pebs_format", 8, 4),
    ("SMM_FREEZE", 12, 1),
    ("FULL_WIDTH_WRITES", 13, 1),
    ("PEBS_BASELINE", 14, 1),
    ("PERF_METRICS", 15, 1),
    ("PEBS_TO_PT", 16, 1),
    ("RETIRE_LATENCY", 17, 1),
];
const METRICS: &[Field] = &[
    ("retiring", 0, 8),
    ("bad_speculation", 8, 8),
    ("frontend_bound", 16, 8),
    ("backend_bound", 24, 8),
    ("heavy_operations", 32, 8),
    ("branch_mispredicts", 40, 8),
    ("fetch_latency", 48, 8),
    ("memory_bound", 56, 8),
];
const MISC_ENABLE: &[Field] = &[
    ("PERFMON_AVAILABLE", 7, 1),
    ("BTS_UNAVAILABLE", 11, 1),
    ("PEBS_UNAVAILABLE", 12, 1),
    ("LIMIT_CPUID", 22, 1),
];
const LVT: &[Field] =
    &[("vector", 0, 8), ("delivery_mode", 8, 3), ("PENDING", 12, 1), ("MASKED", 16, 1)];

/// Shows the fields of a register that are not zero, each after a space.
pub(crate) struct Decoded(pub(crate) Register, pub(crate) u64);

impl fmt::Display for Decoded {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self(register, value) = *self;
        if matches!(register, Control | Status | StatusReset | StatusSet | InUse) {
            for bit in (0..MOST_GENERAL)
                .chain(FIXED..FIXED + MOST_FIXED)
                .filter(|bit| value >> bit & 1 == 1)
            {
                match bit.checked_sub(FIXED) {
                    None => write!(f, " PMC{bit}")?,
                    Some(m) => write!(f, " FIXED{m}")?,
                }
            }
        }
        if register == FixedControl {
            for m in 0..MOST_FIXED {
                for (name, ..) in
                    FIXED_CONTROL.iter().filter(|(_, bit, _)| value >> (4 * m + bit) & 1 == 1)
                {
                    write!(f, " FIXED{m}.{name}")?;
                }
            }
        }
        let fields = match register {
            Select(_) | V6Select(_) => SELECT,
            Control => &STATUS[..1],
            Status | StatusReset | StatusSet => STATUS,
            InUse => &[("PMI", 63, 1)],
            DebugControl => DEBUG_CONTROL,
            Capabilities => CAPABILITIES,
            Metrics => METRICS,
            MiscEnable => MISC_ENABLE,
            Lvt => LVT,
            TsxForceAbort => &[("RTM_FORCE_ABORT", 0, 1)],
            _ => &[],
        };
        for &(name, lowest, bits) in fields {
            match value >> lowest & ones(bits) {
                0 => {}
                _ if bits == 1 => write!(f, " {name}")?,
                field => write!(f, " {name}={field:#x}")?,
            }
        }
        Ok(())
    }
}

/// Shows the set bits of a value as a list of ranges, such as `3, 48-63`.
pub(crate) struct Bits(pub(crate) u64);

impl fmt::Display for Bits {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (mut rest, mut separator) = (self.0, "");
        while rest != 0 {
            let first = rest.trailing_zeros();
            let end = first + (rest >> first).trailing_ones();
            write!(f, "{separator}{first}")?;
            if end > first + 1 {
                write!(f, "-{}", end - 1)?;
            }
            (rest, separator) = (rest & !ones(end), ", ");
        }
        Ok(())
    }
}
