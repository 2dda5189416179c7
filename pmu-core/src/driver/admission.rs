//! Whether events may be opened, and which of the open ones run. No hardware is touched.

use super::Setup;
use super::claim::Claim;
use super::slot::{Slot, those};
use crate::bits::{bit, ones};
use crate::counter::{Counter, CounterSet};
use crate::discovery::SLOTS_COUNTER;
use crate::error::Error;
use crate::event::needs::{Needs, Source};
use crate::event::{Event, Flags, Precision, Sampling};
use crate::event_id::EventId;
use crate::lbr::BranchFilter;
use crate::options::Pmi;
use crate::pebs::Precise;
use crate::refusal::Refusal;
use crate::schedule::{Blocked, Place, Plan};
use core::sync::atomic::{AtomicU64, Ordering};
use heapless::VecView;

/// Events that run together or not at all, as [`Pmu::open_group`](crate::Pmu::open_group) opened
/// them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Group {
    pub(crate) first: EventId,
    len: u64,
}

impl Group {
    /// The event that was opened at `index`.
    pub fn get(&self, index: usize) -> Option<EventId> {
        self.ids().nth(index)
    }

    /// Its events, in the order in which they were given.
    pub fn ids(&self) -> impl Iterator<Item = EventId> + use<> {
        (self.first.0..self.first.0.wrapping_add(self.len)).map(EventId)
    }
}

/// The task that events are opened for.
#[derive(Clone, Copy)]
pub(super) struct Owner {
    pub(super) id: u32,
    /// Whether it has room for an LBR call stack.
    pub(super) keeps_calls: bool,
}

/// The number in a plan of the event that Golden Cove's load latency needs beside it.
const AUXILIARY: u8 = 64;

static NEXT_ID: AtomicU64 = AtomicU64::new(1);

/// Appends `events` to `slots` as a group, if they can run beside the pinned ones there and among
/// `neighbours`.
pub(super) fn admit(
    slots: &mut VecView<Slot>,
    neighbours: &[Slot],
    events: &[Event],
    owner: Option<Owner>,
    setup: &Setup,
    lbr: Claim,
) -> Result<Group, Error> {
    // In ring 0 the stack would hold the calls of the switch itself.
    let cannot_be_saved = |event: &&Event| {
        let stack = event.wanted_branches().filter(|filter| filter.is_call_stack());
        stack
            .zip(owner)
            .is_some_and(|(it, owner)| it.contains(BranchFilter::KERNEL) || !owner.keeps_calls)
    };
    if let Some(event) = events.iter().find(cannot_be_saved) {
        return Err(Error::Refused { event: event.label(), reason: Refusal::NeedsCallRoom });
    }
    let task = owner.map(|owner| owner.id);
    let (before, len) = (slots.len(), events.len() as u64);
    let group = Group { first: EventId(NEXT_ID.fetch_add(len, Ordering::Relaxed)), len };
    let pinned = !setup.options.multiplex || events.iter().any(|event| event.has(Flags::PINNED));
    let enabled = !events.iter().any(|event| event.has(Flags::DISABLED));
    let appended = events.iter().zip(group.ids()).all(|(event, id)| {
        let slot = Slot::new(id, group.first, *event, setup.capabilities.microarch);
        slots.push(Slot { task, pinned, enabled, ..slot }).is_ok()
    });
    let capacity = slots.capacity();
    let checked = match slots.split_at_mut_checked(before) {
        Some((old, new)) if appended => check(neighbours, old, new, setup, lbr),
        _ => Err(Error::TooManyEvents { capacity }),
    };
    if checked.is_err() {
        slots.truncate(before);
    }
    checked.map(|()| group)
}

fn check(
    neighbours: &[Slot],
    old: &[Slot],
    new: &mut [Slot],
    setup: &Setup,
    lbr: Claim,
) -> Result<(), Error> {
    match resolve(new, setup) {
        Ok(()) => {}
        // The task may yet move to a core that has the event.
        Err((event, Refusal::NotOnThisCore | Refusal::NoCounter))
            if !event.is_raw()
                && setup.capabilities.cpuid.hybrid
                && new.iter().all(|slot| slot.task.is_some()) => {}
        Err((event, reason)) => return Err(Error::Refused { event: event.label(), reason }),
    }
    // Disabled events keep their claim, so that enabling one cannot fail.
    let cpu_wide = neighbours.iter().filter(|slot| slot.task.is_none());
    let all = cpu_wide.clone().chain(old).chain(&*new);
    for slot in &*new {
        let clash = lbr.refuses(slot.lbr).or_else(|| all.clone().find_map(|it| clash(slot, it)));
        if let Some(reason) = clash {
            return Err(Error::Refused { event: slot.event.label(), reason });
        }
    }
    let claims = cpu_wide.chain(old).filter(|slot| slot.pinned).chain(&*new);
    let mut plan = Plan::without(setup.failed_counters(), 0);
    for (number, slot) in (0..64).zip(claims.clone()) {
        if let Err(blocked) = add(&mut plan, number, slot, None, CounterSet::EMPTY, setup)
            && new.first().is_some_and(|first| first.group == slot.group)
        {
            let rivals =
                (0..64).zip(claims).filter(|(number, _)| blocked.rivals & bit(*number) != 0);
            return Err(blocked.refusal(&slot.event, rivals.map(|(_, rival)| &rival.event)));
        }
    }
    Ok(())
}

/// Why two events can never run together, whatever counters they get.
fn clash(one: &Slot, other: &Slot) -> Option<Refusal> {
    match (one.precise, other.precise) {
        _ if one.id == other.id => None,
        (Some(a), Some(b)) if a.must_be_alone || b.must_be_alone => {
            Some(Refusal::LatencyMustBeAlone)
        }
        _ => Claim::by(other.lbr).refuses(one.lbr),
    }
}

/// Adds an event to a plan, with the auxiliary one if it is the first to need that.
fn add(
    plan: &mut Plan,
    number: u8,
    slot: &Slot,
    now: Option<Place>,
    busy: CounterSet,
    setup: &Setup,
) -> Result<(), Blocked> {
    let Some(needs) = &slot.needs else { return Ok(()) };
    plan.add(number, needs, now, busy)?;
    if slot.precise.is_some_and(|it| it.needs_auxiliary) && auxiliary_counter(plan).is_none() {
        let counters = CounterSet::new(0xF, 0) & setup.capabilities.usable_counters();
        let auxiliary =
            Needs { config: Precise::AUXILIARY_EVENT, counters, extra_registers: 0, ..*needs };
        plan.add(AUXILIARY, &auxiliary, None, busy)?;
    }
    Ok(())
}

pub(super) fn auxiliary_counter(plan: &Plan) -> Option<Counter> {
    plan.counter_of(AUXILIARY)
}

/// Encodes events that come from another CPU for this core. A group that it cannot count stays
/// off, and its time shows that.
pub(super) fn resolve_all(mut slots: &mut [Slot], setup: &Setup) {
    while let Some(first) = slots.first() {
        let len = those(slots, |slot| slot.group == first.group).trailing_ones() as usize;
        let Some((group, later)) = slots.split_at_mut_checked(len) else { return };
        _ = resolve(group, setup);
        slots = later;
    }
}

/// Encodes a group for this core. If any of its events cannot run here, none does.
fn resolve(group: &mut [Slot], setup: &Setup) -> Result<(), (Event, Refusal)> {
    let resolved = resolve_each(group, setup);
    if resolved.is_err() {
        group.iter_mut().for_each(Slot::strand);
    }
    resolved
}

fn resolve_each(group: &mut [Slot], setup: &Setup) -> Result<(), (Event, Refusal)> {
    for slot in group.iter_mut() {
        slot.strand();
        let resolved = needs_of(slot, setup).and_then(|needs| {
            slot.needs = Some(needs);
            resolve_details(slot, setup)?;
            let counters = slot.needs.map_or(needs.counters, |it| it.counters);
            let has_failed =
                !counters.is_empty() && counters.without(setup.failed_counters()).is_empty();
            if has_failed { Err(Refusal::FailedSelfTest) } else { Ok(()) }
        });
        resolved.map_err(|reason| (slot.event, reason))?;
    }
    let is_metric = |slot: &&Slot| matches!(slot.source(), Source::Metric(_));
    let Some(metric) = group.iter().find(is_metric).map(|slot| slot.event) else { return Ok(()) };
    let samples = |slot: &Slot| slot.event.sampling != Sampling::Off;
    // The fractions are of what the leader counts, so they can have no filter of their own.
    let rings = |slot: &Slot| {
        slot.event.flags & (Flags::USER | Flags::KERNEL | Flags::IN_GUESTS | Flags::NOT_IN_HOST)
    };
    let misfit = group
        .iter()
        .filter(is_metric)
        .any(|slot| samples(slot) || Some(rings(slot)) != group.first().map(rings));
    match group.first_mut().filter(|leader| !samples(leader)).and_then(|slot| slot.needs.as_mut()) {
        Some(leader) if leader.counters.contains(SLOTS_COUNTER) && !misfit => {
            (leader.counters, leader.source) = (SLOTS_COUNTER.only(), Source::SlotsWithMetrics);
            Ok(())
        }
        _ => Err((metric, Refusal::MetricNeedsSlots)),
    }
}

fn needs_of(slot: &Slot, setup: &Setup) -> Result<Needs, Refusal> {
    let Setup { capabilities, options, .. } = setup;
    let event = &slot.event;
    if event.is_raw() && slot.opened_on != capabilities.microarch {
        return Err(Refusal::NotOnThisCore);
    }
    let needs = Needs::permitted(event, capabilities, options.sibling_is_idle)?;
    let shortest = needs.shortest_period(capabilities);
    Err(match event.sampling {
        _ if event.has_stack() && options.unwinder.is_none() => Refusal::NeedsUnwinder,
        Sampling::Off => return Ok(needs),
        _ if options.pmi == Pmi::None => Refusal::NeedsPmi,
        // A precise event has a minimum of its own, which may be higher.
        Sampling::Period(period) if period < shortest && event.precision < Precision::Record => {
            Refusal::PeriodTooShort(shortest)
        }
        Sampling::Frequency(_) if setup.tsc_hz() == 0 => Refusal::UnknownTscRate,
        Sampling::Frequency(hz) if hz == 0 || u64::from(hz) > setup.highest_frequency() => {
            Refusal::FrequencyOutOfRange(setup.highest_frequency())
        }
        _ => return Ok(needs),
    })
}

/// Works out what a sampled event needs of PEBS and of the LBR.
fn resolve_details(slot: &mut Slot, setup: &Setup) -> Result<(), Refusal> {
    let event = slot.event;
    let page_sizes = Flags::DATA_PAGE_SIZE | Flags::CODE_PAGE_SIZE;
    if matches!(event.sampling, Sampling::Off | Sampling::Once(_)) {
        return Ok(());
    } else if !setup.has_ring && event.callback.is_none() {
        return Err(Refusal::NeedsRing);
    } else if event.has(Flags::IN_GUESTS) {
        // A record would be written through the guest's page tables.
        let is_plain = event.branches.is_none() && event.precision <= Precision::IfPossible;
        return if is_plain { Ok(()) } else { Err(Refusal::NotInGuests) };
    } else if event.flags.intersects(page_sizes) && setup.options.page_sizes.is_none() {
        return Err(Refusal::NeedsPageSizes);
    } else if event.branches.is_some() {
        (setup.lbr.get().ok_or(Refusal::NeedsLbr)?.resolve)(slot, setup)?;
    }
    let make_precise = |slot| (setup.pebs.get().ok_or(Refusal::NeedsPebs)?.resolve)(slot, setup);
    match event.precision {
        Precision::None => Ok(()),
        Precision::IfPossible => make_precise(slot).or(Ok(())),
        _ => make_precise(slot),
    }
}

/// Chooses the groups that run now: pinned ones first, then the others as they are queued. Returns
/// `plan` with them, and their events' positions as bits. Events that are on hold, as the host's are
/// while a guest runs, get counters only if those `can_wait`, stopped.
pub(super) fn choose(
    slots: &[Slot],
    setup: &Setup,
    lbr: Claim,
    mut plan: Plan,
    can_wait: bool,
) -> (Plan, u64) {
    let busy = counters_in_use(slots);
    let mut chosen = 0;
    let mut waiting =
        those(slots, |slot| slot.active && slot.needs.is_some() && (can_wait || !slot.is_on_hold));
    let at = |position: u32| slots.get(position as usize);
    let rank = |position: &u32| match at(*position) {
        Some(slot) if slot.pinned && slot.task.is_none() => i32::MIN,
        Some(slot) if slot.pinned => i32::MIN + 1,
        slot => -slot.map_or(0, |slot| i32::from(slot.queued)),
    };
    while let Some(next) = ones(waiting).min_by_key(rank).and_then(at) {
        let members = waiting & those(slots, |slot| slot.group == next.group);
        waiting &= !members;
        let mut with_group = plan.clone();
        // A task can bring events that were admitted beside other neighbours.
        let is_alone =
            |slot: &Slot| ones(chosen).filter_map(at).all(|it| clash(slot, it).is_none());
        let fits = ones(members).all(|position| {
            at(position).is_some_and(|slot| {
                lbr.refuses(slot.lbr).is_none()
                    && (slot.precise.is_none() || is_alone(slot))
                    && add(&mut with_group, position as u8, slot, slot.place, busy, setup).is_ok()
            })
        });
        if fits {
            (plan, chosen) = (with_group, chosen | members);
        }
    }
    (plan, chosen)
}

pub(super) fn counters_in_use(slots: &[Slot]) -> CounterSet {
    slots
        .iter()
        .filter_map(Slot::counter)
        .fold(CounterSet::EMPTY, |set, counter| set | counter.only())
}
