//! The errata of Intel PT, and the processors that have each.

use core::str::FromStr;

/// A processor, as CPUID's display family, display model and stepping name it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Processor {
    /// 6 for all but the latest.
    pub family: u16,
    /// Such as 0x55 for Skylake's server parts.
    pub model: u8,
    /// From 0 to 15.
    pub stepping: u8,
}

/// The text is not the name of a [`Processor`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("expected FAMILY/MODEL/STEPPING in decimal or with 0x, such as 6/85/4")]
#[non_exhaustive]
pub struct ParseProcessorError;

impl FromStr for Processor {
    type Err = ParseProcessorError;

    /// Reads `FAMILY/MODEL` or `FAMILY/MODEL/STEPPING`.
    fn from_str(text: &str) -> Result<Self, ParseProcessorError> {
        fn number<T: TryFrom<u32>>(text: &str) -> Option<T> {
            let text = text.trim();
            let hex = text.strip_prefix("0x").or(text.strip_prefix("0X"));
            let value = hex.map_or_else(|| text.parse(), |hex| u32::from_str_radix(hex, 16));
            value.ok()?.try_into().ok()
        }
        let mut parts = text.splitn(3, '/');
        let mut read = || {
            let (family, model) = (number(parts.next()?)?, number(parts.next()?)?);
            Some(Self { family, model, stepping: parts.next().map_or(Some(0), number)? })
        };
        read().ok_or(ParseProcessorError)
    }
}

/// The errata to work around, by Intel's names.
///
/// ```
/// let mut options = pmu_pt::Options::default();
/// options.errata = pmu_pt::Errata::of("6/0x5e/3".parse()?);
/// assert!(options.errata.skd007 && !options.errata.apl11);
/// # Ok::<(), pmu_pt::ParseProcessorError>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
#[doc(alias = "pt_errata")]
pub struct Errata {
    /// The branch just before a transaction's abort may have a wrong target.
    pub bdm64: bool,
    /// A PSB+ just before TIP.PGE may hold a FUP, though tracing is off.
    pub bdm70: bool,
    /// OVF may cut a CYC short after its first byte.
    pub skd007: bool,
    /// The FUP or TIP.PGE after OVF may be missing.
    pub skd010: bool,
    /// A VM entry that ends tracing may send a FUP before its TIP.PGD.
    pub skd022: bool,
    /// TIP.PGD may lack its address when a direct branch leaves the filter ranges.
    pub skl014: bool,
    /// A CYC may be lost just before a PSB.
    pub skl168: bool,
    /// In a guest, a TMA may be corrupt and one byte too long.
    pub skz84: bool,
    /// OVF may be followed by TIP.PGD.
    pub apl11: bool,
    /// OVF may be followed by a FUP, though tracing is off.
    pub apl12: bool,
}

impl Errata {
    /// The errata of a processor. A processor that is not known has none.
    pub fn of(processor: Processor) -> Self {
        let Processor { family, model, .. } = processor;
        let among = |models: &[u8]| family == 6 && models.contains(&model);
        let later_server = (family, model) == (19, 1);
        let later_hybrid = family == 18 && matches!(model, 1 | 3);

        let broadwell = among(&[0x3D, 0x47, 0x4F, 0x56]);
        let skylake_client = among(&[0x4E, 0x5E, 0x8E, 0x9E, 0xA5, 0xA6]);
        let up_to_rocket_lake =
            skylake_client || among(&[0x55, 0x66, 0x6A, 0x6C, 0x7D, 0x7E, 0x8C, 0x8D, 0xA7, 0xA8]);
        let server = later_server || among(&[0x55, 0x6A, 0x6C, 0x8F, 0xAD, 0xAE, 0xCF]);
        let hybrid = later_hybrid
            || among(&[0x97, 0x9A, 0xAA, 0xAC, 0xB5, 0xB7, 0xBA, 0xBD, 0xBF])
            || among(&[0xC5, 0xC6, 0xCC, 0xD5]);
        let from_skylake_on = up_to_rocket_lake || server || hybrid;
        let goldmont = among(&[0x5C, 0x5F]);
        let later_atom = among(&[0x7A, 0x86, 0x96, 0x9C, 0xAF, 0xB6, 0xBE, 0xDD]);
        Self {
            bdm64: broadwell,
            bdm70: broadwell || from_skylake_on,
            skd007: skylake_client,
            skd010: skylake_client,
            skd022: from_skylake_on,
            skl014: up_to_rocket_lake,
            skl168: skylake_client,
            skz84: server,
            apl11: goldmont || later_atom || hybrid,
            apl12: goldmont,
        }
    }
}
