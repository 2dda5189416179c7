//! What CPUID says, with no correction and no MSR access.

use crate::hw::hardware::{Cpuid, Hardware};
use crate::util::bits::{flag, low_bits};
use raw_cpuid::{CpuId, CpuIdReader, CpuIdResult};

/// What CPUID enumerates on one logical processor. Hybrid cores differ, so ask on each.
///
/// [`Capabilities`](crate::Capabilities) has what the driver makes of it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Enumeration {
    vendor: [u32; 3],
    pub(crate) highest_leaf: u32,
    /// The family, with its extension added.
    pub family: u16,
    /// The model, with its extension as the high digit.
    pub model: u8,
    /// The stepping.
    pub stepping: u8,
    /// The version of architectural performance monitoring; 0 for none.
    pub perfmon_version: u8,
    /// The bitmap of general-purpose counters.
    pub general_mask: u32,
    /// Their width in bits.
    pub general_width: u8,
    /// The bitmap of fixed counters.
    pub fixed_mask: u32,
    /// Their width in bits.
    pub fixed_width: u8,
    /// The fixed counters by leaf 0xA's count, which from version 5 on adds to the bitmap.
    pub(crate) contiguous_fixed: u32,
    /// Bit `i` is set if architectural event `i` is present.
    pub architectural_events: u32,
    /// The core type of leaf 0x1A: 0x40 for Core, 0x20 for Atom, 0 if not reported.
    pub core_type: u8,
    /// The native model of leaf 0x1A, which tells designs of one core type apart.
    pub native_model: u32,
    /// Whether the part has cores of several types.
    pub hybrid: bool,
    /// Whether a hypervisor is present.
    pub hypervisor: bool,
    /// Whether IA32_PERF_CAPABILITIES exists.
    pub pdcm: bool,
    /// Whether the debug store exists.
    pub debug_store: bool,
    /// Whether PEBS is architectural, so that leaf 0x23 describes it and it has no debug store.
    pub architectural_pebs: bool,
    /// Whether last branch records are architectural.
    pub architectural_lbr: bool,
    /// Whether Intel Processor Trace exists.
    pub processor_trace: bool,
    /// The number of address ranges by which a trace can be filtered.
    pub trace_address_ranges: u8,
    /// The time-stamp counter's rate, if leaf 0x15 or 0x16 gives it.
    pub tsc_hz: Option<u64>,
    /// Whether an overflow of one counter can reload others.
    pub auto_reload: bool,
    pub(crate) rdpmc_user_disable: bool,
    pub(crate) any_thread: bool,
    pub(crate) umask2: bool,
    pub(crate) equal: bool,
    pub(crate) tsx: bool,
    /// Transactions clobber counter 3 unless they are forced to abort.
    pub(crate) tsx_takes_counter_3: bool,
}

struct Leaves<'a> {
    cpuid: &'a dyn Fn(u32, u32) -> Cpuid,
    highest_leaf: u32,
}

impl Leaves<'_> {
    /// The processor answers for a leaf above its highest with that one's data, and not with zeros.
    #[inline(never)]
    fn get(&self, leaf: u32, subleaf: u32) -> Cpuid {
        if leaf <= self.highest_leaf { (self.cpuid)(leaf, subleaf) } else { Cpuid::default() }
    }
}

/// The `raw-cpuid` crate's decoder, for the leaves that it knows. It is not told the vendor, since
/// reading that would link a UTF-8 check into every kernel.
pub(crate) fn decoder(cpuid: impl Fn(u32, u32) -> Cpuid + Clone) -> CpuId<impl CpuIdReader> {
    CpuId::with_cpuid_reader(move |leaf, subleaf| {
        let Cpuid { eax, ebx, ecx, edx } = cpuid(leaf, subleaf);
        match leaf {
            0 => CpuIdResult { eax, ebx: 0, ecx: 0, edx: 0 },
            _ => CpuIdResult { eax, ebx, ecx, edx },
        }
    })
}

impl Enumeration {
    /// Asks `cpuid`, which takes a leaf and a subleaf.
    pub fn read(cpuid: &dyn Fn(u32, u32) -> Cpuid) -> Self {
        let Cpuid { eax: highest_leaf, ebx, ecx, edx } = cpuid(0, 0);
        let leaves = Leaves { cpuid, highest_leaf };
        let mut found = Self { vendor: [ebx, edx, ecx], highest_leaf, ..Self::default() };
        let decoder = decoder(|leaf, subleaf| leaves.get(leaf, subleaf));
        found.read_features(&leaves, &decoder);
        found.read_perfmon(&leaves, &decoder);
        found
    }

    /// The vendor's name in ASCII, such as `GenuineIntel`.
    pub fn vendor(&self) -> [u8; 12] {
        let [[a, b, c, d], [e, f, g, h], [i, j, k, l]] = self.vendor.map(u32::to_le_bytes);
        [a, b, c, d, e, f, g, h, i, j, k, l]
    }

    pub(crate) fn is_intel(&self) -> bool {
        self.vendor
            == const {
                [
                    u32::from_le_bytes(*b"Genu"),
                    u32::from_le_bytes(*b"ineI"),
                    u32::from_le_bytes(*b"ntel"),
                ]
            }
    }

    fn read_features(&mut self, leaves: &Leaves<'_>, decoder: &CpuId<impl CpuIdReader>) {
        if let Some(info) = decoder.get_feature_info() {
            // The decoder's own sums depend on the vendor; these rules hold for all of them.
            let base = info.base_family_id();
            let extension = if base == 0xF { info.extended_family_id() } else { 0 };
            self.family = u16::from(base).wrapping_add(extension.into());
            let high = if self.family >= 6 { info.extended_model_id() } else { 0 };
            self.model = high << 4 | info.base_model_id();
            self.stepping = info.stepping_id();
            self.hypervisor = info.has_hypervisor();
            self.pdcm = info.has_pdcm();
            self.debug_store = info.has_ds();
        }
        if let Some(features) = decoder.get_extended_feature_info() {
            self.tsx = features.has_hle() || features.has_rtm();
            self.processor_trace = features.has_processor_trace();
        }
        // The decoder knows neither these bits nor leaf 0x1A.
        let edx = leaves.get(7, 0).edx;
        self.tsx_takes_counter_3 = flag(edx, 13) && !flag(edx, 11);
        self.hybrid = flag(edx, 15);
        self.architectural_lbr = flag(edx, 19);
        let core = leaves.get(0x1A, 0).eax;
        self.core_type = (core >> 24) as u8;
        self.native_model = core & 0xFF_FFFF;

        if self.processor_trace
            && let Some(trace) = decoder.get_processor_trace_info()
        {
            self.trace_address_ranges = trace.configurable_address_ranges();
        }
        let by_crystal = decoder.get_tsc_info().and_then(|info| info.tsc_frequency());
        let megahertz = decoder
            .get_processor_frequency_info()
            .map_or(0, |info| info.processor_base_frequency());
        self.tsc_hz = match by_crystal {
            Some(1..) => by_crystal,
            _ => (megahertz != 0).then_some(u64::from(megahertz).wrapping_mul(1_000_000)),
        };
    }

    fn read_perfmon(&mut self, leaves: &Leaves<'_>, decoder: &CpuId<impl CpuIdReader>) {
        let Some(info) = decoder.get_performance_monitoring_info() else { return };
        let version = info.version_id();
        if version == 0 {
            return;
        }
        // The decoder knows only seven of the events in EBX, and not the bitmap in ECX.
        let Cpuid { ebx, ecx, .. } = leaves.get(0xA, 0);
        self.perfmon_version = version;
        self.general_mask = low_bits(info.number_of_counters().into()) as u32;
        self.general_width = info.counter_bit_width();
        // EBX lists the events that are missing, and only up to its stated length.
        self.architectural_events = !ebx & low_bits(info.ebx_length().into()) as u32;
        self.any_thread = version >= 3 && !info.has_any_thread_deprecation();
        if version >= 2 {
            self.contiguous_fixed = low_bits(info.fixed_function_counters().into()) as u32;
            self.fixed_mask = if version >= 5 { ecx } else { self.contiguous_fixed };
            self.fixed_width = info.fixed_function_counters_bit_width();
        }
        if !flag(leaves.get(7, 1).eax, 8) {
            return;
        }
        // Leaf 0xA has what all cores of the part share; leaf 0x23 describes this one.
        let extended = leaves.get(0x23, 0);
        self.umask2 = flag(extended.ebx, 0);
        self.equal = flag(extended.ebx, 1);
        self.rdpmc_user_disable = flag(extended.ebx, 2);
        self.auto_reload = version >= 6 && flag(extended.eax, 2);
        self.architectural_pebs = version >= 6 && flag(extended.eax, 4) && flag(extended.eax, 5);
        if flag(extended.eax, 1) {
            Cpuid { eax: self.general_mask, ebx: self.fixed_mask, .. } = leaves.get(0x23, 1);
            self.contiguous_fixed = 0;
        }
        if flag(extended.eax, 3) {
            self.architectural_events = leaves.get(0x23, 3).eax;
        }
    }
}

/// The widths of a physical and of a linear address. Where CPUID does not say, they are the least that a
/// 64-bit processor has.
pub(crate) fn address_bits<H: Hardware>(hardware: &H) -> (u8, u8) {
    match hardware.cpuid(0x8000_0000, 0).eax {
        0x8000_0008..0x8001_0000 => {
            let [physical, linear, ..] = hardware.cpuid(0x8000_0008, 0).eax.to_le_bytes();
            (physical.clamp(36, 52), if linear == 57 { 57 } else { 48 })
        }
        _ => (36, 48),
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;

    /// An Intel processor with these leaves and subleaves, and zeros in any other.
    pub(crate) fn intel(leaves: &[(u32, u32, [u32; 4])]) -> Enumeration {
        let vendor = [(0, 0, [0x23, 0x756E_6547, 0x6C65_746E, 0x4965_6E69])];
        Enumeration::read(&|leaf, subleaf| {
            let found = leaves.iter().chain(&vendor).find(|it| (it.0, it.1) == (leaf, subleaf));
            let [eax, ebx, ecx, edx] = found.map_or([0; 4], |it| it.2);
            Cpuid { eax, ebx, ecx, edx }
        })
    }

    #[test]
    fn each_bit_of_cpuid_gives_its_own_feature_and_no_other() {
        type Feature = fn(&mut Enumeration) -> &mut bool;
        let rows: [(_, _, _, Option<Feature>); _] = [
            (6, 7, [0, 1 << 4, 0, 0], Some(|it| &mut it.tsx)),
            (6, 7, [0, 1 << 11, 0, 0], Some(|it| &mut it.tsx)),
            (6, 7, [0, 0, 0, 1 << 13], Some(|it| &mut it.tsx_takes_counter_3)),
            (6, 7, [0, 0, 0, 1 << 13 | 1 << 11], None),
            (6, 0x23, [1 << 2, 0, 0, 0], Some(|it| &mut it.auto_reload)),
            (6, 0x23, [3 << 4, 0, 0, 0], Some(|it| &mut it.architectural_pebs)),
            (6, 0x23, [1 << 4, 0, 0, 0], None),
            (6, 0x23, [1 << 5, 0, 0, 0], None),
            (5, 0x23, [1 << 2 | 3 << 4, 0, 0, 0], None),
        ];
        for (version, leaf, registers, feature) in rows {
            let perfmon = (0xA, 0, [0x0730_0400 | version, 0, 0, 0]);
            let with = |registers| intel(&[(leaf, 0, registers), perfmon, (7, 1, [1 << 8; 4])]);
            let mut found = with(registers);
            assert!(feature.is_none_or(|it| core::mem::take(it(&mut found))), "{registers:x?}");
            assert_eq!(found, with([0; 4]));
        }
    }

    #[test]
    fn the_time_stamps_rate_is_the_crystals_multiple_or_else_the_base_frequency() {
        let rate = |hz, mhz| intel(&[(0x15, 0, [2, 200, hz, 0]), (0x16, 0, [mhz; 4])]).tsc_hz;
        assert_eq!(rate(24_000_000, 2500), Some(2_400_000_000));
        assert_eq!([rate(0, 2500), rate(0, 0)], [Some(2_500_000_000), None]);
    }
}
