//! Marking the counts that an SMI or an unseen wrap has spoilt.

use super::{counter, publish};
use crate::driver::state::context::Context;
use crate::driver::state::table::{mask_of, positions};
use crate::hw::hardware::Hardware;

/// Returns whether the counters have run during an SMI since the last call. Call it before the set of
/// running events changes, and after a read.
pub(crate) fn check_for_smi<H: Hardware>(cx: &mut Context<'_, H>) -> bool {
    let has_smi = cx.units.counters.smm_mut().has_new_smi(cx.hardware);
    if has_smi {
        for event in cx.events.iter_mut() {
            event.count.is_approximate |= event.is_scheduled() && event.should_count();
        }
        publish::all(cx);
    }
    has_smi
}

/// Whether it is time to zero the counters of a driver that has no PMI.
pub(crate) fn is_wrap_near<H: Hardware>(cx: &Context<'_, H>) -> bool {
    cx.now > publish::wrap_deadline(cx)
}

/// Zeroes the stopped counters, if it is time to.
pub(crate) fn prevent_wraps<H: Hardware>(cx: &mut Context<'_, H>) {
    if !is_wrap_near(cx) {
        return;
    }
    let ticks = cx.now.wrapping_sub(cx.cpu.zeroed_at);
    cx.cpu.zeroed_at = cx.now;
    let running = mask_of(&cx.events, |event| event.counter().is_some());
    let wrapped = if running == 0 { 0 } else { cx.units.counters.take_wraps(ticks) };
    for index in positions(running) {
        if let Some(event) = cx.events.get_mut(index)
            && let Some(counter) = event.counter()
            && wrapped & counter.global_bit() != 0
        {
            let lost = cx.units.counters.lost_at_wrap(cx.config.capabilities.value_mask(counter));
            // What it has counted up to `prev_count` is in the total already.
            let unseen = lost.saturating_sub(core::mem::take(&mut event.prev_count));
            event.count.value = event.count.value.wrapping_add(unseen);
            event.count.is_approximate = true;
        }
        counter::update(cx, index);
        counter::set_period(cx, index);
    }
    publish::all(cx);
}
