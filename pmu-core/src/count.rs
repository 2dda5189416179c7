//! What an event has counted.

use core::fmt;

/// An event's total, with what is needed to judge it.
///
/// An event misses part of what happens when it is multiplexed, when it follows a task to a core
/// that lacks it, and under freeze-on-PMI. So the value is not a plain number: ask for
/// [`exact`](Self::exact), [`estimate`](Self::estimate) or [`raw`](Self::raw).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Count {
    pub(crate) value: u64,
    pub(crate) time_enabled: u64,
    /// The part of `time_enabled` without a counter.
    pub(crate) time_missed: u64,
    pub(crate) has_run: bool,
    pub(crate) has_gaps: bool,
    /// It is rounded, as all from PERF_METRICS is, or an erratum may have spoilt it.
    pub(crate) is_approximate: bool,
}

impl Count {
    /// The total, if the event missed nothing and its counter neither rounds nor miscounts.
    ///
    /// The driver stops the counters while it works. So an event that counts in ring 0 leaves out
    /// most of the driver's own instructions, and all of the overflow callbacks'.
    pub const fn exact(&self) -> Option<u64> {
        if self.has_run && self.time_missed == 0 && !self.has_gaps && !self.is_approximate {
            Some(self.value)
        } else {
            None
        }
    }

    /// The total, scaled up for the time without a counter; `None` if the event has not run.
    pub fn estimate(&self) -> Option<u64> {
        if self.time_missed == 0 {
            return self.has_run.then_some(self.value);
        }
        let product = u128::from(self.value).wrapping_mul(self.time_enabled.into());
        let scaled = product.checked_div(self.time_running().into())?;
        Some(scaled.try_into().unwrap_or(u64::MAX))
    }

    /// What the counter saw, however much it missed.
    pub const fn raw(&self) -> u64 {
        self.value
    }

    /// The time-stamp ticks for which the event was enabled and, if per task, its task ran.
    pub const fn time_enabled(&self) -> u64 {
        self.time_enabled
    }

    /// The part of that time for which it had a counter.
    pub const fn time_running(&self) -> u64 {
        self.time_enabled.saturating_sub(self.time_missed)
    }

    /// Whether events were missed in a way that no time accounts for, as under freeze-on-PMI.
    pub const fn has_gaps(&self) -> bool {
        self.has_gaps
    }

    /// Accounts for `ticks` of enabled time.
    pub(crate) const fn pass(&mut self, ticks: u64, running: bool) {
        self.time_enabled = self.time_enabled.wrapping_add(ticks);
        if !running {
            self.time_missed = self.time_missed.wrapping_add(ticks);
        }
    }
}

/// Shows an exact count as a number, and anything else as what it is.
impl fmt::Display for Count {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.exact(), self.estimate()) {
            (Some(exact), _) => exact.fmt(f),
            (None, Some(estimate)) => write!(f, "about {estimate}"),
            (None, None) => f.pad("not running"),
        }
    }
}

/// What became of an event's overflows: `kept + dropped + lost == overflows`, always.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct SampleTotals {
    /// The periods that have elapsed.
    pub overflows: u64,
    /// Samples put into the ring.
    pub kept: u64,
    /// Samples discarded under [`Skid::Drop`](crate::Skid::Drop).
    pub dropped: u64,
    /// Periods without a sample: the ring or the debug store was full, the event was throttled, or
    /// several periods passed before one interrupt.
    pub lost: u64,
    /// The times that the event was throttled for interrupting too often.
    pub throttled: u64,
    /// Of the lost, the PEBS records before Skylake that could have been another event's. With any,
    /// the count is not exact.
    pub collisions: u64,
    /// The page sizes that were asked for and are 0, because the address was no longer mapped.
    pub unknown_page_sizes: u64,
}

/// All that is known about an event.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Totals {
    /// What it counted.
    pub count: Count,
    /// What became of its overflows.
    pub samples: SampleTotals,
}
