//! Masks.

/// The lowest `count` bits, or all 64.
pub(crate) fn ones(count: u32) -> u64 {
    u64::MAX.checked_shr(64u32.saturating_sub(count)).unwrap_or(0)
}
