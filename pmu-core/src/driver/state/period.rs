//! An event's sampling period: when it next ends, throttling, and the adjustment to a frequency.
//!
//! The driver finds an overflow by comparing the event's total with the total at which the period ends,
//! and not by counting interrupts. So a late, merged or missing interrupt can cost a sample but never a
//! count, and the loss is always known.

use super::config::Config;
use crate::event::Sampling;
use crate::sample::count::{Count, SampleTotals};

/// Where sampling by frequency starts. It suits rare events, and grows quickly for frequent ones.
const FIRST_PERIOD: u64 = 128;
const FASTEST_GROWTH: u64 = 16;
/// More events than any handler causes, so that a throttled CPU gets on with its work.
const SHORTEST_BACKOFF: u64 = 1 << 16;
const NEVER: u64 = u64::MAX;

/// An overflow that deserves a sample.
pub(crate) struct Overflow {
    pub(crate) period: u64,
    pub(crate) overshoot: u64,
}

#[derive(Clone, Copy)]
pub(crate) struct Period {
    pub(crate) totals: SampleTotals,
    period: u64,
    /// The event's total at its next overflow.
    next_overflow: u64,
    /// The event's total at its last overflow.
    sampled_at: u64,
    /// Its total and running time when its period was last chosen.
    last_value: u64,
    last_time: u64,
    window_start: u64,
    window_interrupts: u32,
    /// The part of the window that the CPU has spent in the handler.
    window_busy: u64,
    /// While throttled, the events from one interrupt to the next; otherwise 0.
    backoff: u64,
}

impl Period {
    pub(crate) fn new(sampling: Sampling) -> Self {
        let period = match sampling {
            Sampling::Off => NEVER,
            Sampling::Period(events) | Sampling::Once(events) => events,
            Sampling::Frequency(_) => FIRST_PERIOD,
        };
        Self {
            totals: SampleTotals::default(),
            period,
            next_overflow: period,
            sampled_at: 0,
            last_value: 0,
            last_time: 0,
            window_start: 0,
            window_interrupts: 0,
            window_busy: 0,
            backoff: 0,
        }
    }

    /// The events that are left until the next interrupt is wanted, like Linux's `period_left`.
    pub(crate) fn left(&self, count: &Count) -> u64 {
        self.next_overflow.saturating_sub(count.value).max(self.backoff)
    }

    /// The event's total at the end of the present period.
    pub(crate) const fn end(&self) -> u64 {
        self.next_overflow
    }

    /// Has the present period end after so many more events.
    pub(crate) const fn set_left(&mut self, count: &Count, events: u64) {
        self.next_overflow = count.value.saturating_add(events);
    }

    /// The events from each of its PEBS records to the next.
    pub(crate) fn between_records(&self) -> u64 {
        self.period.max(self.backoff)
    }

    pub(crate) const fn has_overflowed(&self, sampling: Sampling) -> bool {
        self.totals.overflows > 0
            || matches!(sampling, Sampling::Once(_)) && self.next_overflow == NEVER
    }

    pub(crate) const fn is_throttled(&self) -> bool {
        self.backoff != 0
    }

    /// Notes an interrupt, and throttles the event if it is one too many.
    ///
    /// A throttled event goes on interrupting, each time after twice as many events. So the
    /// throttle ends by itself, in a kernel that has no timer too.
    pub(crate) fn note_interrupt(&mut self, now: u64, config: &Config) {
        if self.next_overflow == NEVER {
            return;
        }
        if self.window_interrupts == 0 || self.window_is_over(now, config) {
            (self.window_start, self.window_interrupts, self.window_busy) = (now, 0, 0);
            self.backoff = 0;
        }
        self.window_interrupts = self.window_interrupts.saturating_add(1);
        // Where interrupts are slow, as in a guest, a storm never reaches the limit on their
        // number.
        if self.window_interrupts > config.options.throttle_interrupts.max(1)
            || self.window_busy > config.options.throttle_ticks / 4
        {
            self.totals.throttled = self.totals.throttled.wrapping_add((self.backoff == 0).into());
            self.backoff = self.backoff.max(self.period).saturating_mul(2).max(SHORTEST_BACKOFF);
        }
    }

    /// Whether its interrupts are being counted against the throttle.
    pub(crate) const fn has_window(&self) -> bool {
        self.window_interrupts != 0
    }

    pub(crate) fn note_time_in_handler(&mut self, ticks: u64) {
        self.window_busy = self.window_busy.saturating_add(ticks);
    }

    /// Ends a throttle whose time is up, for an event that gets a counter. One that is multiplexed in short
    /// turns would otherwise never count as many events as its backoff.
    pub(crate) fn end_stale_throttle(&mut self, now: u64, config: &Config) {
        if self.window_is_over(now, config) {
            (self.window_interrupts, self.backoff) = (0, 0);
        }
    }

    /// Accounts for the periods that have passed. The caller must add the one that is returned to
    /// the kept, dropped or lost, except for [`Sampling::Once`], which has no samples.
    pub(crate) fn take_overflow(
        &mut self,
        sampling: Sampling,
        count: &Count,
        config: &Config,
    ) -> Option<Overflow> {
        let overshoot = count.value.checked_sub(self.next_overflow)?;
        let mut overflow = Overflow { period: self.period, overshoot };
        let mut passed = 1;
        match sampling {
            Sampling::Off | Sampling::Once(_) => {
                self.next_overflow = NEVER;
                return Some(overflow);
            }
            Sampling::Period(period) if overshoot < period => {
                self.next_overflow = self.next_overflow.saturating_add(period);
            }
            Sampling::Period(period) => {
                passed = overshoot.checked_div(period)?.wrapping_add(1);
                self.next_overflow =
                    self.next_overflow.saturating_add(passed.saturating_mul(period));
            }
            Sampling::Frequency(hz) => {
                overflow.period = count.value.wrapping_sub(self.sampled_at);
                self.sampled_at = count.value;
                self.adjust_to_frequency(hz, count, config);
            }
        }
        let sampled = self.backoff == 0;
        self.totals.overflows = self.totals.overflows.wrapping_add(passed);
        self.totals.lost = self.totals.lost.wrapping_add(passed.wrapping_sub(sampled.into()));
        sampled.then_some(overflow)
    }

    /// Like [`take_overflow`](Self::take_overflow), for a PEBS record that was written at this `count`, which
    /// is a sample whatever the throttle says. Returns its period.
    pub(crate) fn take_record(
        &mut self,
        sampling: Sampling,
        count: &Count,
        config: &Config,
    ) -> u64 {
        self.next_overflow = self.next_overflow.min(count.value);
        let backoff = core::mem::take(&mut self.backoff);
        let overflow = self.take_overflow(sampling, count, config);
        self.backoff = backoff;
        overflow.map_or(self.period, |overflow| overflow.period)
    }

    /// The events by which it has passed the end of its period.
    pub(crate) const fn overdue_by(&self, count: &Count) -> u64 {
        count.value.saturating_sub(self.next_overflow)
    }

    /// Makes the present one of a fixed period shorter.
    pub(crate) fn advance(&mut self, sampling: Sampling, count: &Count, events: u64) {
        if let Sampling::Period(_) = sampling {
            // A counter is never given less than that, so its sample would be late.
            let soonest = count.value.saturating_add(2).min(self.next_overflow);
            self.next_overflow = self.next_overflow.saturating_sub(events).max(soonest);
        }
    }

    /// Makes a fixed period longer, from the present one on.
    pub(crate) const fn lengthen(&mut self, period: u64) {
        self.next_overflow = self.next_overflow.saturating_add(period.saturating_sub(self.period));
        self.period = period;
    }

    /// Accounts for the periods that have passed with no PEBS record.
    pub(crate) fn lose_overdue(&mut self, sampling: Sampling, count: &Count, config: &Config) {
        if self.take_overflow(sampling, count, config).is_some() {
            self.totals.lost = self.totals.lost.wrapping_add(1);
        }
    }

    /// Its totals if it ends now. A PEBS record that is a little late will then never come.
    pub(crate) fn final_totals(&self, sampling: Sampling, count: &Count) -> SampleTotals {
        let overdue = match (sampling, count.value.checked_sub(self.next_overflow)) {
            (Sampling::Period(period), Some(by)) => {
                by.checked_div(period).unwrap_or(0).wrapping_add(1)
            }
            _ => 0,
        };
        let SampleTotals { overflows, lost, .. } = self.totals;
        SampleTotals {
            overflows: overflows.wrapping_add(overdue),
            lost: lost.wrapping_add(overdue),
            ..self.totals
        }
    }

    /// Accounts for a PEBS record that cannot be read.
    pub(crate) const fn lose_record(&mut self) {
        self.totals.overflows = self.totals.overflows.wrapping_add(1);
        self.totals.lost = self.totals.lost.wrapping_add(1);
    }

    /// Whether the next interrupt is too far off: the throttle's time is up, or an event that is
    /// sampled by frequency has slowed down.
    pub(crate) fn is_too_long(
        &self,
        sampling: Sampling,
        count: &Count,
        now: u64,
        config: &Config,
    ) -> bool {
        match sampling {
            _ if self.backoff != 0 => self.window_is_over(now, config),
            Sampling::Frequency(hz) => {
                let waited = count.time_running().wrapping_sub(self.last_time);
                self.period > 1 && waited / 2 > config.ticks_per_sample(hz)
            }
            _ => false,
        }
    }

    /// Shortens the period of an event that is sampled by frequency, if it has slowed down.
    pub(crate) fn shorten(&mut self, sampling: Sampling, count: &Count, config: &Config) {
        if let Sampling::Frequency(hz) = sampling {
            let next_overflow = self.next_overflow;
            self.adjust_to_frequency(hz, count, config);
            self.next_overflow = self.next_overflow.min(next_overflow);
        }
    }

    /// Chooses the period that would have given `hz` at the rate seen since the last choice.
    fn adjust_to_frequency(&mut self, hz: u32, count: &Count, config: &Config) {
        let events = count.value.wrapping_sub(self.last_value);
        let ticks = count.time_running().wrapping_sub(self.last_time);
        let ideal = events.saturating_mul(config.ticks_per_sample(hz)).checked_div(ticks);
        self.period = ideal.unwrap_or(NEVER).min(events.saturating_mul(FASTEST_GROWTH)).max(1);
        self.next_overflow = count.value.saturating_add(self.period);
        (self.last_value, self.last_time) = (count.value, count.time_running());
    }

    fn window_is_over(&self, now: u64, config: &Config) -> bool {
        now.wrapping_sub(self.window_start) >= config.options.throttle_ticks
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cpu::enumeration::tests::intel;
    use crate::{Capabilities, Options};

    /// Two interrupts are allowed in 1,000 ticks, and a second has a million.
    fn config() -> Config {
        let cpuid = intel(&[(0xA, 0, [0x0730_0402, 0, 0, 0])]);
        let options = Options::new().throttle(2, 1000).tsc_hz(1_000_000);
        let capabilities = Capabilities::expected(cpuid).unwrap();
        Config { capabilities, options, has_ring: true, tag: 1 }
    }

    fn count(value: u64, time_enabled: u64) -> Count {
        Count { value, time_enabled, ..Count::default() }
    }

    #[test]
    fn a_throttle_starts_just_past_either_limit_and_lasts_to_the_end_of_its_window() {
        let (config, sampling) = (config(), Sampling::Period(100));
        for (interrupts, busy, is_throttled) in [(2, 250, false), (2, 251, true), (3, 0, true)] {
            let mut period = Period::new(sampling);
            assert!(!period.has_window());
            for _ in 0..interrupts {
                period.note_interrupt(500, &config);
                period.note_time_in_handler(busy);
            }
            period.end_stale_throttle(1499, &config);
            let is_due = |now| period.is_too_long(sampling, &count(0, 0), now, &config);
            assert_eq!([period.is_throttled(), is_due(1500)], [is_throttled; 2]);
            assert!(period.has_window() && !is_due(1499));
        }
    }

    #[test]
    fn a_frequency_whose_sample_is_twice_overdue_gets_a_shorter_period_down_to_1() {
        let (config, sampling) = (config(), Sampling::Frequency(1000));
        let mut period = Period::new(sampling);
        let is_late = |it: &Period, time| it.is_too_long(sampling, &count(0, time), 0, &config);
        assert_eq!([2000, 2002].map(|time| is_late(&period, time)), [false, true]);
        // 40 events in 4 ms are 10 for each sample.
        period.shorten(sampling, &count(40, 4000), &config);
        assert_eq!((period.end(), is_late(&period, 9000)), (50, true));
        period.shorten(sampling, &count(40, 9000), &config);
        assert_eq!((period.end(), is_late(&period, 90_000)), (41, false));
    }

    #[test]
    fn a_period_has_overflowed_once_the_total_reaches_its_end() {
        for (sampling, overflows) in [(Sampling::Period(100), 2), (Sampling::Once(100), 0)] {
            let mut period = Period::new(sampling);
            for (total, has_overflowed) in [(99, false), (200, true)] {
                period.take_overflow(sampling, &count(total, 0), &config());
                assert_eq!(period.has_overflowed(sampling), has_overflowed);
            }
            assert_eq!(period.totals.overflows, overflows);
        }
        assert!(!Period::new(Sampling::Off).has_overflowed(Sampling::Off));
    }
}
