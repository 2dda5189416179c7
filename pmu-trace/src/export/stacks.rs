//! The distinct call stacks of a recording.

use crate::description::Description;
use crate::record::{Record, What};
use crate::symbols::{FunctionId, Location, Symbolizer};
use foldhash::HashMap;
use foldhash::fast::RandomState;
use indexmap::{IndexMap, IndexSet};
use std::sync::Arc;

/// What tells two frames apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Detail {
    /// Their functions.
    Functions,
    /// Their functions and source lines.
    Lines,
    /// Their addresses.
    Addresses,
}

impl Detail {
    /// Which function each frame of a location is and what to call it, outermost first.
    pub(super) fn frames(self, location: &Location) -> Vec<(FunctionId, String)> {
        let names = location.frames.iter().map(|frame| match frame.line() {
            Some(line) if self != Self::Functions => format!("{} ({line})", frame.function),
            _ => frame.function.to_string(),
        });
        location.ids.iter().copied().zip(names).rev().collect()
    }
}

/// Adds up samples by their call stacks, so that memory grows only with the distinct ones.
///
/// ```
/// use pmu_trace::export::{Detail, Stacks};
/// use pmu_trace::{Recording, Symbolizer};
///
/// # let directory = pmu_trace::internal::example()?;
/// # let path = directory.path().join("perf.data");
/// let mut recording = Recording::open(&path)?;
/// let (mut symbolizer, mut stacks) = (Symbolizer::default(), Stacks::new(Detail::Functions));
/// while let Some(record) = recording.next().transpose()? {
///     symbolizer.add(&record);
///     stacks.add(&mut symbolizer, recording.description(), &record);
/// }
///
/// let (mut folded, mut svg) = (Vec::new(), Vec::new());
/// stacks.write_folded(&symbolizer, 0, &mut folded)?;
/// assert_eq!(folded, b"program;0x1000 300\nprogram;0x1006 100\n");
/// stacks.write_flame_graph(&symbolizer, recording.description(), 0, &mut svg)?;
/// assert!(svg.starts_with(b"<?xml"));
/// # Ok::<(), pmu_trace::ReadError>(())
/// ```
#[doc(alias("flamegraph", "folded", "pprof"))]
pub struct Stacks {
    pub(super) detail: Detail,
    /// By the event, the position in `threads`, and the locations, innermost first.
    pub(super) sums: IndexMap<Box<[u32]>, Sums, RandomState>,
    pub(super) threads: IndexSet<Arc<str>, RandomState>,
    /// The times of the first sample and the last.
    pub(super) span: Option<(u64, u64)>,
    /// For each location, the first that has the same frames.
    stand_ins: Vec<Option<u32>>,
    by_frames: HashMap<Vec<(FunctionId, String)>, u32>,
    // Kept from one sample to the next, so that it needs no allocation.
    key: Vec<u32>,
    stack: Vec<u32>,
}

#[derive(Default)]
pub(super) struct Sums {
    pub(super) samples: u64,
    pub(super) periods: u64,
}

/// One entry of [`Stacks`].
pub(super) struct Stack<'a> {
    pub(super) event: usize,
    pub(super) thread: &'a str,
    pub(super) locations: &'a [u32],
    pub(super) sums: &'a Sums,
}

impl std::fmt::Debug for Stacks {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Stacks").field("detail", &self.detail).finish_non_exhaustive()
    }
}

impl Stacks {
    /// With none yet.
    pub fn new(detail: Detail) -> Self {
        let (sums, threads, stand_ins, by_frames, key, stack) = Default::default();
        Self { detail, sums, threads, span: None, stand_ins, by_frames, key, stack }
    }

    /// Takes the next record. The symbolizer must be the same each time, and have had the record.
    pub fn add(&mut self, symbolizer: &mut Symbolizer, description: &Description, record: &Record) {
        let &Record { time, thread, what: What::Sample(ref sample) } = record else { return };
        let Some(event) = description.events.get(sample.event) else { return };
        let (first, last) = self.span.unwrap_or((time, time));
        self.span = Some((first.min(time), last.max(time)));
        symbolizer.stack(thread, sample, event, &mut self.stack);
        let (name, _) = self.threads.insert_full(symbolizer.thread_name(thread));
        self.key.clear();
        self.key.extend([sample.event as u32, name as u32]);
        for at in 0..self.stack.len() {
            let location = self.stand_in(symbolizer, self.stack[at]);
            self.key.push(location);
        }
        let sums = match self.sums.get_index_of(&*self.key) {
            Some(index) => &mut self.sums[index],
            None => self.sums.entry(self.key[..].into()).or_default(),
        };
        sums.samples += 1;
        sums.periods = sums.periods.saturating_add(sample.period);
    }

    fn stand_in(&mut self, symbolizer: &Symbolizer, index: u32) -> u32 {
        if self.detail == Detail::Addresses {
            return index;
        }
        self.stand_ins.resize(self.stand_ins.len().max(index as usize + 1), None);
        *self.stand_ins[index as usize].get_or_insert_with(|| {
            *self.by_frames.entry(self.detail.frames(symbolizer.location(index))).or_insert(index)
        })
    }

    pub(super) fn all(&self) -> impl Iterator<Item = Stack<'_>> {
        self.sums.iter().map(|(key, sums)| Stack {
            event: key[0] as usize,
            thread: &self.threads[key[1] as usize],
            locations: &key[2..],
            sums,
        })
    }
}
