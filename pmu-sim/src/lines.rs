//! Cache lines, and the pages that hold them.

use crate::machine::Geometry;

pub(crate) const LINE_BITS: u32 = Geometry::LINE.ilog2();
const PAGE_BITS: u32 = 12;

/// The page of a block whose instructions start in at most two of its lines. For any other block,
/// a number that no TLB holds.
#[cfg(feature = "decode")]
pub(crate) fn plain_page(ip: u64, last_ip: u64) -> u64 {
    let (first, last) = (ip >> LINE_BITS, last_ip >> LINE_BITS);
    let is_plain = last.wrapping_sub(first) <= 1 && page_of(first) == page_of(last);
    if is_plain { page_of(first) } else { u64::MAX - 1 }
}

#[inline]
pub(crate) fn page_of(line: u64) -> u64 {
    line >> (PAGE_BITS - LINE_BITS)
}
