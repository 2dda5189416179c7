//! Adding results up, over the tasks or the CPUs that counted one event.

use crate::count::{Count, SampleTotals, Totals};
use crate::top_down::{Breakdown, TopDownLevel2};
use core::ops::AddAssign;

macro_rules! add_fields {
    ($sum:ident, $more:ident: $($field:ident),+) => {
        $($sum.$field = $sum.$field.saturating_add($more.$field);)+
    };
}

/// The sum is exact only if each part is. Its estimate scales by the times of all parts together.
impl AddAssign for Count {
    fn add_assign(&mut self, more: Self) {
        add_fields!(self, more: value, time_enabled, time_missed);
        self.has_run |= more.has_run;
        self.has_gaps |= more.has_gaps;
        self.is_approximate |= more.is_approximate;
    }
}

impl AddAssign for SampleTotals {
    fn add_assign(&mut self, more: Self) {
        add_fields!(self, more: overflows, kept, dropped, lost);
        add_fields!(self, more: throttled, collisions, unknown_page_sizes);
    }
}

impl AddAssign for Totals {
    fn add_assign(&mut self, more: Self) {
        self.count += more.count;
        self.samples += more.samples;
    }
}

/// The sum has a level 2 only if both parts have one.
impl AddAssign for Breakdown {
    fn add_assign(&mut self, more: Self) {
        add_fields!(self, more: slots, retiring, bad_speculation, frontend_bound, backend_bound);
        self.is_estimate = self.is_estimate || more.is_estimate;
        self.level_2 = self.level_2.zip(more.level_2).map(|(mut sum, more): (TopDownLevel2, _)| {
            add_fields!(sum, more: heavy_operations, branch_mispredicts, fetch_latency, memory_bound);
            sum
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn count(value: u64, time_enabled: u64, time_missed: u64) -> Count {
        Count { value, time_enabled, time_missed, has_run: value > 0, ..Count::default() }
    }

    #[test]
    fn a_sum_is_exact_until_a_part_has_missed_something() {
        let mut sum = Count::default();
        assert_eq!(sum.estimate(), None);
        for part in [count(30, 10, 0), count(0, 0, 0), count(70, 40, 0)] {
            sum += part;
        }
        assert_eq!(sum.exact(), Some(100));
        for flawed in [Count { has_gaps: true, ..sum }, Count { is_approximate: true, ..sum }] {
            let mut spoilt = sum;
            spoilt += flawed;
            assert_eq!((spoilt.exact(), spoilt.estimate()), (None, Some(200)));
        }
        sum += count(0, 25, 25);
        assert_eq!((sum.exact(), sum.estimate(), sum.raw()), (None, Some(150), 100));
    }

    #[test]
    fn totals_add_their_counts_and_their_samples() {
        let samples =
            |n| SampleTotals { overflows: 3 * n, kept: 2 * n, lost: n, ..Default::default() };
        let mut sum = Totals { count: count(1, 1, 0), samples: samples(1) };
        sum += Totals { count: count(2, 1, 0), samples: samples(4) };
        assert_eq!(sum, Totals { count: count(3, 2, 0), samples: samples(5) });
    }

    #[test]
    fn breakdowns_add_at_each_level_that_both_have() {
        let of = |n: u64| Breakdown {
            slots: 10 * n,
            retiring: n,
            bad_speculation: 2 * n,
            frontend_bound: 3 * n,
            backend_bound: 4 * n,
            level_2: Some(TopDownLevel2 {
                heavy_operations: n,
                branch_mispredicts: n,
                fetch_latency: 2 * n,
                memory_bound: 3 * n,
            }),
            is_estimate: false,
        };
        let mut sum = of(1);
        sum += of(2);
        assert_eq!(sum, of(3));
        sum += Breakdown { level_2: None, is_estimate: true, ..of(1) };
        assert_eq!(sum, Breakdown { level_2: None, is_estimate: true, ..of(4) });
    }
}
