//! When freeze-on-PMI is on.
//!
//! With it, the processor stops every counter when one overflows. The handler then sees the counters as
//! they were at the overflow, and saves two MSR accesses. But every counter loses the events from the
//! overflow to the handler, and the bit serves the whole CPU. So it is off unless the kernel asks for it,
//! and while an exact event is scheduled. These functions need the counters to be stopped.

use crate::cpu::discovery::microcode_revision;
use crate::cpu::model::{Quirks, first_microcode_with_freeze};
use crate::driver::state::context::{Context, Freeze};
use crate::error::NoFreeze;
use crate::event::Flags;
use crate::hw::hardware::Hardware;

/// Records the kernel's wish, and acts on it.
pub(crate) fn request<H: Hardware>(cx: &mut Context<'_, H>, is_wanted: bool) {
    if !is_wanted {
        turn_off(cx);
        cx.cpu.freeze = Freeze::NotRequested;
    } else if matches!(cx.cpu.freeze, Freeze::NotRequested | Freeze::Unavailable(_)) {
        cx.cpu.freeze = obstacle(cx).map_or_else(|| turn_on(cx), Freeze::Unavailable);
    }
}

/// Turns the freeze off or on again as exact events come and go, and marks the counts that it affects.
pub(crate) fn update<H: Hardware>(cx: &mut Context<'_, H>) {
    let exact = cx.events.iter().find(|event| event.is_scheduled() && event.attr.has(Flags::EXACT));
    match (cx.cpu.freeze, exact) {
        (Freeze::NotRequested | Freeze::Unavailable(_), _) => {}
        (_, Some(exact)) => {
            turn_off(cx);
            cx.cpu.freeze = Freeze::HeldOffBy(exact.id);
        }
        (Freeze::HeldOffBy(_), None) => cx.cpu.freeze = turn_on(cx),
        (Freeze::Legacy | Freeze::Streamlined, None) => {}
    }
    if cx.cpu.freeze.is_on() {
        for event in cx.events.iter_mut() {
            event.count.has_gaps |= event.is_scheduled();
        }
    }
}

/// Sets the bit, and returns the state that results. The form follows from the perfmon version, never
/// from the model.
pub(crate) fn turn_on<H: Hardware>(cx: &Context<'_, H>) -> Freeze {
    match (cx.units.counters.set_freeze_on_pmi(true), cx.config.capabilities.version()) {
        (false, _) => Freeze::Unavailable(NoFreeze::Rejected),
        (true, ..4) => Freeze::Legacy,
        (true, 4..) => Freeze::Streamlined,
    }
}

/// Clears the bit if it is set. The caller decides what the state becomes.
pub(crate) fn turn_off<H: Hardware>(cx: &Context<'_, H>) {
    if cx.cpu.freeze.is_on() {
        cx.units.counters.set_freeze_on_pmi(false);
    }
}

fn obstacle<H: Hardware>(cx: &Context<'_, H>) -> Option<NoFreeze> {
    let on = &cx.config.capabilities;
    let has_old_microcode = || {
        let first_good = first_microcode_with_freeze(on.cpuid.model, on.cpuid.stepping);
        first_good.is_some_and(|first| microcode_revision(cx.hardware) < Some(first))
    };
    if on.version() < 2 {
        Some(NoFreeze::TooOld)
    } else if !cx.config.has_pmi() {
        Some(NoFreeze::NeedsPmi)
    } else if !on.held_by_firmware.is_empty() {
        Some(NoFreeze::FirmwareCounters)
    } else if on.has(Quirks::FREEZE_NEEDS_MICROCODE) && has_old_microcode() {
        Some(NoFreeze::OldMicrocode)
    } else {
        None
    }
}
