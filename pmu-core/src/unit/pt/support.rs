//! What CPUID leaf 0x14 offers, and whether a trace keeps to it. Anything else would fault.

use super::config::{MOST_RANGES, TraceConfig, TraceMode};
use crate::cpu::discovery::Capabilities;
use crate::cpu::model::Microarch;
use crate::error::NoTrace;
use crate::hw::hardware::{Cpuid, Hardware};
use crate::hw::msr::{self, rtit_ctl};
use crate::hw::probe::peek;
use crate::util::bits::{bit, flag, low_bits, ones};

/// What a decoder must know of the processor that wrote a trace. A trace does not describe itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TraceSource {
    /// The family, for the errata.
    pub family: u16,
    /// The model.
    pub model: u8,
    /// The stepping.
    pub stepping: u8,
    /// The time-stamp ticks in one of the crystal clock, as a numerator and a denominator.
    pub tsc_to_crystal: Option<(u32, u32)>,
    /// The highest ratio of the core's clock to the bus's without turbo, at which the time-stamp
    /// counter runs.
    pub nominal_ratio: Option<u8>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Support {
    pub(super) source: TraceSource,
    features: Cpuid,
    values: Cpuid,
    ranges: u8,
    physical_bits: u32,
    linear_bits: u32,
    /// Erratum BDM106.
    needs_branches: bool,
    /// Whether VMXON clears TraceEn, and IA32_RTIT_CTL then cannot be written until VMXOFF.
    pub(super) yields_to_vmx: bool,
}

impl Support {
    pub(crate) fn discover<H: Hardware>(hardware: &H, on: &Capabilities) -> Result<Self, NoTrace> {
        let cpuid = &on.cpuid;
        if !cpuid.processor_trace || cpuid.highest_leaf < 0x14 {
            return Err(NoTrace::NotOffered);
        }
        peek(hardware, msr::IA32_RTIT_CTL).ok_or(NoTrace::NotOffered)?;
        let leaf = |present: bool, leaf, subleaf| {
            if present { hardware.cpuid(leaf, subleaf) } else { Cpuid::default() }
        };
        let features = leaf(true, 0x14, 0);
        let crystal = leaf(cpuid.highest_leaf >= 0x15, 0x15, 0);
        let widths = leaf(leaf(true, 0x8000_0000, 0).eax >= 0x8000_0008, 0x8000_0008, 0).eax;
        let ratio = peek(hardware, msr::MSR_PLATFORM_INFO).map(|info| (info >> 8) as u8);
        let has_vmx = flag(hardware.cpuid(1, 0).ecx, 5);
        let traces_in_vmx =
            || peek(hardware, msr::IA32_VMX_MISC).is_some_and(|it| it & bit(14) != 0);
        Ok(Self {
            yields_to_vmx: has_vmx && !traces_in_vmx(),
            source: TraceSource {
                family: cpuid.family,
                model: cpuid.model,
                stepping: cpuid.stepping,
                tsc_to_crystal: (crystal.eax != 0 && crystal.ebx != 0)
                    .then_some((crystal.ebx, crystal.eax)),
                nominal_ratio: ratio.filter(|&ratio| ratio != 0),
            },
            features,
            values: leaf(features.eax >= 1, 0x14, 1),
            ranges: match flag(features.ebx, 2) {
                true => cpuid.trace_address_ranges.min(MOST_RANGES as u8),
                false => 0,
            },
            physical_bits: if widths & 0xFF == 0 { 52 } else { widths & 0xFF },
            linear_bits: if widths >> 8 & 0xFF == 57 { 57 } else { 48 },
            needs_branches: on.microarch == Microarch::Broadwell,
        })
    }

    /// The registers that a trace changes, each with the bits that it is safe to put back.
    pub(crate) fn registers(&self) -> impl Iterator<Item = (u32, u64)> {
        let has_output = self.has_table() || self.has_single_range();
        let output =
            has_output.then_some([msr::IA32_RTIT_OUTPUT_BASE, msr::IA32_RTIT_OUTPUT_MASK_PTRS]);
        let cr3 = flag(self.features.ebx, 0).then_some(msr::IA32_RTIT_CR3_MATCH);
        let ranges =
            (msr::IA32_RTIT_ADDR0_A..msr::IA32_DS_AREA).take(usize::from(self.ranges) << 1);
        let rest =
            output.into_iter().flatten().chain(cr3).chain(ranges).chain([msr::IA32_RTIT_STATUS]);
        rest.map(|address| (address, u64::MAX)).chain([(msr::IA32_RTIT_CTL, !rtit_ctl::TRACE_EN)])
    }

    pub(super) const fn has_table(&self) -> bool {
        flag(self.features.ecx, 0)
    }

    pub(super) const fn has_many_regions(&self) -> bool {
        flag(self.features.ecx, 1)
    }

    pub(super) const fn has_single_range(&self) -> bool {
        flag(self.features.ecx, 2)
    }

    pub(super) const fn can_write(&self, last_address: u64) -> bool {
        last_address <= low_bits(self.physical_bits)
    }

    /// Fills in what the user has left to the driver, for a buffer of `size` bytes.
    pub(super) fn complete(&self, config: &mut TraceConfig, size: u64) -> Result<(), NoTrace> {
        let fits = |period: u8, share: u64| 2048u64.wrapping_shl(period.into()) <= share;
        match config.psb_period {
            Some(period @ ..16) if config.mode == TraceMode::Ring && !fits(period, size / 2) => {
                return Err(NoTrace::PsbPeriodTooLong);
            }
            None if flag(self.features.ebx, 1) => {
                let legal = || ones((self.values.ebx >> 16).into()).map(|period| period as u8);
                let usual = legal().filter(|&period| fits(period, (size / 4).min(16 << 10))).last();
                config.psb_period = usual.or(legal().next());
            }
            _ => {}
        }
        let highest_low = low_bits(self.linear_bits.wrapping_sub(1));
        let hole = highest_low.wrapping_add(1)..!highest_low;
        for [first, last] in config.ranges.iter_mut().take(config.range_count.into()) {
            *first = if hole.contains(first) { hole.end } else { *first };
            *last = if hole.contains(last) { highest_low } else { *last };
            if first > last {
                return Err(NoTrace::EmptyRange);
            }
        }
        Ok(())
    }

    /// IA32_RTIT_CTL for a completed `config`, without its bits for the output and for starting.
    pub(super) fn control_for(&self, config: &TraceConfig) -> Result<u64, NoTrace> {
        let needs = |feature: u32, what| match flag(self.features.ebx, feature) {
            true => Ok(()),
            false => Err(NoTrace::Lacks(what)),
        };
        let field = |value: u8, legal: u32, what, shift: u32| match value {
            ..16 if flag(legal, value.into()) => Ok(u64::from(value).wrapping_shl(shift)),
            _ => Err(NoTrace::IllegalValue { what, legal: legal as u16 }),
        };
        let mut bits = config.control;
        if bits & rtit_ctl::CR3_FILTER != 0 {
            needs(0, "filter by CR3")?;
        }
        if bits & rtit_ctl::PTW_EN != 0 {
            needs(4, "PTWRITE")?;
        }
        if let Some(period) = config.mtc {
            needs(3, "MTC packets")?;
            bits |= rtit_ctl::MTC_EN | field(period, self.values.eax >> 16, "MTC period", 14)?;
        }
        if let Some(threshold) = config.cyc {
            needs(1, "CYC packets")?;
            bits |= rtit_ctl::CYC_EN | field(threshold, self.values.ebx, "CYC threshold", 19)?;
        }
        if let Some(period) = config.psb_period {
            needs(1, "choice of the PSB period")?;
            bits |= field(period, self.values.ebx >> 16, "PSB period", 24)?;
        }
        if config.range_count > self.ranges {
            return Err(NoTrace::TooManyRanges(self.ranges));
        } else if self.needs_branches && bits & rtit_ctl::BRANCH_EN == 0 {
            return Err(NoTrace::Lacks("trace without branches"));
        }
        Ok(bits)
    }
}
