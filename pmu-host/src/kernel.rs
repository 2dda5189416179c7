//! What a kernel would do for a program. Each of its threads is a task of the driver, on the one
//! simulated processor.

use crate::outcome::{Error, Job, Outcome, SlotTotals, Total};
use crate::processor::Processor;
use crate::stack::CallStack;
use pmu_core::{Event, EventId, Task, TopDown};
use pmu_sim::{Access, Instruction, Run, Watcher};
use pmu_trace::{Record, Thread, What};
use std::collections::HashMap;
use std::ffi::OsString;
use std::io;

/// The instructions from one turn of multiplexed events to the next grow with the run: a short
/// program needs short turns, and a long one cannot afford them. Both limits are prime, so as not
/// to keep time with a loop.
const SHORTEST_TICK: u64 = 251;
const LONGEST_TICK: u64 = 100_003;
const TICKS_IN_A_RUN: u64 = 1024;

/// A thread's events.
struct Counted {
    task: Task<64>,
    ids: Vec<EventId>,
    top_down: Option<TopDown>,
    stack: CallStack,
}

pub(crate) struct Kernel<'a> {
    pub(crate) processor: &'a Processor,
    pub(crate) job: &'a Job,
    on_record: &'a mut (dyn FnMut(Record) -> io::Result<()> + Send),
    pub(crate) has_stacks: bool,
    /// The thread on the processor, with its stack kept at hand; and the others.
    thread: Thread,
    running: Option<Box<Counted>>,
    stack: CallStack,
    waiting: HashMap<u32, Box<Counted>>,
    instructions: u64,
    next_tick: u64,
    totals: Vec<Total>,
    slots: Option<SlotTotals>,
}

impl<'a> Kernel<'a> {
    pub(crate) fn new(
        processor: &'a Processor,
        job: &'a Job,
        on_record: &'a mut (dyn FnMut(Record) -> io::Result<()> + Send),
    ) -> Self {
        let events = || job.groups.iter().flatten();
        Self {
            processor,
            job,
            on_record,
            has_stacks: events().any(Event::has_stack),
            thread: Thread::default(),
            running: None,
            stack: CallStack::default(),
            waiting: HashMap::new(),
            instructions: 0,
            next_tick: SHORTEST_TICK,
            totals: vec![Total::NOTHING; events().count()],
            slots: None,
        }
    }

    /// Puts a thread on the processor. What follows is its doing.
    pub(crate) fn switch_to(&mut self, thread: Thread) -> Result<(), pmu_core::Error> {
        if self.running.is_some() && self.thread.tid == thread.tid {
            return Ok(());
        }
        let mut next = self.take_or_open(thread.tid)?;
        if let Some(previous) = self.switch_task(Some(&mut next))? {
            self.waiting.insert(self.thread.tid, previous);
        }
        self.stack = std::mem::take(&mut next.stack);
        let next = self.running.insert(next);
        self.thread = thread;
        if self.job.top_down && next.top_down.is_none() {
            next.top_down =
                Some(TopDown::open(&self.processor.driver, |event| event.user_only().per_task())?);
        }
        Ok(())
    }

    /// The running thread has started `child`.
    pub(crate) fn spawn(&mut self, child: Thread) -> Result<(), Error> {
        if self.running.is_some() && child.pid != self.thread.pid {
            let mut counted = self.take_or_open(child.tid)?;
            counted.stack = self.stack.clone();
            self.waiting.insert(child.tid, counted);
        }
        self.record(child, What::Fork(self.thread))
    }

    /// The running thread has become the first of a process with a new program.
    pub(crate) fn exec(&mut self, name: OsString) -> Result<(), Error> {
        self.stack = CallStack::default();
        self.record(Thread { tid: self.thread.pid, ..self.thread }, What::Exec(name))
    }

    /// The running thread has ended. Its counts go into the totals.
    pub(crate) fn exit(&mut self) -> Result<(), Error> {
        if let Some(counted) = self.switch_task(None)? {
            self.close(self.thread, *counted)?;
        }
        self.record(self.thread, What::Exit)
    }

    pub(crate) fn record(&mut self, thread: Thread, what: What) -> Result<(), Error> {
        (self.on_record)(self.processor.record(thread, what)).map_err(Error::Output)
    }

    /// Adds the threads that are left to the totals, and those to `outcome`.
    pub(crate) fn finish(mut self, outcome: Outcome) -> Result<Outcome, Error> {
        let running = self.switch_task(None)?;
        for counted in running.into_iter().chain(std::mem::take(&mut self.waiting).into_values()) {
            self.close(self.thread, *counted)?;
        }
        Ok(Outcome { totals: std::mem::take(&mut self.totals), top_down: self.slots, ..outcome })
    }

    /// The events of a thread that is not running. A new thread's are opened.
    fn take_or_open(&mut self, tid: u32) -> Result<Box<Counted>, pmu_core::Error> {
        if let Some(counted) = self.waiting.remove(&tid) {
            return Ok(counted);
        }
        let (mut task, mut ids) = (Task::new(tid), Vec::new());
        for group in &self.job.groups {
            ids.extend(self.processor.driver.open_for(&mut task, group)?.ids());
        }
        Ok(Box::new(Counted { task, ids, top_down: None, stack: CallStack::default() }))
    }

    /// Returns the thread that was running.
    fn switch_task(
        &mut self,
        next: Option<&mut Counted>,
    ) -> Result<Option<Box<Counted>>, pmu_core::Error> {
        let mut previous = self.running.take();
        self.processor
            .driver
            .switch(previous.as_mut().map(|it| &mut it.task), next.map(|it| &mut it.task))?;
        previous.iter_mut().for_each(|previous| previous.stack = std::mem::take(&mut self.stack));
        Ok(previous)
    }

    fn close(&mut self, thread: Thread, counted: Counted) -> Result<(), Error> {
        for (event, id) in counted.ids.iter().enumerate() {
            let totals = counted.task.totals(*id)?;
            self.totals[event].add(totals);
            if let samples @ 1.. = totals.samples.lost {
                self.record(thread, What::Lost { event, samples })?;
            }
        }
        if let Some(found) = counted
            .top_down
            .map(|analysis| analysis.read_task(&counted.task))
            .transpose()?
            .flatten()
        {
            self.slots.get_or_insert_default().add(&found);
        }
        Ok(())
    }

    /// With no skid, every sample is the running thread's, and is taken out at once.
    fn drain(&mut self) -> Result<(), Error> {
        let Some(running) = &self.running else { return Ok(()) };
        self.processor
            .drain(self.thread, &running.ids)
            .try_for_each(&mut self.on_record)
            .map_err(Error::Output)
    }
}

impl Watcher for Kernel<'_> {
    type Error = Error;

    fn patience(&self) -> u64 {
        self.next_tick - self.instructions - 1
    }

    fn quiet(&mut self, runs: &[Run<'_>], accesses: &[Access], instructions: u64) {
        self.instructions += instructions;
        if self.has_stacks {
            for run in runs {
                let (block, so_far) = (run.block(), &accesses[..run.end_of_accesses()]);
                self.stack.follow(block.branch(), block.end_ip(), so_far);
            }
        }
    }

    fn single(
        &mut self,
        instruction: &Instruction,
        following_ip: u64,
        accesses: &[Access],
        retire: impl FnOnce(),
    ) -> Result<(), Error> {
        if self.has_stacks {
            // An interrupt comes after the instruction, and so sees what it did to the stack.
            self.stack.follow(instruction.branch, following_ip, accesses);
            self.stack.lend(retire);
        } else {
            retire();
        }
        self.instructions += 1;
        if self.instructions >= self.next_tick {
            self.next_tick = self.instructions
                + ((self.instructions / TICKS_IN_A_RUN) | 1).clamp(SHORTEST_TICK, LONGEST_TICK);
            self.processor.driver.tick()?;
        }
        self.drain()
    }
}

/// Leaves the driver ready for another run, also after an error.
impl Drop for Kernel<'_> {
    fn drop(&mut self) {
        _ = self.switch_task(None);
    }
}
