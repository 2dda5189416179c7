//! Whether events may be opened, and which of the open ones run. No hardware is touched.

use super::Setup;
use super::slot::{Slot, those};
use crate::bits::{bit, ones};
use crate::counter::CounterSet;
use crate::discovery::SLOTS_COUNTER;
use crate::error::{Error, Refusal};
use crate::event::needs::{Needs, Source};
use crate::event::{Event, EventId, Flags, Sampling};
use crate::options::Pmi;
use crate::schedule::Plan;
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

static NEXT_ID: AtomicU64 = AtomicU64::new(1);

/// Appends `events` to `slots` as a group, if they can run beside the pinned ones there and among
/// `neighbours`.
pub(super) fn admit(
    slots: &mut VecView<Slot>,
    neighbours: &[Slot],
    events: &[Event],
    task: Option<u32>,
    setup: &Setup,
) -> Result<Group, Error> {
    let (before, len) = (slots.len(), events.len() as u64);
    let group = Group { first: EventId(NEXT_ID.fetch_add(len, Ordering::Relaxed)), len };
    let pinned = !setup.options.multiplex || events.iter().any(|event| event.has(Flags::PINNED));
    let appended = events.iter().zip(group.ids()).all(|(event, id)| {
        let slot = Slot::new(id, group.first, *event, setup.capabilities.microarch);
        slots.push(Slot { task, pinned, ..slot }).is_ok()
    });
    let capacity = slots.capacity();
    let checked = match slots.split_at_mut_checked(before) {
        Some((old, new)) if appended => check(neighbours, old, new, setup),
        _ => Err(Error::TooManyEvents { capacity }),
    };
    if checked.is_err() {
        slots.truncate(before);
    }
    checked.map(|()| group)
}

fn check(neighbours: &[Slot], old: &[Slot], new: &mut [Slot], setup: &Setup) -> Result<(), Error> {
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
    let claims = cpu_wide.chain(old).filter(|slot| slot.pinned).chain(&*new);
    let mut plan = Plan::default();
    for (number, slot) in (0..64).zip(claims.clone()) {
        let Some(needs) = &slot.needs else { continue };
        if let Err(blocked) = plan.add(number, needs, None, CounterSet::EMPTY)
            && new.first().is_some_and(|first| first.group == slot.group)
        {
            let rivals =
                (0..64).zip(claims).filter(|(number, _)| blocked.rivals & bit(*number) != 0);
            return Err(blocked.refusal(&slot.event, rivals.map(|(_, rival)| &rival.event)));
        }
    }
    Ok(())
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
        group.iter_mut().for_each(|slot| slot.needs = None);
    }
    resolved
}

fn resolve_each(group: &mut [Slot], setup: &Setup) -> Result<(), (Event, Refusal)> {
    for slot in group.iter_mut() {
        slot.needs = Some(needs_of(slot, setup).map_err(|reason| (slot.event, reason))?);
    }
    let is_metric = |slot: &&Slot| matches!(slot.source(), Source::Metric(_));
    let Some(metric) = group.iter().find(is_metric).map(|slot| slot.event) else { return Ok(()) };
    let samples = |slot: &Slot| slot.event.sampling != Sampling::Off;
    // The fractions are of what the leader counts, so they can have no filter of their own.
    let rings = |slot: &Slot| slot.event.flags & (Flags::USER | Flags::KERNEL);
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
    let Setup { capabilities, options } = setup;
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
        _ if event.has(Flags::PRECISE) => Refusal::NotPrecise,
        Sampling::Period(period) if period < shortest => Refusal::PeriodTooShort(shortest),
        Sampling::Frequency(_) if setup.tsc_hz() == 0 => Refusal::UnknownTscRate,
        Sampling::Frequency(hz) if hz == 0 || u64::from(hz) > setup.highest_frequency() => {
            Refusal::FrequencyOutOfRange(setup.highest_frequency())
        }
        _ => return Ok(needs),
    })
}

/// Chooses the groups that run now: pinned ones first, then the others as they are queued. Returns
/// the plan, and the positions of the events in it as bits.
pub(super) fn choose(slots: &[Slot]) -> (Plan, u64) {
    let busy = counters_in_use(slots);
    let (mut plan, mut chosen) = (Plan::default(), 0);
    let mut waiting = those(slots, |slot| slot.active && slot.needs.is_some());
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
        let fits = ones(members).all(|position| match at(position) {
            Some(Slot { needs: Some(needs), place, .. }) => {
                with_group.add(position as u8, needs, *place, busy).is_ok()
            }
            _ => false,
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
