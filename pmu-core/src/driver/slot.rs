//! One open event.

use super::Setup;
use super::sampler::Sampler;
use crate::bits::when;
use crate::count::{Count, Totals};
use crate::counter::Counter;
use crate::event::Event;
use crate::event::needs::{Needs, Source};
use crate::event_id::EventId;
use crate::lbr::BranchFilter;
use crate::model::Microarch;
use crate::msr::global;
use crate::options::Pmi;
use crate::pebs::Precise;
use crate::schedule::Place;

#[derive(Clone, Copy)]
pub(super) struct Slot {
    pub(super) id: EventId,
    /// The first event of its group. A group's slots are next to each other.
    pub(super) group: EventId,
    pub(super) event: Event,
    pub(super) task: Option<u32>,
    /// The design for which a raw encoding was meant.
    pub(super) opened_on: Microarch,
    /// Whether its group never gives way to others.
    pub(super) pinned: bool,
    pub(super) enabled: bool,
    /// Whether it is enabled, on a CPU, and that is not suspended.
    pub(super) active: bool,
    /// Whether it waits, with its clocks stopped, for a VM entry or exit to the side that it counts.
    pub(super) is_on_hold: bool,
    /// Whether it had a counter during the last run of a guest.
    pub(super) ran_in_guest: bool,
    /// The ticks since its group went to the back of the queue for counters.
    pub(super) queued: u16,
    /// What it needs of the core that it is on; `None` if its group cannot run there.
    pub(super) needs: Option<Needs>,
    /// How it uses PEBS there, and the filter that it needs of the LBR.
    pub(super) precise: Option<Precise>,
    pub(super) lbr: Option<BranchFilter>,
    pub(super) place: Option<Place>,
    /// The total up to the counter value `raw`, and the times up to the time stamp `since`.
    pub(super) count: Count,
    pub(super) raw: u64,
    pub(super) since: u64,
    /// What the processor loads into its counter after each PEBS record.
    pub(super) reload: u64,
    pub(super) sampler: Sampler,
}

impl Slot {
    pub(super) fn new(id: EventId, group: EventId, event: Event, opened_on: Microarch) -> Self {
        Self {
            id,
            group,
            event,
            task: None,
            opened_on,
            pinned: false,
            enabled: true,
            active: false,
            is_on_hold: !event.counts_on_side(false),
            ran_in_guest: false,
            queued: 0,
            needs: None,
            precise: None,
            lbr: None,
            place: None,
            count: Count::default(),
            raw: 0,
            since: 0,
            reload: 0,
            sampler: Sampler::new(event.sampling),
        }
    }

    pub(super) fn counter(&self) -> Option<Counter> {
        self.place?.counter
    }

    pub(super) fn source(&self) -> Source {
        self.needs.map_or(Source::Counter, |needs| needs.source)
    }

    /// Its counter, if that writes PEBS records.
    pub(super) fn precise_counter(&self) -> Option<(Counter, Precise)> {
        self.counter().zip(self.precise)
    }

    /// Whether its total takes more than an RDPMC.
    pub(super) fn needs_gate(&self) -> bool {
        self.place.is_some() && (self.source() != Source::Counter || self.precise.is_some())
    }

    /// Marks it as unable to run on this core.
    pub(super) fn strand(&mut self) {
        (self.needs, self.precise, self.lbr) = (None, None, None);
    }

    /// Whether it is in the queue for counters, which pinned events skip.
    pub(super) fn takes_turns(&self) -> bool {
        self.active && !self.pinned && self.needs.is_some()
    }

    pub(super) fn totals(&self) -> Totals {
        Totals { count: self.count, samples: self.sampler.totals }
    }

    /// Its totals when it is closed.
    pub(super) fn into_totals(self) -> Totals {
        Totals {
            samples: self.sampler.final_totals(self.event.sampling, &self.count),
            ..self.totals()
        }
    }

    /// Whether its enabled time is passing.
    pub(super) fn is_timed(&self) -> bool {
        self.active && !self.is_on_hold
    }

    /// Brings its times up to `now`.
    pub(super) fn advance(&mut self, now: u64) {
        if self.is_timed() {
            self.count.pass(now.saturating_sub(self.since), self.place.is_some());
        }
        self.since = now;
    }

    /// Its selector at `place`. Events that only count interrupt too, so that no wrap goes unseen.
    /// Precise ones do not, since their buffer does.
    pub(super) fn selector(&self, needs: &Needs, place: Place, setup: &Setup) -> u64 {
        let interrupts = setup.options.pmi != Pmi::None && self.precise.is_none();
        place.selector(&self.event, needs, &setup.capabilities, interrupts)
    }
}

/// The position of an open event.
pub(super) fn position(slots: &[Slot], id: EventId) -> Option<usize> {
    slots.iter().position(|slot| slot.id == id)
}

/// The positions, as bits, of the slots that pass `test`.
pub(super) fn those(slots: &[Slot], test: impl Fn(&Slot) -> bool) -> u64 {
    slots.iter().rev().fold(0, |set, slot| set << 1 | u64::from(test(slot)))
}

/// The bits in GLOBAL_CTRL of the events that have counters, and are on hold or are not.
pub(super) fn control_bits(slots: &[Slot], on_hold: bool) -> u64 {
    slots.iter().filter(|slot| slot.is_on_hold == on_hold).fold(0, |bits, slot| {
        let metrics = when(slot.source() == Source::SlotsWithMetrics, global::METRICS);
        bits | slot.counter().map_or(0, |counter| counter.global_bit() | metrics)
    })
}

/// Like `Vec::remove`, without its panic.
pub(super) fn remove(slots: &mut heapless::VecView<Slot>, index: usize) -> Option<Slot> {
    let (first, later) = slots.get_mut(index..)?.split_first_mut()?;
    let removed = *first;
    later.iter_mut().fold(first, |gap, next| {
        *gap = *next;
        next
    });
    slots.pop();
    Some(removed)
}

/// Without their base, the fractions of PERF_METRICS cannot run again. They leave the group of the
/// `closed` event, so that its other members can.
pub(super) fn orphan_metrics(slots: &mut [Slot], closed: Option<&Slot>) {
    let Some(leader) = closed.filter(|slot| slot.source() == Source::SlotsWithMetrics) else {
        return;
    };
    for slot in slots
        .iter_mut()
        .filter(|slot| slot.group == leader.group && slot.source() != Source::Counter)
    {
        (slot.group, slot.needs) = (slot.id, None);
    }
}
