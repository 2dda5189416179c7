//! Intel's code names for processors, and the kinds of core in each hybrid one.

/// The core type and the native model of CPUID leaf 0x1A.
pub(crate) type CoreKind = (u8, u32);

const BIG: u8 = 0x40;
const SMALL: u8 = 0x20;

pub(crate) struct CodeName {
    /// Separated by spaces. Letter case and punctuation do not count.
    pub(crate) names: &'static str,
    pub(crate) family: u16,
    pub(crate) models: &'static [u8],
    pub(crate) steppings: u16,
    /// Empty unless it is hybrid.
    cores: &'static [CoreKind],
}

const fn plain(names: &'static str, models: &'static [u8]) -> CodeName {
    hybrid(names, models, &[])
}

const fn hybrid(
    names: &'static str,
    models: &'static [u8],
    cores: &'static [CoreKind],
) -> CodeName {
    CodeName { names, family: 6, models, steppings: u16::MAX, cores }
}

/// The cores of the `n`th hybrid generation.
const fn pair(n: u32) -> [CoreKind; 2] {
    [(BIG, n), (SMALL, n)]
}

/// A name means every row that has it. As in perf, a bare code name means the client parts.
pub(crate) const CODE_NAMES: &[CodeName] = &[
    plain("core2", &[0x0F, 0x16, 0x17, 0x1D]),
    plain("nehalem nehalem-ep nhm", &[0x1A, 0x1E, 0x1F]),
    plain("nehalem-ex", &[0x2E]),
    plain("westmere westmere-ep-sp wsm", &[0x25]),
    plain("westmere-ep westmere-ep-dp", &[0x2C]),
    plain("westmere-ex", &[0x2F]),
    plain("sandybridge snb", &[0x2A]),
    plain("sandybridge-ep sandybridge-server jaketown jkt", &[0x2D]),
    plain("ivybridge ivb", &[0x3A]),
    plain("ivybridge-ep ivybridge-server ivytown ivt", &[0x3E]),
    plain("haswell hsw", &[0x3C, 0x45, 0x46]),
    plain("haswell-ep haswell-server haswell-x hsx", &[0x3F]),
    plain("broadwell bdw", &[0x3D, 0x47]),
    plain("broadwell-ep broadwell-server broadwell-x bdx", &[0x4F]),
    plain("broadwell-de", &[0x56]),
    plain("skylake skl", &[0x4E, 0x5E]),
    plain("skylake skl kabylake coffeelake whiskeylake amberlake cometlake", &[0x8E]),
    plain("skylake skl kabylake coffeelake", &[0x9E]),
    plain("skylake skl cometlake", &[0xA5, 0xA6]),
    CodeName { steppings: 0x001F, ..plain("skylake-sp skylake-server skylake-x skx", &[0x55]) },
    CodeName {
        steppings: 0xFFE0,
        ..plain("cascadelake cascadelake-sp cascadelake-x cooperlake clx", &[0x55])
    },
    plain("cannonlake", &[0x66]),
    plain("icelake icl", &[0x7D, 0x7E]),
    plain("icelake-nnpi", &[0x9D]),
    plain("icelake-sp icelake-server icelake-x icx", &[0x6A, 0x6C]),
    plain("tigerlake tgl", &[0x8C, 0x8D]),
    plain("rocketlake rkl", &[0xA7]),
    plain("sapphirerapids spr", &[0x8F]),
    plain("emeraldrapids emr", &[0xCF]),
    plain("graniterapids gnr", &[0xAD, 0xAE]),
    CodeName { family: 19, ..plain("diamondrapids dmr", &[0x01]) },
    plain("bartlettlake btl", &[0xD7]),
    hybrid("lakefield", &[0x8A], &pair(0)),
    hybrid("alderlake alderlake-p alderlake-e adl", &[0x97, 0x9A], &pair(1)),
    hybrid("raptorlake rpl", &[0xB7, 0xBA, 0xBF], &pair(1)),
    hybrid("meteorlake mtl", &[0xAA, 0xAC], &pair(2)),
    hybrid("lunarlake lnl", &[0xBD], &pair(3)),
    hybrid("arrowlake arl", &[0xB5], &pair(2)),
    hybrid("arrowlake arl", &[0xC5], &[(BIG, 3), (SMALL, 3), (SMALL, 2)]),
    hybrid("arrowlake arl", &[0xC6], &pair(3)),
    hybrid("pantherlake ptl", &[0xCC, 0xE5], &pair(4)),
    hybrid("wildcatlake", &[0xD5], &pair(4)),
    CodeName { family: 18, ..hybrid("novalake nvl", &[0x01, 0x03], &pair(5)) },
    plain("bonnell bnl", &[0x1C, 0x26, 0x27, 0x35, 0x36]),
    plain("silvermont slm", &[0x37, 0x4A, 0x4D, 0x5A, 0x5D]),
    plain("silvermont slm airmont", &[0x4C, 0x75]),
    plain("knightslanding knl", &[0x57]),
    plain("knightsmill knm", &[0x85]),
    plain("goldmont glm", &[0x5C, 0x5F]),
    plain("goldmont-plus geminilake glp", &[0x7A]),
    plain("tremont snowridge snowridge-x snr", &[0x86]),
    plain("tremont elkhartlake ehl", &[0x96]),
    plain("tremont jasperlake", &[0x9C]),
    plain("alderlake-n twinlake", &[0xBE]),
    plain("sierraforest srf", &[0xAF]),
    plain("grandridge grr", &[0xB6]),
    plain("clearwaterforest cwf", &[0xDD]),
];

/// The kinds of core of a model, if it is in the table. One that is not hybrid has none.
pub(crate) fn cores_of(family: u16, model: u8) -> Option<&'static [CoreKind]> {
    let row = CODE_NAMES.iter().find(|row| row.family == family && row.models.contains(&model));
    row.map(|row| row.cores)
}
