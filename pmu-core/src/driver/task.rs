//! Events that follow a task.
//!
//! While a task runs, its events are in that CPU's driver. A switch moves them into the [`Task`],
//! and from there to whichever CPU runs it next, where they are encoded anew.

use super::admission::{Group, Owner, admit, resolve_all};
use super::program::Idle;
use super::slot::{self, Slot};
use super::{Driver, Pmu};
use crate::count::Totals;
use crate::error::Error;
use crate::event::Event;
use crate::event_id::EventId;
use crate::hardware::Hardware;
use crate::lbr::Call;
use core::fmt;
use heapless::{Vec, VecView};

/// The PMU state of one task, with room for `EVENTS` events. Keep it with the task's registers,
/// and give it to [`Pmu::switch`].
///
/// It keeps the innermost `CALLS` calls of an [LBR call stack](crate::BranchFilter::CALL_STACK),
/// at 16 bytes each. No core has more than 32.
///
/// ```
/// use pmu_core::{Event, Ring, Task};
///
/// # let cpu = pmu_sim::Simulator::new(pmu_sim::Machine::preset("icelake").unwrap());
/// # let pmu = std::sync::Arc::new(pmu_core::Pmu::<_>::new());
/// # cpu.connect(&pmu, |pmu, interrupt| _ = pmu.handle_pmi(interrupt.state));
/// # pmu.init(cpu.clone(), pmu_core::Options::new().pmi(pmu_core::Pmi::Nmi))?;
/// let mut task: Task = Task::new(7);
/// let event = pmu.open_for(&mut task, &[Event::INSTRUCTIONS])?.get(0).unwrap();
/// pmu.switch(None, Some(&mut task))?;
/// cpu.run(300, Ring::User);
/// pmu.switch(Some(&mut task), None)?;
/// cpu.run(1000, Ring::User);
/// assert_eq!(task.close(event)?.count.exact(), Some(300));
/// # Ok::<(), pmu_core::Error>(())
/// ```
pub struct Task<const EVENTS: usize = 4, const CALLS: usize = 0> {
    header: Header,
    slots: Vec<Slot, EVENTS>,
    calls: [Call; CALLS],
}

struct Header {
    id: u32,
    running: bool,
    user_rdpmc: bool,
}

/// A task without its size, so that a kernel has one copy of the code.
struct Parts<'a> {
    header: &'a mut Header,
    slots: &'a mut VecView<Slot>,
    calls: &'a mut [Call],
}

/// How a [`Pmu::switch`] went.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Switched {
    /// An event of the incoming task that should run, and will not on this CPU: the core lacks it,
    /// the CPU's own events hold its counters, or there is no room for it. Its time shows that.
    pub stranded: Option<EventId>,
}

/// The task that a CPU is running.
#[derive(Clone, Copy)]
#[repr(u8)]
pub(super) enum Current {
    None = 0,
    Task {
        owner: Owner,
        /// How many of its events the task can take back.
        capacity: usize,
        /// Whether user code could read counters before any task came in.
        user_rdpmc_outside: bool,
    },
}

impl<const EVENTS: usize, const CALLS: usize> Task<EVENTS, CALLS> {
    /// A task with no events. Its samples carry `id`, which no other live task may have.
    pub const fn new(id: u32) -> Self {
        let header = Header { id, running: false, user_rdpmc: false };
        Self { header, slots: Vec::new(), calls: [[0; 2]; CALLS] }
    }

    /// The number that it was given.
    pub const fn id(&self) -> u32 {
        self.header.id
    }

    /// An event's totals, while the task is switched out. While it runs, ask its CPU.
    pub fn totals(&self, id: EventId) -> Result<Totals, Error> {
        self.slots.iter().find(|slot| slot.id == id).map(Slot::totals).ok_or(Error::NotOpen)
    }

    /// Closes an event, while the task is switched out. While it runs, ask its CPU.
    pub fn close(&mut self, id: EventId) -> Result<Totals, Error> {
        let index = slot::position(&self.slots, id).ok_or(Error::NotOpen)?;
        let closed = slot::remove(&mut self.slots, index);
        slot::orphan_metrics(&mut self.slots, closed.as_ref());
        closed.map(Slot::into_totals).ok_or(Error::NotOpen)
    }

    fn parts(&mut self) -> Parts<'_> {
        Parts { header: &mut self.header, slots: &mut self.slots, calls: &mut self.calls }
    }
}

impl Parts<'_> {
    fn owner(&self) -> Owner {
        Owner { id: self.header.id, keeps_calls: !self.calls.is_empty() }
    }
}

impl<H: Hardware, const EVENTS: usize, const SAMPLES: usize> Pmu<H, EVENTS, SAMPLES> {
    /// Saves the events of the task that leaves this CPU, and restores those of the one that comes.
    /// `None` stands for code with no [`Task`]. If neither has events, no MSR is touched,
    /// unless the CPU's own have PEBS records waiting or sample branches. Call it before the page
    /// tables change.
    ///
    /// The CPU needs room for its own events and the incoming task's together. Those that find none
    /// stay in the [`Task`]. The only errors are mistakes of the caller's.
    pub fn switch<const N: usize, const CALLS: usize>(
        &self,
        mut from: Option<&mut Task<N, CALLS>>,
        mut to: Option<&mut Task<N, CALLS>>,
    ) -> Result<Switched, Error> {
        self.locked(|driver| {
            driver.switch(from.as_deref_mut().map(Task::parts), to.as_deref_mut().map(Task::parts))
        })
    }

    /// Closes the events of the task that is running, and goes on with no task. It is for a task
    /// that ends, or whose [`Task`] was dropped while it ran.
    pub fn discard_task(&self) -> Result<(), Error> {
        self.locked(|driver| {
            let Current::Task { user_rdpmc_outside, .. } = driver.state.current else {
                return Err(Error::NoTask);
            };
            driver.pause();
            while driver.take_task_event().is_some() {}
            driver.state.current = Current::None;
            driver.carry_on_with_grant(user_rdpmc_outside);
            Ok(())
        })
    }

    /// Opens a group of events for a task that is switched out, or running on this CPU.
    ///
    /// On a hybrid part, a named event that this core lacks is accepted: it runs while the task is
    /// on a core that has it.
    pub fn open_for<const N: usize, const CALLS: usize>(
        &self,
        task: &mut Task<N, CALLS>,
        events: &[Event],
    ) -> Result<Group, Error> {
        self.locked(|driver| driver.open_for(task.parts(), events))
    }

    /// Lets user code run RDPMC, or stops it. The grant belongs to the task that is running, if
    /// there is one, and is switched with it.
    ///
    /// Idle counters are zeroed first. Those that count for the whole CPU can be read too, so grant
    /// this only to code that may know them.
    ///
    /// It writes CR4.PCE. A kernel that keeps a copy of CR4, as in a VMCS, must keep that bit in step.
    pub fn allow_user_rdpmc(&self, allowed: bool) -> Result<(), Error> {
        self.locked(|driver| {
            driver.pause();
            driver.carry_on_with_grant(allowed);
            Ok(())
        })
    }
}

impl<H: Hardware> Driver<'_, H> {
    fn switch(
        &mut self,
        mut from: Option<Parts<'_>>,
        mut to: Option<Parts<'_>>,
    ) -> Result<Switched, Error> {
        let outside = match (self.state.current, &from) {
            _ if to.as_ref().is_some_and(|to| to.header.running) => return Err(Error::WrongTask),
            (Current::None, None) => self.state.user_rdpmc,
            (Current::Task { owner, user_rdpmc_outside, .. }, Some(from))
                if from.header.running && from.header.id == owner.id =>
            {
                user_rdpmc_outside
            }
            _ => return Err(Error::WrongTask),
        };
        let grant = to.as_ref().map_or(outside, |to| to.header.user_rdpmc);
        let has_events =
            |task: &Option<Parts<'_>>| task.as_ref().is_some_and(|task| !task.slots.is_empty());
        let busy = self.task_events() != 0
            || has_events(&from)
            || has_events(&to)
            || grant != self.state.user_rdpmc
            // Neither a record nor a branch says which task it comes from.
            || self.state.pebs.has_records()
            || self.state.lbr.is_per_task();
        if busy {
            self.pause();
        }
        if let Some(from) = &mut from {
            self.switch_out(from);
        }
        self.state.current = Current::None;
        let without_room = to.as_mut().and_then(|to| self.switch_in(to, outside));
        let [leaving, coming] = [from, to].map(|task| task.map(|it| it.calls).unwrap_or_default());
        if let Some(lbr) = self.units.lbr.get().filter(|_| busy) {
            (lbr.switch)(self, leaving, coming);
        }
        // From here on, the saved stack is out of date.
        coming.iter_mut().take(1).for_each(|innermost| *innermost = Call::default());
        if busy {
            self.carry_on_with_grant(grant);
        }
        let is_stranded = |slot: &&Slot| {
            let can_wait = slot.takes_turns() || slot.is_on_hold && slot.needs.is_some();
            slot.task.is_some() && slot.active && slot.place.is_none() && !can_wait
        };
        Ok(Switched {
            stranded: without_room.or(self.slots.iter().find(is_stranded).map(|slot| slot.id)),
        })
    }

    fn switch_out(&mut self, task: &mut Parts<'_>) {
        while let Some(slot) = self.take_task_event() {
            // `task_with_room_for` keeps a running task's events within its capacity.
            _ = task.slots.push(slot);
        }
        for slot in task.slots.iter_mut() {
            slot.advance(self.now);
            slot.active = false;
        }
        (task.header.running, task.header.user_rdpmc) = (false, self.state.user_rdpmc);
    }

    fn take_task_event(&mut self) -> Option<Slot> {
        let index = self.slots.iter().position(|slot| slot.task.is_some())?;
        self.evict(index);
        self.remove(index)
    }

    /// Returns an event for which there is no room. Then they all stay in the task, and miss time.
    fn switch_in(&mut self, task: &mut Parts<'_>, user_rdpmc_outside: bool) -> Option<EventId> {
        if self.check_room(task.slots.len()).is_ok() {
            resolve_all(task.slots, self.setup);
            task.slots.iter().for_each(|slot| _ = self.slots.push(*slot));
            task.slots.clear();
        }
        for slot in task.slots.iter_mut() {
            (slot.active, slot.since) = (slot.enabled, self.now);
            // The task has no clock, and must not call its count exact meanwhile.
            slot.advance(self.now.saturating_add(1));
            // No time will show what one that counts only guests misses.
            slot.count.has_gaps |= slot.enabled && slot.is_on_hold;
        }
        task.header.running = true;
        let capacity = task.slots.capacity().saturating_sub(task.slots.len());
        self.state.current = Current::Task { owner: task.owner(), capacity, user_rdpmc_outside };
        task.slots.first().map(|slot| slot.id)
    }

    /// Ends a pause. The grant follows the wiping of idle counters.
    fn carry_on_with_grant(&mut self, allowed: bool) {
        let changed = core::mem::replace(&mut self.state.user_rdpmc, allowed) != allowed;
        self.carry_on(Idle::Leave);
        if changed {
            self.bank.hardware.allow_user_rdpmc(allowed);
        }
    }

    fn open_for(&mut self, task: Parts<'_>, events: &[Event]) -> Result<Group, Error> {
        match self.state.current {
            _ if !task.header.running => {
                self.check_room(task.slots.len().saturating_add(events.len()))?;
                // Its earlier events may have been encoded for another core.
                resolve_all(task.slots, self.setup);
                let (owner, lbr) = (Some(task.owner()), self.state.lbr.claim());
                admit(task.slots, self.slots, events, owner, self.setup, lbr)
            }
            Current::Task { owner, .. } if owner.id == task.header.id => self.open(events, true),
            _ => Err(Error::WrongTask),
        }
    }

    fn task_events(&self) -> usize {
        slot::those(self.slots, |slot| slot.task.is_some()).count_ones() as usize
    }

    /// Checks that a task with so many events would fit beside the CPU's own.
    fn check_room(&self, task_events: usize) -> Result<(), Error> {
        let cpu_wide = self.slots.len().saturating_sub(self.task_events());
        let capacity = self.slots.capacity();
        if cpu_wide.saturating_add(task_events) > capacity {
            return Err(Error::TooManyEvents { capacity });
        }
        Ok(())
    }

    /// The running task, if it could be switched out with `more` events.
    pub(super) fn task_with_room_for(&self, more: usize) -> Result<Owner, Error> {
        let Current::Task { owner, capacity, .. } = self.state.current else {
            return Err(Error::NoTask);
        };
        let open = self.task_events();
        if open.saturating_add(more) > capacity {
            return Err(Error::TooManyEvents { capacity });
        }
        Ok(owner)
    }
}

impl<const EVENTS: usize, const CALLS: usize> fmt::Debug for Task<EVENTS, CALLS> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Task")
            .field("id", &self.header.id)
            .field("is_running", &self.header.running)
            .finish_non_exhaustive()
    }
}
