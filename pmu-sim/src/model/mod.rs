//! A small model of a core: its caches, TLBs and branch predictors, and the time that they cost.
//!
//! Nothing that the PMU does changes the model. So the model runs ahead through a whole batch of
//! blocks, and notes the position of each miss. Any part of the batch can then be accounted for exactly.
//! A batch leaves the model in the same state as its instructions would, one by one.

mod cache;
mod first_level;
mod hierarchy;

mod miss;
mod predictor;
mod timing;

pub(crate) use miss::{BatchPosition, Miss, TlbLevel};

use crate::access::Access;
use crate::block::{Counts, Run};
use crate::instruction::{Branch, Instruction};
use crate::machine::Caches;
use crate::machine::designs::Design;
use crate::tally::{Requester, Tally};
use alloc::boxed::Box;
use core::ops::Range;
use hierarchy::Hierarchy;
use miss::MissTotals;
use predictor::{Predictor, Transfer};
use timing::Timing;
pub(crate) use timing::{MOST_CYCLES_OF_AN_ACCESS, MOST_CYCLES_OF_AN_INSTRUCTION};

/// The most runs in a batch. With many more, the batch's data would not fit the host's L1 cache.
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
    design: Design,
    caches: Caches,
    /// The parts that are turned off, and have run before.
    idle_predictor: Option<Box<Predictor>>,
    idle_memory: Option<Hierarchy>,
    predictor: Option<Box<Predictor>>,
    memory: Option<Hierarchy>,
    timing: Timing,
    /// The numbers of the batch's runs whose branch was mispredicted, and how many they are.
    mispredicted: Box<[u16; BATCH]>,
    mispredictions: usize,
    /// The misses of an instruction that has not retired. They are counted with the next that does.
    carried_over: MissTotals,
}

/// What some code takes of a [`Headroom`](crate::tally::Headroom), beyond its instructions.
#[derive(Clone, Copy, Default)]
pub(crate) struct Cost {
    pub(crate) slots: u64,
    pub(crate) misses: u64,
}

impl Model {
    pub(crate) fn new(design: Design, caches: Caches, modelling: Modelling) -> Self {
        let mut model = Self {
            design,
            caches,
            idle_predictor: None,
            idle_memory: None,
            predictor: None,
            memory: None,
            timing: Timing::new(design.width().into()),
            mispredicted: Box::new([0; BATCH]),
            mispredictions: 0,
            carried_over: MissTotals::default(),
        };
        model.set_modelling(modelling);
        model
    }

    pub(crate) fn set_modelling(&mut self, modelling: Modelling) {
        if modelling >= Modelling::Branches && self.predictor.is_none() {
            self.predictor =
                self.idle_predictor.take().or_else(|| Some(Predictor::new(self.design)));
        } else if modelling < Modelling::Branches && self.predictor.is_some() {
            (self.idle_predictor, self.mispredictions) = (self.predictor.take(), 0);
        }
        if modelling == Modelling::Everything && self.memory.is_none() {
            self.memory = self.idle_memory.take().or_else(|| Some(Hierarchy::new(&self.caches)));
        } else if modelling < Modelling::Everything && self.memory.is_some() {
            (self.idle_memory, self.carried_over) = (self.memory.take(), MissTotals::default());
        }
    }

    /// Whether it models the caches and time, so that instructions differ in their cycles.
    pub(crate) fn has_timing(&self) -> bool {
        self.memory.is_some()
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
    pub(crate) fn access_only(&mut self, accesses: &[Access]) {
        if let Some(memory) = &mut self.memory {
            memory.access_only(accesses);
            self.carried_over.add(&memory.misses);
        }
    }

    /// The cost of the misses that will be counted with the next instruction.
    pub(crate) fn carried_over(&self) -> Cost {
        let stalls = self.carried_over.stalls;
        Cost {
            slots: (stalls.fetch + stalls.data) * self.timing.width,
            misses: self.carried_over.count,
        }
    }

    /// The numbers of those `runs` of the batch whose branch was mispredicted.
    pub(crate) fn mispredicted(&self, runs: Range<usize>) -> &[u16] {
        let all = &self.mispredicted[..self.mispredictions];
        between(all, runs, |&run, limit| usize::from(run) < limit)
    }

    /// The batch's misses between two positions.
    pub(crate) fn misses(&self, positions: Range<BatchPosition>) -> &[Miss] {
        between(self.memory.as_ref().map_or(&[], |it| &it.misses), positions, Miss::is_before)
    }

    /// What each run of the batch costs, from number `first` on, and whether it was mispredicted.
    #[inline]
    pub(crate) fn costs(
        &self,
        runs: &[Run<'_>],
        first: usize,
    ) -> impl Iterator<Item = (Cost, bool)> {
        let Timing { width, instruction, heavy, taken_branch, misprediction, .. } = self.timing;
        let mut misses = self.misses(BatchPosition::of(runs, first)..BatchPosition::END);
        let mut mispredicted = self.mispredicted(first..runs.len());
        (first..).zip(&runs[first..]).map(move |(number, run)| {
            let is_wrong = mispredicted.first() == Some(&(number as u16));
            mispredicted = &mispredicted[usize::from(is_wrong)..];
            let (counts, wrong) = (run.block.counts, u64::from(is_wrong));
            if self.memory.is_none() {
                return (Cost { slots: counts.instructions() * width, misses: wrong }, is_wrong);
            }
            let is_taken = run.branch.is_some_and(|kind| kind != Branch::NotTaken);
            let mut cost = Cost { slots: wrong * misprediction, misses: wrong };
            cost.slots += counts.instructions() * instruction + counts.heavy() * heavy;
            cost.slots += u64::from(is_taken) * taken_branch;
            while let [miss, rest @ ..] = misses
                && miss.is_before(BatchPosition::of(runs, number + 1))
            {
                cost.slots += u64::from(miss.lost_cycles) * width;
                (cost.misses, misses) = (cost.misses + 1, rest);
            }
            (cost, is_wrong)
        })
    }

    /// Adds the misses and the slots to the tally of the code between two positions of the batch.
    /// The caller has added the mispredictions, and [`commit`](Self::commit) adds the cycles.
    pub(crate) fn complete_tally(
        &self,
        tally: &mut Tally,
        positions: Range<BatchPosition>,
    ) -> Cost {
        let mut totals = self.carried_over;
        match &self.memory {
            None => tally.take_a_cycle_each(self.timing.width),
            Some(memory) => {
                tally.is_modelled = true;
                totals.add(self.misses(positions));
                tally.misses = totals.misses(memory.has_l3());
                tally.slow_loads = totals.slow_loads();
                // Loading a segment register reads memory, but is no load.
                let retired = &mut tally.misses[Requester::RetiredLoad as usize];
                *retired = retired.map(|misses| misses.min(tally.loads));
                self.timing.fill_slots(tally, totals.stalls);
            }
        }
        let misses = totals.count + tally.mispredicted.iter().sum::<u64>();
        Cost { slots: tally.slots[..4].iter().sum(), misses }
    }

    /// The cycles that so many more slots complete.
    #[inline]
    pub(crate) fn cycles_in(&self, slots: u64) -> u64 {
        self.timing.cycles_in(slots)
    }

    /// Advances the model's time by a completed tally, which is about to retire.
    pub(crate) fn commit(&mut self, tally: &mut Tally) {
        if self.memory.is_some() {
            self.carried_over = MissTotals::default();
            self.timing.fill_cycles(tally);
        }
    }
}

/// The part of a sorted list from one limit to another.
fn between<T, L: Copy>(all: &[T], limits: Range<L>, is_before: impl Fn(&T, L) -> bool) -> &[T] {
    let rest = &all[all.partition_point(|item| is_before(item, limits.start))..];
    &rest[..rest.partition_point(|item| is_before(item, limits.end))]
}
