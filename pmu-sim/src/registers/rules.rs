//! Which registers a processor has, and which of their bits can be written.

use super::Register::{self, *};
use super::TraceRegister::*;
use super::trace_control::Control as TraceControl;
use super::{FIXED, Reason};
use crate::bits::ones;
use crate::machine::Platform;
use crate::machine::designs::Design;
use crate::machine::profile::{MOST_FIXED, Profile};
use crate::machine::trace::Feature;

fn when(condition: bool, bits: u64) -> u64 {
    if condition { bits } else { 0 }
}

impl Register {
    /// Says why, if the processor lacks the register.
    pub(crate) fn check_present(self, on: &Profile) -> Result<(), Reason> {
        let needs =
            |present: bool, what: &'static str| present.then_some(()).ok_or(Reason::Needs(what));
        let kvm = on.platform == Platform::Kvm;
        let legacy_lbrs = on.legacy_lbrs;
        match self {
            TimeStamp | Lvt | DebugControl => return Ok(()),
            MiscEnable | Microcode | PlatformInfo => {
                return needs(on.is_intel, "an Intel processor");
            }
            SmiCount => return needs(on.counts_smis, "Nehalem, Silvermont or a later core"),
            VmxMisc => return needs(on.has_vmx, "VMX (CPUID.1:ECX[5])"),
            Capabilities => return needs(on.perf_capabilities.is_some(), "PDCM (CPUID.1:ECX[15])"),
            TsxForceAbort => return needs(on.tsx_force_abort, "CPUID.7:EDX[13]"),
            DsArea => return needs(on.debug_store, "the debug store (CPUID.1:EDX[21])"),
            _ if on.version == 0 => return Err(Reason::NoPmu),
            _ => {}
        }
        match self {
            V6Counter(_) | V6Select(_) | V6Fixed(_) => needs(on.version >= 6, "perfmon version 6"),
            FullCounter(_) => {
                needs(on.capable(13), "full-width writes (IA32_PERF_CAPABILITIES[13])")
            }
            Fixed(_) | FixedControl | Status | Control | StatusReset => {
                needs(on.version >= 2, "perfmon version 2")
            }
            StatusSet | InUse => needs(on.version >= 4, "perfmon version 4"),
            Metrics => needs(on.metrics != 0, "top-down metrics (IA32_PERF_CAPABILITIES[15])"),
            Filter(_) if kvm => needs(false, "bare metal: KVM offers no extra registers"),
            Filter(address) => {
                needs(on.design.filter_bits(address, on.model).is_some(), "another model")
            }
            PebsEnable => needs(on.pebs, "PEBS (CPUID.1:EDX[21], and IA32_MISC_ENABLE[12] clear)"),
            PebsData => {
                needs(on.pebs && on.pebs_baseline, "adaptive PEBS (IA32_PERF_CAPABILITIES[14])")
            }
            ArchLbrControl | ArchLbrDepth | LbrEntry(0x1200.., _) => {
                needs(on.lbr_depths != 0, "architectural LBR (CPUID.7:EDX[19])")
            }
            LbrTop => needs(legacy_lbrs != 0, "legacy LBR"),
            LbrSelect => {
                let filters =
                    legacy_lbrs != 0 && !matches!(on.design, Design::Core2 | Design::Bonnell);
                needs(filters, "legacy LBR with a filter")
            }
            LbrEntry(base, entry) => {
                let low = matches!(on.design, Design::Core2 | Design::Bonnell | Design::Silvermont);
                let has_info = matches!(on.lbr_format, 5 | 7);
                let there = if base == 0xDC0 { has_info } else { low == (base < 0x100) };
                needs(there && entry < legacy_lbrs, "a model with that legacy LBR entry")
            }
            Trace(_) if !on.has_trace => needs(false, "Intel PT (CPUID.7:EBX[25])"),
            Trace(OutputBase | OutputPointers) => needs(
                on.trace.has(Feature::Topa) || on.trace.has(Feature::SingleRange),
                "Intel PT with output to memory",
            ),
            Trace(Cr3Match) => {
                needs(on.trace.has(Feature::Cr3Filter), "Intel PT with a CR3 filter")
            }
            Trace(Bound(index)) => {
                needs(index / 2 < on.trace.ranges, "Intel PT with that address range")
            }
            _ => Ok(()),
        }?;
        match self.counter() {
            Some(counter) if !on.has_counter(counter) => {
                Err(Reason::NoSuchCounter { present: on.counters })
            }
            _ => Ok(()),
        }
    }

    /// The bits that a write may set; `None` if the register is read-only.
    pub(crate) fn writable(self, on: &Profile) -> Option<u64> {
        let kvm = on.platform == Platform::Kvm;
        let adaptive = on.pebs_baseline;
        let metrics = when(on.metrics != 0, 1 << 48);
        let general = on.counters & ones(FIXED);
        Some(match self {
            Capabilities | Status | InUse | PlatformInfo | SmiCount | VmxMisc => return None,
            FullCounter(n) | V6Counter(n) => ones(on.width(n)),
            Fixed(_) if kvm => u64::MAX,
            Fixed(m) | V6Fixed(m) => ones(on.width(FIXED + m)),
            Select(n) | V6Select(n) => {
                0xFFDF_FFFF
                    | when(on.any_thread, 1 << 21)
                    | when(on.tsx, 1 << 32)
                    | when(on.tsx && n == 2, 1 << 33)
                    | when(adaptive, 1 << 34)
                    | when(on.logs_counters_in_lbr, 1 << 35)
                    | when(on.equal, 1 << 36)
                    | when(on.umask2, 0xFF << 40)
            }
            FixedControl => {
                let field = 0b1011 | when(on.any_thread, 0b100) | when(adaptive, 1 << 32);
                (0..MOST_FIXED)
                    .fold(0, |all, m| all | when(on.has_counter(FIXED + m), field << (4 * m)))
            }
            Control => on.counters | metrics,
            StatusReset | StatusSet => {
                on.counters
                    | metrics
                    | when(on.has_trace, 1 << 55)
                    | when(on.version >= 4, 0b11 << 58)
                    | when(on.version >= 4 && on.sgx, 1 << 60)
                    | when(on.version >= 3, 1 << 61)
                    | 1 << 62
                    | when(self == StatusReset, 1 << 63)
            }
            Metrics => ones(8 * on.metrics),
            DebugControl if kvm || on.version == 0 => 0b11,
            DebugControl => {
                0x7C3
                    | when(on.bus_lock_trap, 1 << 2)
                    | when(on.version >= 2, 0b11 << 11)
                    | when(on.design.within(Design::Nehalem, Design::CoyoteCove), 1 << 13)
                    | when(on.capable(12), 1 << 14)
                    | when(on.tsx, 1 << 15)
            }
            TsxForceAbort => 0b111,
            Lvt => 0x1_17FF,
            Filter(address) => on.design.filter_bits(address, on.model)?,
            PebsEnable if adaptive || on.design == Design::GoldmontPlus => {
                on.counters | when(on.capable(16), 0b111 << 60)
            }
            PebsEnable if on.design.within(Design::Nehalem, Design::Skylake) => {
                0xF_0000_000F | when(on.design == Design::SandyBridge, 1 << 63)
            }
            PebsEnable if on.design.within(Design::IceLake, Design::CoyoteCove) => general,
            PebsEnable if on.design >= Design::Tremont => general,
            PebsEnable => general & 1,
            PebsData => {
                let counters = (general & 0xFFFF) << 32 | on.counters >> FIXED << 48;
                0xFF00_000F | when(on.pebs_format >= 6, counters | 0x10 | when(metrics != 0, 0x20))
            }
            LbrSelect => {
                0x1FF
                    | when(
                        on.design.within(Design::Haswell, Design::IceLake)
                            || on.design >= Design::Goldmont,
                        0x200,
                    )
            }
            LbrTop => u64::from(on.design.lbr_depth()) - 1,
            ArchLbrControl => {
                let has = |feature: u32| on.lbr_filters >> feature & 1 == 1;
                1 | when(has(0), 0b110) | when(has(1), 0x7F_0000) | when(has(2), 1 << 3)
            }
            LbrEntry(0xDC0, _) => 0x8000_0000_0000_FFFF | when(on.lbr_format == 5, 0b11 << 61),
            LbrEntry(0x1200, _) => 0xFF00_00FF_0000_FFFF,
            Counter(_) | MiscEnable | Microcode | TimeStamp | DsArea | LbrEntry(..)
            | ArchLbrDepth => u64::MAX,
            Trace(OutputBase) => on.trace.physical_mask & !0x7F,
            Trace(OutputPointers | Bound(_)) => u64::MAX,
            Trace(Ctl) => TraceControl::writable(&on.trace),
            Trace(State) => {
                0x37 | when(on.trace.has(Feature::Preservation), 0xC0)
                    | when(on.trace.has(Feature::CyclesAndPsb), ones(17) << 32)
            }
            Trace(Cr3Match) => !0x1F,
        })
    }
}
