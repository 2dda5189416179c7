//! The second pass over a log, which gives its samples and traces.

use super::frames::Frames;
use super::payload::{Payload, flags, kind};
use super::plan::{Plan, plan};
use super::sequence::Sequence;
use super::survey::survey;
use crate::description::Description;
use crate::error::ReadError;
use crate::format_reader::FormatReader;
use crate::input::Input;
use crate::record::{Record, Thread, What};
use crate::symbols::Elf;
use crate::trace::{CodeBytes, CodeVersion, TraceChunk, TracePlace};
use foldhash::HashMap;
use std::collections::VecDeque;
use std::path::PathBuf;

/// Above the numbers of the boots, which are those of their processes.
const FIRST_TID: u32 = 10_000;

pub(crate) struct Reader {
    sequence: Sequence,
    description: Description,
    plans: Vec<Option<Plan>>,
    threads: Threads,
    /// The records that had a right checksum, and made no sense.
    senseless: u64,
    /// Whether a boot has no last record. None once that has been told.
    is_cut: Option<bool>,
}

#[derive(Default)]
struct Threads {
    /// By process and by what runs.
    tids: HashMap<(u32, Runner), u32>,
    /// Where each thread's trace has got to.
    positions: HashMap<u32, u64>,
    ready: VecDeque<Record>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Runner {
    Cpu(u64),
    Task(u64),
}

impl Reader {
    pub(crate) fn new(
        input: Input,
        kernels: &[PathBuf],
        progress: &mut dyn FnMut(u64, Option<u64>),
    ) -> Result<Self, ReadError> {
        let mut first = Sequence::new(Frames::new(input));
        let boots = survey(&mut first, progress)?;
        let is_cut = Some(boots.iter().any(|boot| !boot.has_end));
        let open = |path: &PathBuf| {
            Elf::open(path).map_err(|source| ReadError::Elf { path: path.clone(), source })
        };
        let (description, plans) =
            plan(boots, &kernels.iter().map(open).collect::<Result<Vec<_>, _>>()?)?;
        let sequence = Sequence::new(Frames::new(first.frames.input.again()?));
        Ok(Self { sequence, description, plans, threads: Threads::default(), senseless: 0, is_cut })
    }

    /// Takes one record of the log, and says whether there was one.
    fn step(&mut self) -> Result<bool, ReadError> {
        let Some((boot, kind, fields)) = self.sequence.next()? else { return Ok(false) };
        if let Some(Some(plan)) = self.plans.get_mut(boot) {
            let (time, thread) = (plan.time_base.zero, Thread { pid: plan.pid, tid: plan.pid });
            self.threads.ready.extend(plan.opening.drain(..).map(|what| Record {
                time,
                thread,
                what,
            }));
            let has_trace = self.description.trace.is_some();
            self.senseless += u64::from(self.threads.add(plan, kind, fields, has_trace).is_none());
        }
        Ok(true)
    }

    fn lost(&self) -> u64 {
        self.sequence.lost.saturating_add(self.senseless + self.sequence.frames.spoilt)
    }
}

impl Threads {
    fn add(
        &mut self,
        plan: &Plan,
        kind: u64,
        mut fields: Payload<'_>,
        has_trace: bool,
    ) -> Option<()> {
        let (time, thread, what) = match kind {
            kind::SAMPLE => {
                let ([cpu, event, ticks], (mut sample, task)) =
                    (fields.numbers()?, fields.sample()?);
                (sample.event, sample.cpu) = (*plan.events.get(&event)?, Some(cpu as u32));
                let thread = self.thread(plan, task.map_or(Runner::Cpu(cpu), Runner::Task));
                (plan.time_base.nanoseconds(ticks), thread, What::Sample(sample))
            }
            kind::TRACE_BYTES if has_trace => {
                let ([cpu, position, word], bytes) = (fields.numbers()?, fields.bytes()?.to_vec());
                let (thread, start) =
                    (self.thread(plan, Runner::Cpu(cpu)), TracePlace { cpu: None, position });
                let reached =
                    self.positions.insert(thread.tid, position.checked_add(bytes.len() as u64)?);
                if flags(word) == [true] || reached.is_some_and(|reached| reached < position) {
                    self.ready.push_back(Record {
                        time: plan.time_base.zero,
                        thread,
                        what: What::TraceLoss(start),
                    });
                }
                (0, thread, What::Trace(TraceChunk { start, bytes }))
            }
            kind::CODE if has_trace => {
                let [cpu, word, position, address, length] = fields.numbers()?;
                let [holds_on, is_lost] = flags(word);
                let positions = if holds_on { position..u64::MAX } else { 0..position };
                let bytes = if is_lost {
                    CodeBytes::Lost(length)
                } else {
                    CodeBytes::Kept(fields.take(length)?.to_vec())
                };
                let what = What::Code(CodeVersion { cpu: None, positions, address, bytes });
                (plan.time_base.zero, self.thread(plan, Runner::Cpu(cpu)), what)
            }
            _ => return Some(()),
        };
        self.ready.push_back(Record { time, thread, what });
        Some(())
    }

    fn thread(&mut self, &Plan { pid, time_base, .. }: &Plan, runner: Runner) -> Thread {
        let new = Thread { pid, tid: FIRST_TID.wrapping_add(self.tids.len() as u32) };
        let tid = *self.tids.entry((pid, runner)).or_insert_with(|| {
            let what = What::Fork(Thread { pid, tid: pid });
            self.ready.push_back(Record { time: time_base.zero, thread: new, what });
            new.tid
        });
        Thread { pid, tid }
    }
}

impl Iterator for Reader {
    type Item = Result<Record, ReadError>;

    fn next(&mut self) -> Option<Self::Item> {
        loop {
            if let Some(record) = self.threads.ready.pop_front() {
                return Some(Ok(record));
            }
            self.is_cut?;
            let stepped = self.step();
            if !matches!(stepped, Ok(true)) {
                let (is_cut, lost) = (self.is_cut.take()?, self.lost());
                let incomplete =
                    (is_cut || lost > 0).then_some(ReadError::Incomplete { lost, is_cut });
                return stepped.err().or(incomplete).map(Err);
            }
        }
    }
}

impl FormatReader for Reader {
    fn description(&self) -> &Description {
        &self.description
    }

    fn keep_order(self: Box<Self>) -> Box<dyn FormatReader> {
        self
    }

    fn progress(&self) -> (u64, Option<u64>) {
        self.sequence.frames.input.progress()
    }
}
