//! The kind of last branch records that a guest has.

use crate::cpu::discovery::Capabilities;
use crate::hw::hardware::{Cpuid, Hardware};
use crate::unit::lbr::Lbr;
use crate::util::bits::{bit, flag, low_bits, when};

/// The format in IA32_PERF_CAPABILITIES that stands for architectural LBR.
const ARCHITECTURAL: u8 = 0x3F;
/// Whether INFO has mispredictions, cycles and kinds, in CPUID leaf 0x1C.
const FIELDS: u32 = 0b111;
/// The leaf of CPUID with the width of a linear address.
const ADDRESS_SIZES: u32 = 0x8000_0008;
const FROM: usize = 0;
const TO: usize = 1;
const INFO: usize = 2;

/// All that a guest can tell of an LBR.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct GuestLbr {
    pub(crate) format: u8,
    pub(crate) depth: u8,
    /// The bits of a linear address.
    pub(crate) address_bits: u8,
    /// Whether FROM has two bits for transactions, as in format 4 with TSX.
    pub(crate) marks_transactions: bool,
    /// The addresses of FROM, TO and INFO of entry 0. That of INFO may be 0.
    pub(crate) bases: [u16; 3],
    /// The bits of MSR_LBR_SELECT, or of IA32_LBR_CTL.
    pub(crate) control_bits: u64,
    /// Of CPUID leaf 0x1C: the two flags at the top of EAX, and the three fields at the foot of ECX.
    pub(crate) leaf_bits: u32,
}

impl GuestLbr {
    /// The position of INFO among the three registers of an entry.
    pub(crate) const INFO: usize = INFO;

    /// Before Sandy Bridge, and on early Atoms, the entries cannot be written back, or the filter
    /// is shared with the sibling thread.
    pub(crate) fn discover<H: Hardware>(
        hardware: &H,
        on: &Capabilities,
        lbr: &Lbr,
    ) -> Option<Self> {
        let has_sizes = (ADDRESS_SIZES..0x9000_0000).contains(&hardware.cpuid(1 << 31, 0).eax);
        let sizes = if has_sizes { hardware.cpuid(ADDRESS_SIZES, 0).eax } else { 0 };
        let legacy = Self {
            format: lbr.legacy_format.unwrap_or(ARCHITECTURAL),
            depth: lbr.depth,
            address_bits: ((sizes >> 8) as u8).clamp(48, 57),
            marks_transactions: lbr.legacy_format == Some(4) && on.cpuid.tsx,
            bases: [lbr.from, lbr.to, lbr.info.unwrap_or(0)],
            control_bits: low_bits(9) | when(lbr.has_call_stack, bit(9)),
            leaf_bits: 0,
        };
        if !lbr.is_architectural() {
            let is_usable = legacy.format >= 3 && lbr.has_select() && !lbr.jump_bits_hide_calls;
            return (is_usable && lbr.can_freeze).then_some(legacy);
        }
        let Cpuid { eax, ebx, ecx, .. } = hardware.cpuid(0x1C, 0);
        let control_bits = 1
            | when(flag(ebx, 0), 0b110)
            | when(flag(ebx, 1), 0x7F << 16)
            | when(flag(ebx, 2), bit(3));
        // Entries can always be lost, as in a deep sleep: the host may take the LBR between two runs.
        let leaf_bits = eax & 1 << 31 | 1 << 30 | ecx & FIELDS;
        lbr.can_freeze.then_some(Self { control_bits, leaf_bits, ..legacy })
    }

    pub(crate) const fn is_architectural(&self) -> bool {
        self.format == ARCHITECTURAL
    }

    /// CPUID leaf 0x1C.
    pub(crate) fn leaf(&self) -> Cpuid {
        let has = |index: u32| u32::from(self.control_bits & bit(index) != 0);
        let depth = bit(u32::from(self.depth / 8).wrapping_sub(1)) as u32;
        Cpuid {
            eax: self.leaf_bits & !FIELDS | depth,
            ebx: has(1) | has(16) << 1 | has(3) << 2,
            ecx: self.leaf_bits & FIELDS,
            edx: 0,
        }
    }

    /// The entry that has a register at `address`, and which of its three that is.
    pub(crate) fn entry_at(&self, address: u32) -> Option<(usize, usize)> {
        [FROM, TO, INFO].into_iter().zip(self.bases).find_map(|(part, base)| {
            let entry =
                address.checked_sub(base.into()).filter(|entry| *entry < self.depth.into())?;
            (base != 0).then_some((entry as usize, part))
        })
    }

    /// `value` as WRMSR takes it. Without TSX, format 4 records what could not be written back.
    pub(crate) fn restorable(&self, part: usize, value: u64) -> u64 {
        match (part, self.format) {
            (INFO, ARCHITECTURAL) => value & 0xFF00_00FF_0000_FFFF,
            (INFO, format) => value & (bit(63) | when(format == 5, 0b11 << 61) | 0xFFFF),
            (TO, 6) => value,
            (FROM, _) if self.marks_transactions => self.canonical(value, 3),
            (FROM, 3 | 4 | 6) => self.canonical(value, 1),
            _ => self.canonical(value, 0),
        }
    }

    /// `value` with the sign of its address extended up to so many `flags` at its top.
    fn canonical(&self, value: u64, flags: u32) -> u64 {
        let unused = 64u32.wrapping_sub(self.address_bits.into());
        let address = (value.wrapping_shl(unused) as i64).wrapping_shr(unused) as u64;
        let below_flags = u64::MAX.wrapping_shr(flags);
        address & below_flags | value & !below_flags
    }

    pub(crate) fn addresses(&self, entry: u32) -> impl Iterator<Item = (usize, u32)> {
        let parts = [FROM, TO, INFO].into_iter().zip(self.bases).filter(|(_, base)| *base != 0);
        parts.map(move |(part, base)| (part, u32::from(base).wrapping_add(entry)))
    }
}
