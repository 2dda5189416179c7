//! Looking out for a thread's next stop for a moment, before sleeping until it comes.
//!
//! While a program runs new code, its stops are microseconds apart. Waking an idle core takes longer than that,
//! above all in a virtual machine.

use super::requests::{self, Stop};
use libc::pid_t;
use std::time::{Duration, Instant};

const SPIN: Duration = Duration::from_micros(80);
/// Each further spin in vain doubles the number of waits that do without one, up to so many times. So little time
/// is lost while the stops are far apart, or while the thread is waiting for this very core.
const MOST_BACKOFF: u32 = 6;

pub(super) struct Spinner {
    is_on: bool,
    /// The spins in a row that were in vain, and the waits since the last of them.
    failures: u32,
    waits: u32,
}

impl Spinner {
    pub(super) fn new(is_on: bool) -> Self {
        Self { is_on, failures: 0, waits: 0 }
    }

    pub(super) fn poll(&mut self) -> Option<(pid_t, Stop)> {
        self.waits += u32::from(self.is_on);
        if self.waits <= (1 << self.failures) / 8 {
            return None;
        }
        let start = Instant::now();
        let stop = std::iter::repeat_with(requests::poll)
            .take_while(|it| it.is_some() || start.elapsed() < SPIN)
            .flatten()
            .next();
        (self.failures, self.waits) =
            (if stop.is_some() { 0 } else { MOST_BACKOFF.min(self.failures + 1) }, 0);
        stop
    }
}
