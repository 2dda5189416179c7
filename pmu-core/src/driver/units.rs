//! How PEBS, LBR and Intel PT take part in the driver's work.
//!
//! Each is reached through pointers that the call which turns it on fills in. So a kernel that
//! never makes that call links none of its code.

use super::Driver;
use super::slot::Slot;
use crate::hardware::{Hardware, Interrupted};
use crate::lbr::{BranchFilter, Call, LbrRegisters};
use crate::msr::global;
use crate::ring::Draft;
use crate::set_once::SetOnce;

pub(super) struct Units<H> {
    pub(super) pebs: SetOnce<PebsUnit<H>>,
    pub(super) lbr: SetOnce<LbrUnit<H>>,
    pub(super) trace: SetOnce<TraceUnit<H>>,
}

/// All but `serve` and `commit` take the position of a precise event that has a counter.
pub(super) struct PebsUnit<H> {
    pub(super) arm: fn(&mut Driver<'_, H>, usize),
    pub(super) stop: fn(&mut Driver<'_, H>, usize),
    pub(super) commit: fn(&mut Driver<'_, H>),
    /// Returns whether the debug store had asked for the interrupt.
    pub(super) serve: fn(&mut Driver<'_, H>, Interrupted) -> bool,
}

pub(super) struct LbrUnit<H> {
    pub(super) commit: fn(&mut Driver<'_, H>),
    pub(super) run: fn(&LbrRegisters<'_, H>, Option<BranchFilter>),
    /// Takes the call stacks of the task that leaves, and of the one that comes.
    pub(super) switch: fn(&mut Driver<'_, H>, &mut [Call], &[Call]),
    /// At the start of the handler.
    pub(super) hold: fn(&mut Driver<'_, H>),
    /// At its end, with whether there was a PMI.
    pub(super) release: fn(&mut Driver<'_, H>, bool),
    /// Adds the entries to an event's sample. Returns whether none can be missing from a stack.
    pub(super) attach: Attach<H>,
}

pub(super) struct TraceUnit<H> {
    pub(super) commit: fn(&mut Driver<'_, H>),
    pub(super) serve: fn(&mut Driver<'_, H>),
}

/// FROM, TO and INFO of the entries in a PEBS record.
pub(super) type Recorded<'a> = &'a mut dyn Iterator<Item = [u64; 3]>;
type Attach<H> = fn(&Driver<'_, H>, &Slot, Option<Recorded<'_>>, &mut Draft<'_>) -> bool;

impl<H> Units<H> {
    pub(super) const fn new() -> Self {
        Self { pebs: SetOnce::new(), lbr: SetOnce::new(), trace: SetOnce::new() }
    }

    /// The status bits of the features that the driver has not taken over. They are someone else's.
    pub(super) fn foreign_status(&self) -> u64 {
        let unless = |is_ours: bool, bit: u64| if is_ours { 0 } else { bit };
        unless(self.pebs.get().is_some(), global::PEBS_THRESHOLD)
            | unless(self.lbr.get().is_some(), global::LBRS_FROZEN)
            | unless(self.trace.get().is_some(), global::TRACE_REGION_FULL)
    }
}

impl<'a, H: Hardware> Driver<'a, H> {
    /// PEBS, if the event at `index` is on a counter that writes records.
    pub(super) fn pebs_of(&self, index: usize) -> Option<&'a PebsUnit<H>> {
        self.slots.get(index)?.precise_counter().and(self.units.pebs.get())
    }

    /// Programs each unit for the events that now have counters, which are stopped.
    pub(super) fn commit_units(&mut self) {
        if let Some(pebs) = self.units.pebs.get() {
            (pebs.commit)(self);
        }
        self.commit_lbr_unit();
        self.commit_trace_unit();
    }

    pub(super) fn commit_lbr_unit(&mut self) {
        if let Some(lbr) = self.units.lbr.get() {
            (lbr.commit)(self);
        }
    }

    pub(super) fn commit_trace_unit(&mut self) {
        if let Some(trace) = self.units.trace.get() {
            (trace.commit)(self);
        }
    }

    /// Serves the buffers that have asked for the PMI, and returns their number.
    pub(super) fn serve_units(&mut self, status: u64, interrupted: Interrupted) -> u8 {
        let trace = self.units.trace.get().filter(|_| status & global::TRACE_REGION_FULL != 0);
        let trace = trace.map(|trace| (trace.serve)(self)).is_some();
        let pebs = self.units.pebs.get().is_some_and(|pebs| (pebs.serve)(self, interrupted));
        u8::from(trace).wrapping_add(pebs.into())
    }
}
