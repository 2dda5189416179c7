//! The fixed answers to CPUID. C libraries choose their code by these, so counts depend on them.
//!
//! They describe a Skylake client with one thread, less TSX, MPX and SGX. That is x86-64-v3 with AES, ADX and
//! XSAVEC, which Intel's cores since 2015 and all of AMD's Zen have. A feature that the host lacks is left out.

use std::arch::x86_64::__cpuid_count;

const NAME: &[u8; 48] = b"Intel(R) Core(TM) CPU, a fixed profile @ 3.00GHz";
const LAST_LEAF: u32 = 0xD;
const EXTENDED: u32 = 0x8000_0000;
/// XSAVE's area with AVX-512 and PKRU. A program may use those without asking.
const XSAVE_BYTES: u32 = 2696;

/// For the leaves that list features: the leaf, the subleaf, and EAX to EDX.
const FEATURES: [(u32, u32, [u32; 4]); 4] = [
    // SSE3 to AVX, with FMA, CX16, MOVBE, POPCNT, PCLMULQDQ, AES, XSAVE, F16C and RDRAND.
    (1, 0, [0, 0, 0x7ED8_3203, 0x0788_8111]),
    // FSGSBASE, BMI1, AVX2, BMI2, RDSEED, ADX and CLFLUSHOPT.
    (7, 0, [0, 0x008C_0129, 0, 0]),
    // XSAVEOPT and XSAVEC.
    (0xD, 1, [3, 0, 0, 0]),
    // LAHF, LZCNT and PREFETCHW; SYSCALL, NX, RDTSCP and long mode.
    (EXTENDED + 1, 0, [0, 0, 0x121, 0x2810_0800]),
];

/// EAX, EBX, ECX and EDX.
pub(super) fn cpuid(leaf: u32, subleaf: u32) -> [u32; 4] {
    let subleaf = if matches!(leaf, 4 | 7 | 0xB | 0xD) { subleaf } else { 0 };
    let words =
        |text: &[u8]| std::array::from_fn(|index| u32::from_le_bytes(text.as_chunks().0[index]));
    // The type and the level, the ways, and the sets. Each line has 64 bytes.
    let cache =
        |kind: u32, ways: u32, sets: u32| [kind | 1 << 8, (ways - 1) << 22 | 63, sets - 1, 0];
    let mut answer = match (leaf, subleaf) {
        (0, _) => words(b"\x0D\0\0\0GenuntelineI"),
        (1, _) => [0x0005_06E3, 0x0001_0800, 0, 0],
        // The caches are in leaf 4.
        (2, _) => [0xFF01, 0, 0, 0],
        (4, 0) => cache(0x21, 8, 64),
        (4, 1) => cache(0x22, 8, 64),
        (4, 2) => cache(0x43, 4, 1024),
        (4, 3) => cache(0x63, 16, 8192),
        (0xB, 0 | 1) => [0, 1, (subleaf + 1) << 8 | subleaf, 0],
        (LAST_LEAF, 0) => {
            [7, XSAVE_BYTES.max(host(leaf, 0)[1]), XSAVE_BYTES.max(host(leaf, 0)[2]), 0]
        }
        (LAST_LEAF, 1) => [0, XSAVE_BYTES.max(host(leaf, 0)[1]), 0, 0],
        // Programs add up the sizes of the parts that they ask XSAVEC for. The offsets must be the host's.
        (LAST_LEAF, 2..=7) => {
            [[256, 64, 64, 64, 512, 1024][subleaf as usize - 2], host(leaf, subleaf)[1], 0, 0]
        }
        (LAST_LEAF, _) => host(leaf, subleaf),
        (EXTENDED, _) => [EXTENDED + 8, 0, 0, 0],
        (0x8000_0002..=0x8000_0004, _) => words(&NAME[16 * (leaf - EXTENDED - 2) as usize..]),
        (0x8000_0006, _) => [0, 0, 0x0100_6040, 0],
        (0x8000_0008, _) => [0x3027, 0, 0, 0],
        _ => [0; 4],
    };
    for (_, _, features) in FEATURES.iter().filter(|it| (it.0, it.1) == (leaf, subleaf)) {
        let present = host(leaf, subleaf);
        (0..4).for_each(|index| answer[index] |= features[index] & present[index]);
    }
    answer
}

/// Whether this machine has every feature.
pub(super) fn is_whole() -> bool {
    FEATURES.iter().all(|&(leaf, subleaf, features)| {
        features.iter().zip(host(leaf, subleaf)).all(|(wanted, present)| wanted & !present == 0)
    })
}

fn host(leaf: u32, subleaf: u32) -> [u32; 4] {
    let answer = __cpuid_count(leaf, subleaf);
    let exists = __cpuid_count(leaf & EXTENDED, 0).eax >= leaf;
    if exists { [answer.eax, answer.ebx, answer.ecx, answer.edx] } else { [0; 4] }
}
