//! Bit helpers that cannot panic, whatever their arguments.

/// A value with its lowest `count` bits set.
pub(crate) const fn low_bits(count: u32) -> u64 {
    if count >= 64 { u64::MAX } else { bit(count).wrapping_sub(1) }
}

/// A value with only bit `index` set.
pub(crate) const fn bit(index: u32) -> u64 {
    1u64.wrapping_shl(index)
}

/// `bits` if the condition holds, and otherwise none.
pub(crate) const fn when(condition: bool, bits: u64) -> u64 {
    if condition { bits } else { 0 }
}

/// Whether bit `index` of a CPUID register is set.
pub(crate) const fn flag(register: u32, index: u32) -> bool {
    register as u64 & bit(index) != 0
}

/// The positions of the set bits, lowest first.
pub(crate) fn ones(mut bits: u64) -> impl Iterator<Item = u32> {
    core::iter::from_fn(move || {
        let lowest = (bits != 0).then(|| bits.trailing_zeros());
        bits &= bits.wrapping_sub(1);
        lowest
    })
}

/// Whether all bits of `address` above a linear address of so many `bits` repeat its highest.
pub(crate) const fn is_canonical(address: u64, bits: u8) -> bool {
    let high = !low_bits(bits.wrapping_sub(1) as u32);
    address & high == 0 || address & high == high
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_halves_are_canonical_and_the_hole_between_them_is_not() {
        let edges = [0x7FFF_FFFF_FFFF, 0x8000_0000_0000, !0x8000_0000_0000, !0x7FFF_FFFF_FFFF];
        assert_eq!(edges.map(|it| is_canonical(it, 48)), [true, false, false, true]);
        assert_eq!(edges.map(|it| is_canonical(it, 57)), [true; 4]);
    }
}
