//! How much of its sampling period has passed when a thread starts.
//!
//! If each began a whole period, a short thread would never be sampled, and threads that do the same would be
//! sampled at the same places. A thread's phase follows from its ancestry alone, so the schedule does not matter.

/// The fractions of the golden ratio and of the root of 2, in 2⁻⁶⁴. The multiples of either spread evenly.
const STRIDES: [u64; 2] = [0x9E37_79B9_7F4A_7C15, 0x6A09_E667_F3BC_C908];

#[derive(Clone, Copy, Default)]
pub(super) struct Phase {
    /// In 2⁻⁶⁴ of the period.
    fraction: u64,
    generation: usize,
}

impl Phase {
    pub(super) fn of_next_child(&mut self) -> Self {
        self.fraction = self.fraction.wrapping_add(STRIDES[self.generation % STRIDES.len()]);
        Self { generation: self.generation + 1, ..*self }
    }

    pub(super) fn part_of(self, period: u64) -> u64 {
        ((u128::from(period) * u128::from(self.fraction)) >> 64) as u64
    }
}
