//! Opening, reading and closing events.

use super::admission::{Group, admit};
use super::posting::{self, Reading};
use super::program::Idle;
use super::slot::{self, position, those};
use super::{Driver, Pmu};
use crate::bits::ones;
use crate::count::{Count, Totals};
use crate::counter::Counter;
use crate::error::Error;
use crate::event::needs::Source;
use crate::event::{Event, Flags};
use crate::event_id::EventId;
use crate::hardware::Hardware;
use crate::refusal::Refusal;
use core::cmp::Reverse;

impl<H: Hardware, const EVENTS: usize, const SAMPLES: usize> Pmu<H, EVENTS, SAMPLES> {
    /// Counts `events` while `work` runs, all over the same instructions, and returns what `work`
    /// returned with their counts. The events are pinned for that time.
    ///
    /// Events that count in ring 0 include the few instructions that start and stop the counters.
    pub fn measure<const N: usize, R>(
        &self,
        events: [Event; N],
        work: impl FnOnce() -> R,
    ) -> Result<(R, [Count; N]), Error> {
        /// Closes the events even if `work` unwinds.
        struct Open<F: Fn()>(F);
        impl<F: Fn()> Drop for Open<F> {
            fn drop(&mut self) {
                self.0();
            }
        }

        let mut counts = [Count::default(); N];
        if N == 0 {
            return Ok((work(), counts));
        }
        let group = self.open_group(&events.map(Event::pinned))?;
        let _open = Open(|| group.ids().for_each(|id| _ = self.close(id)));
        let result = work();
        self.disable(group.first)?;
        for (count, id) in counts.iter_mut().zip(group.ids()) {
            *count = self.read(id)?;
        }
        Ok((result, counts))
    }

    /// Opens an event, which counts from now on.
    pub fn open(&self, event: Event) -> Result<EventId, Error> {
        Ok(self.open_group(&[event])?.first)
    }

    /// Opens events that are on the counters all together or not at all, so that their counts can
    /// be compared. If one is pinned, all are.
    pub fn open_group(&self, events: &[Event]) -> Result<Group, Error> {
        self.locked(|driver| {
            let per_task = events.first().is_some_and(|event| event.has(Flags::PER_TASK));
            if let Some(odd) = events.iter().find(|event| event.has(Flags::PER_TASK) != per_task) {
                return Err(Error::Refused { event: odd.label(), reason: Refusal::MixedGroup });
            }
            driver.open(events, per_task)
        })
    }

    /// Reads an event's count, with one RDPMC and no lock. It may be called from an NMI or an
    /// overflow callback. Only precise events, and those from PERF_METRICS, need the gate.
    pub fn read(&self, id: EventId) -> Result<Count, Error> {
        let hardware = &self.installed()?.hardware;
        let posting = posting::find(&self.postings, id).ok_or(Error::NotOpen)?;
        match posting.read(id, hardware) {
            Reading::Done(count) => Ok(count),
            Reading::Aging(count) => Ok(self.totals(id).map_or(count, |totals| totals.count)),
            Reading::NeedsGate => Ok(self.totals(id)?.count),
            Reading::Busy => Err(Error::Busy),
            Reading::Gone => Err(Error::NotOpen),
        }
    }

    /// Reads an event's count, and what has become of its overflows.
    pub fn totals(&self, id: EventId) -> Result<Totals, Error> {
        self.locked(|driver| driver.totals(id))
    }

    /// Stops an event and the rest of its group. They keep their totals, and if pinned their claim
    /// to counters.
    pub fn disable(&self, id: EventId) -> Result<(), Error> {
        self.locked(|driver| driver.set_enabled(id, false))
    }

    /// Lets a disabled event and the rest of its group go on.
    pub fn enable(&self, id: EventId) -> Result<(), Error> {
        self.locked(|driver| driver.set_enabled(id, true))
    }

    /// Closes an event, and returns its final totals. Its samples stay in the ring.
    pub fn close(&self, id: EventId) -> Result<Totals, Error> {
        self.locked(|driver| driver.close(id))
    }

    /// Whether the counters stand still in system-management mode. If not, see
    /// [`Options::exclude_smm`](crate::Options::exclude_smm) for what a count means.
    pub fn excludes_smm(&self) -> Result<bool, Error> {
        self.locked(|driver| Ok(driver.bank.freezes_in_smm()))
    }

    /// The counter that an event is on now, if any. It may move whenever the set of running events
    /// changes.
    pub fn counter(&self, id: EventId) -> Result<Option<Counter>, Error> {
        self.locked(|driver| {
            driver
                .slots
                .iter()
                .find(|slot| slot.id == id)
                .map(|slot| slot.counter())
                .ok_or(Error::NotOpen)
        })
    }

    /// Whether the handler has settled an overflow of an event.
    pub(crate) fn has_overflowed(&self, id: EventId) -> bool {
        let has =
            |slot: &slot::Slot| slot.id == id && slot.sampler.has_overflowed(slot.event.sampling);
        self.locked(|driver| Ok(driver.slots.iter().any(has))) == Ok(true)
    }

    /// Lets events that share counters take turns, ends throttles whose time is up, adjusts periods,
    /// and lets a stream that was full go on. Call it from a timer, every few milliseconds. With
    /// nothing to do it touches no MSR.
    pub fn tick(&self) -> Result<(), Error> {
        self.locked(|driver| {
            driver.tick();
            Ok(())
        })
    }
}

impl<H: Hardware> Driver<'_, H> {
    pub(super) fn open(&mut self, events: &[Event], per_task: bool) -> Result<Group, Error> {
        let task = if per_task { Some(self.task_with_room_for(events.len())?) } else { None };
        let group = admit(self.slots, &[], events, task, self.setup, self.state.lbr.claim())?;
        self.pause();
        self.carry_on(Idle::Leave);
        Ok(group)
    }

    fn totals(&mut self, id: EventId) -> Result<Totals, Error> {
        let index = position(self.slots, id).ok_or(Error::NotOpen)?;
        let slot = self.slots.get(index).ok_or(Error::NotOpen)?;
        if slot.precise_counter().is_some() {
            self.pause();
            self.evict(index);
            self.carry_on(Idle::Leave);
        } else {
            let needs_gate = slot.needs_gate();
            self.advance_clocks();
            let must_stop = needs_gate || self.now > self.wrap_deadline();
            if must_stop {
                self.pause();
            }
            self.collect(index);
            self.check_for_smi();
            self.post(index);
            if must_stop {
                self.bank.start();
            }
        }
        self.slots.get(index).map(|slot| slot.totals()).ok_or(Error::NotOpen)
    }

    fn set_enabled(&mut self, id: EventId, enabled: bool) -> Result<(), Error> {
        // First of all, so that a measurement includes little of the driver.
        self.pause();
        let group = self.slots.iter().find(|slot| slot.id == id).map(|slot| slot.group);
        for slot in self.slots.iter_mut().filter(|slot| Some(slot.group) == group) {
            slot.enabled = enabled;
        }
        self.carry_on(Idle::Leave);
        group.map(drop).ok_or(Error::NotOpen)
    }

    pub(super) fn close(&mut self, id: EventId) -> Result<Totals, Error> {
        let index = position(self.slots, id).ok_or(Error::NotOpen)?;
        self.pause();
        if self.slots.get(index).is_some_and(|slot| matches!(slot.source(), Source::Metric(_))) {
            // It has no counter, so evicting it collects nothing.
            self.collect(index);
        }
        self.evict(index);
        let closed = self.remove(index);
        slot::orphan_metrics(self.slots, closed.as_ref());
        self.carry_on(Idle::Clear);
        closed.map(slot::Slot::into_totals).ok_or(Error::NotOpen)
    }

    fn tick(&mut self) {
        self.commit_trace_unit();
        self.advance_clocks();
        if self.now > self.wrap_deadline() {
            self.pause();
            self.bank.start();
        }
        let overdue = those(self.slots, |slot| {
            slot.place.is_some()
                && slot.sampler.is_overdue(slot.event.sampling, &slot.count, self.now, self.setup)
        });
        let some_wait = self.slots.iter().any(|slot| slot.takes_turns() && slot.place.is_none());
        let some_waited = core::mem::take(&mut self.state.lending.has_waiters);
        if overdue == 0 && !some_wait && !some_waited {
            return;
        }
        self.pause();
        let queue = self.slots.iter().filter(|slot| slot.takes_turns());
        let front = queue.min_by_key(|slot| Reverse(slot.queued)).map(|slot| slot.group);
        for slot in self.slots.iter_mut().filter(|slot| slot.takes_turns()) {
            slot.queued = if Some(slot.group) == front { 0 } else { slot.queued.saturating_add(1) };
        }
        for index in ones(overdue).map(|index| index as usize) {
            self.evict(index);
            if let Some(slot) = self.slots.get_mut(index) {
                slot.sampler.hurry(slot.event.sampling, &slot.count, self.setup);
            }
        }
        self.carry_on(Idle::Leave);
    }
}
