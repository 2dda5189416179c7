//! The layout of an architectural PEBS record.
//!
//! A record is one or more fragments. Each has a header that gives its size and names its groups, which
//! follow in a fixed order. The first has the basic group. Offsets and sizes are in 64-bit words.

use super::features::Groups;
use super::snapshot::{self, Snapshot};
use crate::hw::msr::cfg_c;
use crate::util::bits::{bit, when};
use core::ops::Range;
use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// The places of the basic group's fields in a record.
pub(super) const IP: usize = HEADER;
pub(super) const COUNTERS: usize = HEADER + 1;
pub(super) const TIME: usize = HEADER + 2;
pub(super) const RETIRE_LATENCY: usize = HEADER + 3;
/// The places of the address, the source, the latencies and the word about transactions in their group.
pub(super) const MEMORY_FIELDS: [usize; 4] = [0, 5, 6, 7];

const HEADER: usize = 2;
const BASIC_WORDS: usize = 6;
/// Bits of a header. That of the basic group is in the place of the enable bit.
const SIZE: u64 = 0xFFFF;
const IN_64_BIT_MODE: u64 = bit(30);
const CONTINUED: u64 = bit(31);
const BASIC: u64 = cfg_c::PEBS_EN;

/// The optional groups in their order: the bits that name each, the size of its own header, and the size
/// of what follows that. The LBR's entries and the counters vary.
const LAYOUT: [(Groups, u64, usize, usize); 10] = [
    (Groups::MEMORY, cfg_c::AUX, 0, 8),
    (Groups::REGISTERS, cfg_c::GPR, 0, 20),
    (Groups::XMM, cfg_c::XMM, 0, 32),
    (Groups::YMM_HIGH, cfg_c::YMM_HIGH, 0, 32),
    (Groups::APX, cfg_c::EGPR, 0, 16),
    (Groups::OPMASK, cfg_c::OPMASK, 0, 8),
    (Groups::ZMM_HIGH, cfg_c::ZMM_HIGH, 0, 64),
    (Groups::ZMM_16_TO_31, cfg_c::HI16_ZMM, 0, 128),
    (Groups::BRANCHES, cfg_c::LBR, 6, 0),
    (Groups::COUNTERS, cfg_c::COUNTERS, 0, snapshot::HEADER),
];
/// The groups of registers that XSAVE manages have one header, before whichever of them comes first.
const XSAVE_GROUPS: u64 = 0x7F << 49;
const XSAVE_HEADER: usize = 2;
/// Any of these bits in a header stands for the group of counters.
const ANY_COUNTERS: u64 = 0x1F << 35;
/// The place of IA32_LBR_DEPTH in the header of the LBR's group.
const DEPTH: usize = 2;

/// The bits of a counter's CFG_C register that ask for these groups.
pub(super) fn bits_of(groups: Groups) -> u64 {
    let metrics = when(groups.contains(Groups::METRICS), cfg_c::METRICS);
    LAYOUT.iter().filter(|it| groups.contains(it.0)).fold(metrics, |all, it| all | it.1)
}

/// The groups that these bits of a CFG_C register ask for in full.
pub(super) fn groups_in(bits: u64) -> Groups {
    let mut groups: Groups =
        LAYOUT.iter().filter(|it| bits & it.1 == it.1).map(|it| it.0).collect();
    groups.set(Groups::METRICS, groups.contains(Groups::COUNTERS) && bits & cfg_c::METRICS != 0);
    groups
}

/// The size of a record with these groups and so many LBR entries, if it is one fragment. The values of
/// counters come on top.
pub(super) fn words(groups: Groups, branches: u8) -> usize {
    let entries = if groups.contains(Groups::BRANCHES) { usize::from(branches) } else { 0 };
    let present = LAYOUT.iter().filter(|it| groups.contains(it.0));
    let fixed =
        present.fold(HEADER + BASIC_WORDS, |sum, it| sum.wrapping_add(it.2).wrapping_add(it.3));
    let xsave = if bits_of(groups) & XSAVE_GROUPS != 0 { XSAVE_HEADER } else { 0 };
    fixed.wrapping_add(xsave).wrapping_add(entries.wrapping_mul(3))
}

/// The size of the record at the start of `words`. `None` if no whole one is there.
pub(super) fn record_size(words: &[AtomicU64]) -> Option<usize> {
    let mut start = 0;
    loop {
        let fragment = Fragment::at(words, start, Groups::empty())?;
        if (fragment.header & BASIC != 0) != (start == 0) {
            return None;
        }
        start = fragment.end;
        // A fragment with nothing in it is padding, and the record goes on after it.
        if fragment.header & CONTINUED == 0 && fragment.header & !SIZE != 0 {
            return Some(start);
        }
    }
}

/// Where a whole `record` has the contents of `group`, if it has them.
pub(super) fn find(record: &[AtomicU64], group: Groups) -> Option<Range<usize>> {
    let mut fragment = Fragment::at(record, 0, group)?;
    while fragment.found.is_none() {
        fragment = Fragment::at(record, fragment.end, group)?;
    }
    fragment.found
}

/// The bit by which the header of the XSAVE groups says that a set of registers was written.
const fn component_of(group: Groups) -> u64 {
    match group {
        Groups::YMM_HIGH => bit(2),
        Groups::OPMASK => bit(5),
        Groups::ZMM_HIGH => bit(6),
        Groups::ZMM_16_TO_31 => bit(7),
        Groups::APX => bit(19),
        _ => 0,
    }
}

struct Fragment {
    header: u64,
    /// The offset of the next fragment, which is always beyond this one.
    end: usize,
    found: Option<Range<usize>>,
}

impl Fragment {
    /// Looks for `wanted` in the fragment at `start`. `None` if its groups do not fit in its size, or if
    /// it has one that the driver never asks for, since that would move the others.
    fn at(words: &[AtomicU64], start: usize, wanted: Groups) -> Option<Self> {
        let word = |index: usize| words.get(index).map(|word| word.load(Relaxed));
        let header = word(start)?;
        let known =
            SIZE | IN_64_BIT_MODE | CONTINUED | BASIC | ANY_COUNTERS | bits_of(Groups::all());
        let end = start.wrapping_add((header & SIZE) as usize / 8);
        let mut next =
            start.wrapping_add(if header & BASIC != 0 { HEADER + BASIC_WORDS } else { HEADER });
        let (mut found, mut xsave_header, mut components) = (None, XSAVE_HEADER, 0);
        let named = header | when(header & ANY_COUNTERS != 0, cfg_c::COUNTERS);
        for &(group, bits, mut own_header, size) in LAYOUT.iter().filter(|it| named & it.1 != 0) {
            let size = match (group, (header & bits) >> 40) {
                (Groups::BRANCHES, 3) => {
                    usize::from(word(next.wrapping_add(DEPTH))? as u8).wrapping_mul(3)
                }
                (Groups::BRANCHES, eights) => (eights as usize).wrapping_mul(8 * 3),
                (Groups::COUNTERS, _) => {
                    Snapshot::at(words.get(next..)?)?.words().wrapping_add(size)
                }
                _ => size,
            };
            if bits & XSAVE_GROUPS != 0 {
                own_header = core::mem::take(&mut xsave_header);
                components = if own_header != 0 { word(next)? } else { components };
            }
            let first = next.wrapping_add(own_header);
            next = first.wrapping_add(size);
            if group == wanted && component_of(group) & !components == 0 {
                found = Some(first..next);
            }
        }
        let is_sound =
            header & !known == 0 && header % 16 == 0 && next <= end && end <= words.len();
        is_sound.then_some(Self { header, end, found })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fragment_has_a_size_of_whole_units_and_only_groups_that_the_driver_asks_for() {
        // 64 bytes are the header and the basic group. The LBR's group has 48 before its entries.
        for (header, words, branches) in [
            (80, Some(10), None),
            (1 << 30 | 64, Some(8), None),
            (72, None, None),
            (1 << 52 | 80, None, None),
            (1 << 40 | 304, Some(38), Some(14..38)),
            (2 << 40 | 496, Some(62), Some(14..62)),
            (2 << 40 | 480, None, None),
        ] {
            let record = [const { AtomicU64::new(0) }; 62];
            record[0].store(1 << 63 | header, Relaxed);
            let found = (record_size(&record), find(&record, Groups::BRANCHES));
            assert_eq!(found, (words, branches), "{header:#x}");
        }
    }
}
