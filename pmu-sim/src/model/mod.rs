//! A small model of a core: its caches, TLBs and branch predictors, and the time that they cost.
//!
//! Nothing that the PMU does changes the model. So the model runs ahead through a whole batch of
//! blocks, and notes what went wrong where. Any part of the batch can then be accounted for exactly.
//! A batch leaves the model in the same state as its instructions would, one by one.

mod cache;
mod first_level;
mod memory;
mod mishap;
mod predictor;
mod timing;

pub(crate) use mishap::{Mishap, Place, Translator};

use crate::access::Access;
use crate::block::{Counts, Run};
use crate::instruction::{Branch, Instruction};
use crate::machine::Caches;
use crate::machine::designs::Design;
use crate::tally::{Source, Tally};
use alloc::boxed::Box;
use core::ops::Range;
use memory::Memory;
use mishap::Losses;
use predictor::{Predictor, Transfer};
use timing::Timing;

/// The most runs in a batch. With many more, what is made of them would leave the host's first cache.
pub(crate) const BATCH: usize = 1024;
const _: () = assert!(BATCH <= Counts::MOST_BLOCKS);

/// How much of a core a `Pipeline` models.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Modelling {
    /// Each instruction takes one cycle, and nothing misses or is mispredicted.
    Nothing,
    /// The branch predictor alone, which needs no accesses to memory. It costs no cycles.
    Branches,
    /// The predictor, the caches and TLBs, and the time that they cost.
    Everything,
}

pub(crate) struct Model {
    predictor: Option<Box<Predictor>>,
    memory: Option<Memory>,
    timing: Timing,
    /// The numbers of the batch's runs whose branch was mispredicted, and how many they are.
    mispredicted: Box<[u16; BATCH]>,
    mispredictions: usize,
    /// What has gone wrong for no retired instruction, and is counted with the next.
    owed: Losses,
}

/// What some code takes of a [`Room`](crate::tally::Room), beyond its instructions.
#[derive(Clone, Copy, Default)]
pub(crate) struct Cost {
    pub(crate) slots: u64,
    pub(crate) mishaps: u64,
}

impl Model {
    pub(crate) fn new(design: Design, caches: &Caches, modelling: Modelling) -> Self {
        Self {
            predictor: (modelling >= Modelling::Branches).then(|| Predictor::new(design)),
            memory: (modelling == Modelling::Everything).then(|| Memory::new(caches)),
            timing: Timing::new(design.width().into()),
            mispredicted: Box::new([0; BATCH]),
            mispredictions: 0,
            owed: Losses::default(),
        }
    }

    /// Runs a batch.
    pub(crate) fn run(&mut self, runs: &[Run<'_>], accesses: &[Access]) {
        if let Some(predictor) = &mut self.predictor {
            self.mispredictions = predictor.run(runs, &mut self.mispredicted);
        }
        if let Some(memory) = &mut self.memory {
            memory.run(runs, accesses);
        }
    }

    /// Runs one instruction, as the first of a batch.
    pub(crate) fn step(&mut self, instruction: &Instruction, accesses: &[Access]) {
        let Instruction { ip, next_ip, length, branch, .. } = *instruction;
        let end_ip = ip.wrapping_add(length.into());
        if let Some(predictor) = &mut self.predictor {
            let misses = |kind| predictor.misses(Transfer { kind, ip, end_ip, next_ip });
            (self.mispredicted[0], self.mispredictions) = (0, branch.is_some_and(misses).into());
        }
        if let Some(memory) = &mut self.memory {
            memory.step(ip, accesses);
        }
    }

    /// Makes accesses that belong to no retired instruction.
    pub(crate) fn touch(&mut self, accesses: &[Access]) {
        if let Some(memory) = &mut self.memory {
            memory.touch(accesses);
            self.owed.add(&memory.mishaps);
        }
    }

    /// What the next instruction has to pay for besides itself.
    pub(crate) fn owed(&self) -> Cost {
        let stalls = self.owed.stalls;
        Cost { slots: (stalls.fetch + stalls.data) * self.timing.width, mishaps: self.owed.count }
    }

    /// Those among some runs of the batch whose branch was mispredicted.
    pub(crate) fn mispredicted(&self, runs: Range<usize>) -> &[u16] {
        let all = &self.mispredicted[..self.mispredictions];
        between(all, runs, |&run, limit| usize::from(run) < limit)
    }

    /// Those of the batch, at these places.
    pub(crate) fn mishaps(&self, places: Range<Place>) -> &[Mishap] {
        between(self.memory.as_ref().map_or(&[], |it| &it.mishaps), places, Mishap::is_before)
    }

    /// What each run of the batch costs, from number `first` on, and whether it was mispredicted.
    #[inline]
    pub(crate) fn costs(
        &self,
        runs: &[Run<'_>],
        first: usize,
    ) -> impl Iterator<Item = (Cost, bool)> {
        let Timing { width, instruction, heavy, taken_branch, misprediction, .. } = self.timing;
        let mut mishaps = self.mishaps(Place::of(runs, first)..Place::END);
        let mut mispredicted = self.mispredicted(first..runs.len());
        (first..).zip(&runs[first..]).map(move |(number, run)| {
            let is_wrong = mispredicted.first() == Some(&(number as u16));
            mispredicted = &mispredicted[usize::from(is_wrong)..];
            let (counts, wrong) = (run.block.counts, u64::from(is_wrong));
            if self.memory.is_none() {
                return (Cost { slots: counts.instructions() * width, mishaps: wrong }, is_wrong);
            }
            let is_taken = run.branch.is_some_and(|kind| kind != Branch::NotTaken);
            let mut cost = Cost { slots: wrong * misprediction, mishaps: wrong };
            cost.slots += counts.instructions() * instruction + counts.heavy() * heavy;
            cost.slots += u64::from(is_taken) * taken_branch;
            while let [mishap, rest @ ..] = mishaps
                && mishap.is_before(Place::of(runs, number + 1))
            {
                cost.slots += u64::from(mishap.lost_cycles) * width;
                (cost.mishaps, mishaps) = (cost.mishaps + 1, rest);
            }
            (cost, is_wrong)
        })
    }

    /// Completes the tally of what ran at some places of the batch, but for its cycles. Its
    /// mispredictions are in it already.
    pub(crate) fn assess(&self, tally: &mut Tally, places: Range<Place>) -> Cost {
        let mut losses = self.owed;
        match &self.memory {
            None => tally.take_a_cycle_each(self.timing.width),
            Some(memory) => {
                losses.add(self.mishaps(places));
                tally.misses = losses.misses(memory.has_l3());
                tally.slow_loads = losses.slow_loads();
                // Loading a segment register reads memory, but is no load.
                let retired = &mut tally.misses[Source::RetiredLoad as usize];
                *retired = retired.map(|misses| misses.min(tally.loads));
                self.timing.fill_slots(tally, losses.stalls);
            }
        }
        let mishaps = losses.count + tally.mispredicted.iter().sum::<u64>();
        Cost { slots: tally.slots[..4].iter().sum(), mishaps }
    }

    /// The cycles that so many more slots complete.
    #[inline]
    pub(crate) fn cycles_in(&self, slots: u64) -> u64 {
        self.timing.cycles_in(slots)
    }

    /// Lets the time of an assessed tally pass.
    pub(crate) fn settle(&mut self, tally: &mut Tally) {
        if self.memory.is_some() {
            self.owed = Losses::default();
            self.timing.fill_cycles(tally);
        }
    }
}

/// The part of a sorted list from one limit to another.
fn between<T, L: Copy>(all: &[T], limits: Range<L>, is_before: impl Fn(&T, L) -> bool) -> &[T] {
    let rest = &all[all.partition_point(|item| is_before(item, limits.start))..];
    &rest[..rest.partition_point(|item| is_before(item, limits.end))]
}
