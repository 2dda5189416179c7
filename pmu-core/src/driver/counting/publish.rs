//! Bringing the published counts up to date, for readers that take no lock.

use crate::driver::state::context::Context;
use crate::driver::state::published::{self, FREE, Validity};
use crate::hw::hardware::Hardware;

pub(crate) fn event<H: Hardware>(cx: &Context<'_, H>, index: usize) {
    let Some(event) = cx.events.get(index) else { return };
    // There are as many entries as the table has room for events, so a new event finds a free one.
    let entries = cx.output.published;
    if let Some(entry) =
        published::find(entries, event.id).or_else(|| published::find(entries, FREE))
    {
        let smi_count = cx.units.counters.smm().watched_count();
        entry.publish(
            event,
            &cx.config.capabilities,
            Validity { until: wrap_deadline(cx), smi_count },
        );
    }
}

pub(crate) fn all<H: Hardware>(cx: &Context<'_, H>) {
    for index in 0..cx.events.len() {
        event(cx, index);
    }
}

/// The time stamp after which counters that do not interrupt must be zeroed, or they might wrap.
pub(crate) fn wrap_deadline<H: Hardware>(cx: &Context<'_, H>) -> u64 {
    if cx.config.has_pmi() {
        return u64::MAX;
    }
    cx.cpu.zeroed_at.saturating_add(cx.units.counters.wrap_interval())
}
