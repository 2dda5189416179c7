//! What Linux would do with the PMU for a program.
//!
//! Each thread of the program is a task of the driver. The threads take turns on one simulated CPU,
//! and the [`Kernel`] turns what the driver produces into the records of a recording.

pub(crate) mod hooks;
mod memory;
mod needs;
mod pages;
mod processor;
mod space;
mod stack;
mod timer;
mod tracing;

pub(crate) use needs::Needs;
pub use processor::Driver;
pub(crate) use processor::Processor;
pub(crate) use space::open_regular;

use crate::cpu::{Cpu, Supplies};
use crate::job::{Error, Job, Outcome};
use hooks::{Context, as_current};
use pmu_core::{Breakdown, Details, EventId, Task, TopDown, Totals};
use pmu_trace::{Record, Thread, What};
use std::collections::HashMap;
use std::ffi::OsString;
use std::io;
use std::sync::{Arc, Mutex};
use timer::Timer;
use tracing::ThreadTrace;

/// What a source feeds while it runs a program. The kernel is the observer of the CPU's calls.
pub(crate) struct System<'a> {
    pub(crate) cpu: Cpu,
    pub(crate) kernel: Kernel<'a>,
}

impl<'a> System<'a> {
    pub(crate) fn new(kernel: Kernel<'a>, supplies: Supplies) -> Self {
        let cpu = Cpu::new(&kernel.processor.simulator, supplies, kernel.needs.modelling);
        Self { cpu, kernel }
    }
}

/// A thread's events and its trace.
struct Counted {
    /// The task has room for the deepest LBR call stack.
    task: Task<64, 32>,
    ids: Vec<EventId>,
    top_down: Option<TopDown>,
    trace: Option<ThreadTrace>,
}

/// A thread that is not on the processor.
type Parked = (Box<Counted>, Box<Context>);

pub(crate) struct Kernel<'a> {
    processor: &'a Processor,
    pub(crate) needs: Needs,
    job: &'a Job,
    on_record: &'a mut (dyn FnMut(Record) -> io::Result<()> + Send),
    /// The running thread is kept in two parts, since the hooks borrow its `context` while the driver has
    /// its task.
    running: Option<Box<Counted>>,
    context: Option<Box<Context>>,
    /// The other threads, by their ids.
    waiting: HashMap<u32, Parked>,
    timer: Timer,
    /// A buffer for the details of the sample that is being read.
    details: Details,
    totals: Vec<Totals>,
    slots: Option<Breakdown>,
}

impl<'a> Kernel<'a> {
    pub(crate) fn new(
        processor: &'a Processor,
        job: &'a Job,
        on_record: &'a mut (dyn FnMut(Record) -> io::Result<()> + Send),
    ) -> Result<Self, pmu_core::Error> {
        let needs = Needs::of(job, processor);
        if needs.pebs {
            processor.enable_pebs()?;
        }
        if needs.lbr {
            processor.driver.enable_lbr()?;
        }
        Ok(Self {
            processor,
            needs,
            job,
            on_record,
            running: None,
            context: None,
            waiting: HashMap::new(),
            timer: Timer::default(),
            details: Details::new(),
            totals: vec![Totals::default(); job.groups.iter().flatten().count()],
            slots: None,
        })
    }

    /// Switches to a thread. The instructions and the calls that follow are attributed to it.
    pub(crate) fn switch_to(&mut self, thread: Thread) -> Result<(), Error> {
        if self.context.as_ref().is_some_and(|context| context.thread.tid == thread.tid) {
            return Ok(());
        }
        let (mut next, context) = match self.waiting.remove(&thread.tid) {
            Some(found) => found,
            None => self.open(thread)?,
        };
        if let Some(previous) = self.switch_task(Some(&mut next))? {
            self.waiting.insert(previous.1.thread.tid, previous);
        }
        self.context = Some(context);
        let (next, driver) = (self.running.insert(next), &self.processor.driver);
        if self.job.top_down && next.top_down.is_none() {
            next.top_down = Some(TopDown::open(driver, |event| event.user_only().per_task())?);
        }
        if next.trace.is_none()
            && let Some(config) = self.job.trace
        {
            next.trace = Some(ThreadTrace::new(self.processor, config)?);
        }
        Ok(next.trace.as_mut().map_or(Ok(()), |trace| driver.swap_trace(&mut trace.parked))?)
    }

    /// The running thread has started `child`.
    pub(crate) fn spawn(&mut self, child: Thread) -> Result<(), Error> {
        let parent = self.thread();
        if !self.waiting.contains_key(&child.tid) {
            let (counted, mut context) = self.open(child)?;
            if child.pid != parent.pid
                && let Some(forker) = &self.context
            {
                context.stack = forker.stack.clone();
                *context.space() = forker.space().forked();
            }
            self.waiting.insert(child.tid, (counted, context));
        }
        self.record(child, What::Fork(parent))
    }

    /// The running thread has become the first of a process with a new program.
    pub(crate) fn exec(&mut self, name: OsString) -> Result<(), Error> {
        self.before_unmap()?;
        self.pause_trace()?;
        if let Some(context) = &mut self.context {
            (context.stack, context.space) = Default::default();
        }
        self.trace().into_iter().for_each(ThreadTrace::outdate_code);
        let pid = self.thread().pid;
        self.record(Thread { pid, tid: pid }, What::Exec(name))
    }

    /// The running thread has ended. Its counts go into the totals.
    pub(crate) fn exit(&mut self) -> Result<(), Error> {
        let Some((counted, context)) = self.switch_task(None)? else { return Ok(()) };
        self.close(context.thread, *counted)?;
        self.record(context.thread, What::Exit)
    }

    /// Adds the counts of the remaining threads to the totals, and puts the totals in `outcome`.
    pub(crate) fn finish(mut self, outcome: Outcome) -> Result<Outcome, Error> {
        let running = self.switch_task(None)?;
        for (counted, context) in
            running.into_iter().chain(std::mem::take(&mut self.waiting).into_values())
        {
            self.close(context.thread, *counted)?;
        }
        Ok(Outcome { totals: std::mem::take(&mut self.totals), top_down: self.slots, ..outcome })
    }

    fn thread(&self) -> Thread {
        self.context.as_ref().map_or(Thread::default(), |context| context.thread)
    }

    fn trace(&mut self) -> Option<&mut ThreadTrace> {
        self.running.as_mut()?.trace.as_mut()
    }

    fn record(&mut self, thread: Thread, what: What) -> Result<(), Error> {
        (self.on_record)(self.processor.record(thread, what)).map_err(Error::Output)
    }

    /// Opens a new thread's events.
    fn open(&self, thread: Thread) -> Result<Parked, pmu_core::Error> {
        let (mut task, mut ids) = (Task::new(thread.tid), Vec::new());
        for group in &self.job.groups {
            ids.extend(self.processor.driver.open_for(&mut task, group)?.ids());
        }
        let mut others = self.context.iter().chain(self.waiting.values().map(|(_, it)| it));
        let sibling = others.find(|other| other.thread.pid == thread.pid);
        let space = sibling.map_or_else(Arc::<Mutex<_>>::default, |it| it.space.clone());
        let counted = Counted { task, ids, top_down: None, trace: None };
        Ok((Box::new(counted), Box::new(Context { thread, stack: Default::default(), space })))
    }

    /// Returns the thread that was running, with all of its samples and its trace taken out.
    fn switch_task(&mut self, next: Option<&mut Counted>) -> Result<Option<Parked>, Error> {
        let driver = &self.processor.driver;
        let parked = self.trace().map_or(Ok(()), |trace| driver.swap_trace(&mut trace.parked));
        let (leaving, coming) =
            (self.running.as_mut().map(|it| &mut it.task), next.map(|it| &mut it.task));
        let switched = as_current(&mut self.context, || driver.switch(leaving, coming));
        let drained = self.drain();
        let previous = self.running.take().zip(self.context.take());
        parked.and(switched)?;
        drained.map(|()| previous)
    }

    fn close(&mut self, thread: Thread, counted: Counted) -> Result<(), Error> {
        for (event, id) in counted.ids.iter().enumerate() {
            let totals = counted.task.totals(*id)?;
            self.totals[event] += totals;
            if let samples @ 1.. = totals.samples.lost {
                self.record(thread, What::Lost { event, samples })?;
            }
        }
        let analysis = counted.top_down.map(|analysis| analysis.read_task(&counted.task));
        if let Some(found) = analysis.transpose()?.flatten() {
            match &mut self.slots {
                Some(sum) => *sum += found,
                none => *none = Some(found),
            }
        }
        counted.trace.into_iter().for_each(|trace| self.processor.recycle(trace.memory));
        Ok(())
    }

    /// Writes the samples and the trace that the driver has ready. Every switch does that before it
    /// ends, so they all belong to the running thread.
    fn drain(&mut self) -> Result<(), Error> {
        let (Some(running), Some(context)) = (&mut self.running, &self.context) else {
            return Ok(());
        };
        let (processor, thread) = (self.processor, context.thread);
        let mut emit = |record| (self.on_record)(record).map_err(Error::Output);
        while let Some(record) = processor.next_sample(thread, &running.ids, &mut self.details) {
            if let What::Sample(sample) = &record.what
                && sample.address != 0
                && let Some(mapping) = context.space().map_data(thread.tid, sample.address)
            {
                emit(Record::new(record.time, thread, What::MapData(mapping)))?;
            }
            emit(record)?;
        }
        while let Some(mut parts) = running.trace.as_mut().and_then(ThreadTrace::read) {
            parts.try_for_each(|what| emit(processor.record(thread, what)))?;
        }
        Ok(())
    }
}

/// Leaves the driver ready for another run, also after an error.
impl Drop for Kernel<'_> {
    fn drop(&mut self) {
        let running = self.switch_task(None).ok().flatten();
        let left = running.into_iter().chain(self.waiting.drain().map(|(_, thread)| thread));
        left.filter_map(|(it, _)| it.trace).for_each(|trace| self.processor.recycle(trace.memory));
        self.processor.driver.drain().for_each(drop);
    }
}
