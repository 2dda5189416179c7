//! Finding the wraps of counters that do not interrupt.
//!
//! Such a counter starts from 0, and is put back there long before it can wrap. If the kernel does
//! not call the driver for so long that it does wrap, nothing tells how often.

use super::Counters;
use crate::hw::hardware::Hardware;
use crate::util::bits::{low_bits, when};

impl<H: Hardware> Counters<'_, H> {
    /// The time-stamp ticks in which no counter can cover half of its range. The fastest events
    /// count the entries of a queue in each cycle, of which there are fewer than 256.
    pub(crate) fn wrap_interval(&self) -> u64 {
        self.smallest_range() >> 9
    }

    /// The status bits of the stopped counters that have wrapped in the `ticks` since they were 0.
    pub(crate) fn take_wraps(&self, ticks: u64) -> u64 {
        let counters = self.capabilities.usable_counters().global_bits();
        if !self.has_global_registers() {
            // There is no status. No architectural event comes 16 times in a tick.
            return when(ticks >= self.smallest_range() >> 4, counters);
        }
        let wrapped = self.status() & counters;
        self.clear_status(wrapped);
        wrapped
    }

    /// The fewest events that a counter with this `mask` has lost, if it is among those.
    pub(crate) fn lost_at_wrap(&self, mask: u64) -> u64 {
        when(self.has_global_registers(), mask.wrapping_add(1))
    }

    fn smallest_range(&self) -> u64 {
        low_bits(self.capabilities.general_width.min(self.capabilities.fixed_width).into())
    }
}
