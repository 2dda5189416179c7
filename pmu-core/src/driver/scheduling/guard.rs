//! The guard that keeps the counters stopped while the driver changes them, as Linux does between
//! `perf_pmu_disable` and `perf_pmu_enable`.

use super::reschedule::{Idle, reschedule};
use crate::driver::counting::{counter, exactness};
use crate::driver::state::context::Context;
use crate::hw::hardware::Hardware;
use core::ops::{Deref, DerefMut};

/// The driver with its counters stopped, and its events' times brought up to `now`. Dropping it starts
/// the counters again.
#[must_use = "dropping it starts the counters again"]
pub(crate) struct Stopped<'s, 'a, H: Hardware> {
    cx: &'s mut Context<'a, H>,
    /// How to reschedule before the start, if the set of events that should run may have changed.
    reschedule: Option<Idle>,
}

impl<'s, 'a, H: Hardware> Stopped<'s, 'a, H> {
    /// Stops the counters. The same events go on afterwards.
    pub(crate) fn new(cx: &'s mut Context<'a, H>) -> Self {
        cx.units.counters.disable_all();
        counter::update_times(cx);
        exactness::check_for_smi(cx);
        exactness::prevent_wraps(cx);
        Self { cx, reschedule: None }
    }

    /// Stops the counters. Afterwards they get whichever events should run then.
    pub(crate) fn to_reschedule(cx: &'s mut Context<'a, H>, idle: Idle) -> Self {
        let mut stopped = Self::new(cx);
        stopped.reschedule_on_drop(idle);
        stopped
    }

    /// For counters that are known not to run, as after a VM exit. It touches no register.
    pub(crate) fn already(cx: &'s mut Context<'a, H>) -> Self {
        counter::update_times(cx);
        Self { cx, reschedule: None }
    }

    pub(crate) fn reschedule_on_drop(&mut self, idle: Idle) {
        self.reschedule = Some(idle);
    }
}

impl<H: Hardware> Drop for Stopped<'_, '_, H> {
    fn drop(&mut self) {
        if let Some(idle) = self.reschedule {
            reschedule(self.cx, idle);
        }
        self.cx.units.counters.enable_all();
    }
}

impl<'a, H: Hardware> Deref for Stopped<'_, 'a, H> {
    type Target = Context<'a, H>;

    fn deref(&self) -> &Self::Target {
        self.cx
    }
}

impl<H: Hardware> DerefMut for Stopped<'_, '_, H> {
    fn deref_mut(&mut self) -> &mut Self::Target {
        self.cx
    }
}

/// Reschedules after a change that could be made with the counters running.
pub(crate) fn reschedule_now<H: Hardware>(cx: &mut Context<'_, H>, idle: Idle) {
    drop(Stopped::to_reschedule(cx, idle));
}
