//! The PMI handler.
//!
//! An overflow sets a status bit at once, and the interrupt comes some instructions later. Its
//! delivery masks the LVT entry, and a request that meets the mask is dropped. So the handler stops
//! the counters, serves every overflow, and unmasks on each way out.

use super::slot::those;
use super::{Driver, Pmu};
use crate::bits::{bit, ones};
use crate::event::needs::Source;
use crate::event::{Event, Flags, Sampling, Skid};
use crate::hardware::{Hardware, Interrupted, Ring};
use crate::model::Unmask;
use crate::msr::{global, lvt, select};
use crate::options::Options;
use crate::ring::Draft;
use crate::sample::{Sample, SampleFlags};

/// Whether an interrupt was the PMU's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Handled {
    /// It came from somewhere else.
    NotOurs,
    /// It was a PMI, for this many counters: 0 if it outlived its event.
    Served(u8),
    /// It was a PMI that landed inside the driver, which will serve it on its way out.
    Deferred,
}

impl Handled {
    /// Whether the PMU accounts for the interrupt.
    pub const fn is_ours(self) -> bool {
        !matches!(self, Self::NotOurs)
    }
}

impl<H: Hardware, const EVENTS: usize, const SAMPLES: usize> Pmu<H, EVENTS, SAMPLES> {
    /// Serves the PMI. Call it from the handler of the NMI, or of the vector that
    /// [`Options::pmi`](crate::Options::pmi) named. It may interrupt any code, the driver's too.
    ///
    /// NMIs that come close together are merged, so ask the NMI's other users whatever this says.
    pub fn handle_pmi(&self, interrupted: Interrupted) -> Handled {
        let Some(installed) = self.installed.get().filter(|_| self.gate.is_listening()) else {
            return Handled::NotOurs;
        };
        let mut handled = Handled::NotOurs;
        let entered = self.enter(installed, &mut |driver| {
            // The holder may have left the gate, and not yet come back for its mark.
            let deferred = driver.gate.take_deferred();
            driver.can_unwind = deferred.is_none();
            handled = driver.serve(deferred.unwrap_or(interrupted));
            driver.can_unwind = false;
        });
        if entered {
            handled
        } else if is_masked(&installed.hardware) || installed.has_overflow() {
            self.gate.defer(interrupted);
            Handled::Deferred
        } else {
            Handled::NotOurs
        }
    }
}

/// An NMI does not name its sender, but only a PMI masks the entry.
fn is_masked<H: Hardware>(hardware: &H) -> bool {
    hardware.read_lvt() & lvt::MASKED != 0
}

impl<H: Hardware> Driver<'_, H> {
    pub(super) fn serve(&mut self, interrupted: Interrupted) -> Handled {
        let Some(entry) = self.setup.options.pmi.lvt_entry().filter(|_| !self.state.suspended)
        else {
            return Handled::NotOurs;
        };
        let entered = self.bank.hardware.timestamp();
        let pass = self.serve_once(interrupted, Some(entry));
        let mut counters = pass.counters;
        // An overflow between the start and a late unmask has lost its interrupt. One more pass is
        // enough, since from the unmask on every overflow gets an interrupt of its own.
        if pass.unmasked_late && self.can_overflow_in_handler() && self.bank.status() != 0 {
            counters = counters.wrapping_add(self.serve_once(interrupted, None).counters);
        }
        let spent = self.bank.hardware.timestamp().saturating_sub(entered);
        self.slots.iter_mut().for_each(|slot| slot.sampler.note_time_in_handler(spent));
        if pass.ours { Handled::Served(counters) } else { Handled::NotOurs }
    }

    /// Serves what has overflowed, and unmasks the LVT `entry` if one is given.
    fn serve_once(&mut self, interrupted: Interrupted, entry: Option<u32>) -> Pass {
        let may_be_frozen = self.state.freeze.is_on() && self.setup.capabilities.version() >= 4;
        let mut status = if may_be_frozen { self.bank.status() } else { 0 };
        let frozen = status & global::COUNTERS_FROZEN != 0;
        if !frozen {
            self.bank.stop();
            status = self.bank.status();
        }
        self.advance_clocks();

        // A status bit is only a hint: it may be stale, or stuck. The counter's value decides.
        let suspects = those(self.slots, |slot| {
            let metrics =
                if slot.source() == Source::SlotsWithMetrics { global::METRICS } else { 0 };
            slot.counter()
                .is_some_and(|counter| (counter.only().global_bits() | metrics) & status != 0)
        });
        let overflowed = ones(suspects)
            .filter(|&index| self.collect(index as usize))
            .fold(0u64, |set, index| set | bit(index));
        let ours = overflowed != 0 || entry.is_some() && is_masked(self.bank.hardware);
        let moment = if frozen { Unmask::Midway } else { self.setup.capabilities.model.unmask };
        let entry = entry.filter(|_| ours);
        let unmask_if = |driver: &Self, now: Unmask| match entry {
            Some(entry) if now == moment => driver.bank.set_lvt(entry, false),
            _ => {}
        };

        unmask_if(self, Unmask::Early);
        if !frozen {
            self.bank.acknowledge(status);
        }
        for index in ones(overflowed).map(|index| index as usize) {
            if let Some(slot) = self.slots.get_mut(index) {
                slot.sampler.note_interrupt(self.now, self.setup);
            }
            self.settle(index, Some(interrupted));
            self.arm(index);
        }
        unmask_if(self, Unmask::Midway);
        if frozen {
            // Clearing the status is the thaw, so it comes last.
            self.bank.acknowledge(status);
        } else {
            // From the driver's copy: a legacy freeze has cleared the register.
            self.bank.start();
        }
        unmask_if(self, Unmask::Late);
        let unmasked_late = entry.is_some() && moment == Unmask::Late;
        Pass { ours, counters: overflowed.count_ones() as u8, unmasked_late }
    }

    fn can_overflow_in_handler(&self) -> bool {
        self.slots.iter().filter(|slot| slot.place.is_some()).any(|slot| {
            let counts_sibling =
                slot.needs.is_some_and(|needs| needs.config & select::ANY_THREAD != 0);
            slot.event.has(Flags::KERNEL) || counts_sibling
        })
    }

    /// If an event is due, makes its sample, applies its skid policy, and calls its callback.
    pub(super) fn settle(&mut self, index: usize, interrupted: Option<Interrupted>) {
        let Some(slot) = self.slots.get_mut(index) else { return };
        let event = &slot.event;
        let Some(due) = slot.sampler.take_due(event.sampling, &slot.count, self.setup) else {
            return;
        };
        let mut sample = Sample {
            event: slot.id,
            task: slot.task,
            time: self.now,
            period: due.period,
            count: slot.count.value,
            overshoot: due.overshoot.try_into().unwrap_or(u32::MAX),
            interrupted,
            flags: if interrupted.is_none() { SampleFlags::LATE } else { SampleFlags::empty() },
        };
        // The ring alone is no proof: on the way in and out of the kernel, ring and addresses
        // change at different instructions.
        let is_kernel = |address: u64| self.setup.options.kernel_addresses.contains(&address);
        let shows_kernel = |state: Interrupted| {
            state.ring == Ring::Kernel || is_kernel(state.ip) || state.sp.is_some_and(is_kernel)
        };
        let skidded = !event.has(Flags::KERNEL) && interrupted.is_none_or(shows_kernel);
        if skidded {
            sample.flags |= SampleFlags::SKIDDED_INTO_KERNEL;
            if event.skid != Skid::Keep && sample.interrupted.take().is_some() {
                sample.flags |= SampleFlags::SCRUBBED;
            }
        }
        if !matches!(event.sampling, Sampling::Once(_)) {
            let push = |sample: &mut Sample| {
                let Some(mut draft) = self.ring.begin() else { return false };
                if let Some(state) = sample.interrupted.filter(|_| event.has_stack()) {
                    let options = &self.setup.options;
                    let is_whole = self.can_unwind && unwind(&state, event, options, &mut draft);
                    sample.flags.set(SampleFlags::STACK_CUT_SHORT, !is_whole);
                }
                draft.finish(sample)
            };
            let totals = &mut slot.sampler.totals;
            let fate = if skidded && event.skid == Skid::Drop {
                &mut totals.dropped
            } else if push(&mut sample) {
                &mut totals.kept
            } else {
                &mut totals.lost
            };
            *fate = fate.wrapping_add(1);
        }
        if let Some(callback) = event.callback {
            callback(&sample);
        }
    }
}

/// Lets the kernel's unwinder add frames to `draft`. Returns whether all were taken.
fn unwind(state: &Interrupted, event: &Event, options: &Options, draft: &mut Draft<'_>) -> bool {
    let Some(unwinder) = options.unwinder else { return false };
    let may_see_kernel = event.has(Flags::KERNEL) || event.skid == Skid::Keep;
    let mut is_whole = true;
    unwinder.0(state, &mut |address| {
        let is_hidden = !may_see_kernel && options.kernel_addresses.contains(&address);
        // Once refused, always refused: a stack with a hole would show a call that never was.
        is_whole = is_whole && !is_hidden && draft.add_frame(address);
        is_whole
    });
    is_whole
}

struct Pass {
    ours: bool,
    counters: u8,
    unmasked_late: bool,
}
