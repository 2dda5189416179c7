//! Telling an NMI that was latched behind a PMI from one that nobody expects.

use super::operations::pmi::Handled;
use crate::hw::hardware::Interrupted;
use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// The last NMI in which a PMI was served.
///
/// A PMI that comes during an NMI is latched, and the handler may serve its overflow there and then.
/// The latched NMI follows before any instruction has run, and finds nothing to do.
pub(super) struct LastNmi {
    /// The time stamp at its end, or 0.
    ended: AtomicU64,
    ip: AtomicU64,
    sp: AtomicU64,
}

impl LastNmi {
    /// How soon the second NMI must come, in time-stamp ticks. It allows for the kernel's other NMI
    /// handlers. Without a limit, any NMI in an idle loop, which stays at one instruction, would be claimed.
    const WINDOW: u64 = 1 << 22;

    pub(super) const fn new() -> Self {
        Self { ended: AtomicU64::new(0), ip: AtomicU64::new(0), sp: AtomicU64::new(0) }
    }

    /// Any other call of the driver shows that the interrupted code has gone on.
    pub(super) fn forget(&self) {
        self.ended.store(0, Relaxed);
    }

    /// Claims one empty NMI that comes right behind a PMI.
    pub(super) fn claim_if_latched(&self, handled: Handled, at: Interrupted, now: u64) -> Handled {
        let ended = self.ended.load(Relaxed);
        let place = (at.ip, at.sp.unwrap_or(0));
        let is_behind = ended != 0
            && now.wrapping_sub(ended) < Self::WINDOW
            && (self.ip.load(Relaxed), self.sp.load(Relaxed)) == place;
        let has_served = matches!(handled, Handled::Served(1..) | Handled::Deferred);
        self.ended.store(if has_served { now.max(1) } else { 0 }, Relaxed);
        self.ip.store(place.0, Relaxed);
        self.sp.store(place.1, Relaxed);
        if handled == Handled::NotOurs && is_behind { Handled::Served(0) } else { handled }
    }
}

#[cfg(test)]
mod tests {
    use super::{Handled::*, *};

    #[test]
    fn an_empty_nmi_is_claimed_only_soon_after_one_that_served_and_on_the_same_stack() {
        let at = |sp| Interrupted::from_frame(0x1000, 0, sp);
        for (first, sp, later, has_gone_on, expected) in [
            (Deferred, 8, 1_000_000, false, Served(0)),
            (Served(1), 8, LastNmi::WINDOW, false, NotOurs),
            (Served(1), 16, 1, false, NotOurs),
            (Served(1), 8, 1, true, NotOurs),
            (Served(0), 8, 1, false, NotOurs),
        ] {
            let last = LastNmi::new();
            last.claim_if_latched(first, at(8), 1);
            has_gone_on.then(|| last.forget());
            assert_eq!(last.claim_if_latched(NotOurs, at(sp), 1 + later), expected);
        }
    }
}
