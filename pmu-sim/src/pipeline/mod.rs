//! Feeding real code to a simulator: many blocks at once while nothing can happen, and else one
//! instruction at a time.

mod recording;

use crate::access::Access;
use crate::block::{Counts, Run};
use crate::instruction::Instruction;
use crate::model::{BATCH, Cost, Model, Modelling, Place};
use crate::simulator::Simulator;
use crate::tally::{Room, Tally};
use core::convert::Infallible;
use core::ops::Range;
use pmu_core::{Interrupted, Ring};

/// Feeds real code to one [`Simulator`], through a model of caches and predictors.
///
/// Every event has the same total, and every sample and record is the same, whether code comes as
/// [runs of blocks](Self::run) or as [single instructions](Self::retire).
///
/// ```
/// # #[cfg(feature = "decode")] {
/// use pmu_sim::internal::{Block, Modelling, Pipeline, Run};
/// use pmu_sim::{Machine, Simulator};
///
/// let cpu = Simulator::new(Machine::preset("icelake").unwrap());
/// let mut pipeline = Pipeline::new(&cpu, Modelling::Everything);
/// let block = Block::decode(0x1000, &[0x90, 0xEB, 0xFD]); // nop; jmp 0x1000
/// let Ok(()) = pipeline.run(&[Run::new(&block, 0x1000, 0); 50], &[], &mut ());
/// assert_eq!(cpu.truth().user.instructions, 100);
/// # }
/// ```
pub struct Pipeline {
    model: Model,
    /// The last two accesses of a repeated instruction.
    last_turn: [Access; 2],
    simulator: Simulator,
}

/// What stands for the kernel while a [`Pipeline`] runs blocks. `()` does nothing.
pub trait Watcher {
    /// What ends the run.
    type Error;

    /// How many more instructions may retire before one must go through [`single`](Self::single).
    fn patience(&self) -> u64;

    /// These runs, of so many `instructions`, have retired with no interrupt among them.
    fn quiet(&mut self, runs: &[Run<'_>], accesses: &[Access], instructions: u64);

    /// Must call `retire`, which retires the instruction and runs the handlers of any interrupts.
    /// If it is a call, it returns to `following_ip`.
    fn single(
        &mut self,
        instruction: &Instruction,
        following_ip: u64,
        accesses: &[Access],
        retire: impl FnOnce(),
    ) -> Result<(), Self::Error>;
}

impl Watcher for () {
    type Error = Infallible;

    fn patience(&self) -> u64 {
        u64::MAX
    }

    fn quiet(&mut self, _: &[Run<'_>], _: &[Access], _: u64) {}

    fn single(
        &mut self,
        _: &Instruction,
        _: u64,
        _: &[Access],
        retire: impl FnOnce(),
    ) -> Result<(), Infallible> {
        retire();
        Ok(())
    }
}

impl Pipeline {
    /// The most runs that [`run`](Self::run) takes at once.
    pub const MOST_RUNS: usize = BATCH;

    /// Caches and predictors start empty.
    pub fn new(simulator: &Simulator, modelling: Modelling) -> Self {
        let (design, caches) = simulator.with(|cpu| (cpu.profile.design, cpu.machine.caches()));
        let model = Model::new(design, &caches, modelling);
        Self { model, last_turn: Default::default(), simulator: simulator.clone() }
    }

    /// Retires blocks of user code, which made `accesses` in this order. It is quickest with some
    /// hundreds at once. Only a block in which a counter overflows, or something arrives, is taken
    /// apart.
    ///
    /// # Panics
    ///
    /// If there are more than [`MOST_RUNS`](Self::MOST_RUNS), or their accesses are not in the list.
    pub fn run<W: Watcher>(
        &mut self,
        runs: &[Run<'_>],
        accesses: &[Access],
        watcher: &mut W,
    ) -> Result<(), W::Error> {
        assert!(runs.len() <= BATCH, "{} runs at once", runs.len());
        self.model.run(runs, accesses);
        let mut next = 0;
        while next < runs.len() {
            let (end, instructions) = self.run_quietly(runs, next, watcher.patience());
            watcher.quiet(&runs[next..end], accesses, instructions);
            // The room errs on the safe side, so after some runs there may be more.
            next = if end > next {
                end
            } else {
                self.take_apart(runs, end, accesses, watcher).map(|()| end + 1)?
            };
        }
        Ok(())
    }

    /// Retires one instruction, and delivers interrupts as [`Simulator::execute`] does. What
    /// only a script can say of it, its slots and the events that it causes, is ignored.
    pub fn retire(&mut self, instruction: Instruction, accesses: &[Access]) {
        self.model.step(&instruction, accesses);
        let is_mispredicted = !self.model.mispredicted(0..1).is_empty();
        self.retire_modelled(instruction, accesses, Place::default()..Place::END, is_mispredicted);
    }

    /// Makes the accesses of turns of a repeated instruction that has not retired yet. They are
    /// counted by the time that the next instruction is.
    pub fn touch(&mut self, accesses: &[Access]) {
        self.last_turn = match *accesses {
            [] => return,
            [only] => [only; 2],
            [.., earlier, last] => [last, earlier],
        };
        self.model.touch(accesses);
        if self.model.owed().mishaps > 0 {
            self.run_quietly(&[], 0, 0);
        }
    }

    /// Retires the runs from number `first` on for as long as nothing can happen. Returns the
    /// number of the next, and how many instructions that were.
    fn run_quietly(&mut self, batch: &[Run<'_>], first: usize, patience: u64) -> (usize, u64) {
        let model = &mut self.model;
        self.simulator.with(|cpu| {
            let Some(mut room) = cpu.room() else { return (first, 0) };
            room.instructions = room.instructions.min(patience);
            let limit = first.saturating_add(cpu.trace_room() as usize);
            let (is_cut, batch) = (limit < batch.len(), &batch[..batch.len().min(limit)]);
            let fitting = |end: usize| {
                let mut tally = Tally::of_runs(&batch[first..end])?;
                for &run in model.mispredicted(first..end) {
                    tally.count_misprediction(batch[usize::from(run)].branch);
                }
                let cost = model.assess(&mut tally, Place::of(batch, first)..Place::of(batch, end));
                let branches = tally.branches.iter().sum();
                fits(&room, [tally.instructions, tally.loads, tally.stores, branches], cost)
                    .then_some((end, tally, cost))
            };
            // Where one thing has happened in a batch, another is likely to.
            let whole = if first == 0 || is_cut { fitting(batch.len()) } else { None };
            let found = whole.or_else(|| fitting(first_misfit(model, batch, first, &room)));
            let Some((end, mut tally, cost)) = found else { return (first, 0) };
            let recorders = cpu.recorders();
            recording::record_runs(cpu, recorders, model, &batch[..end], first, cost.slots);
            model.settle(&mut tally);
            // Nothing overflows, so the address is of no account.
            cpu.retire_tally(&tally, Ring::User, 0);
            (end, tally.instructions)
        })
    }

    fn take_apart<W: Watcher>(
        &mut self,
        runs: &[Run<'_>],
        number: usize,
        accesses: &[Access],
        watcher: &mut W,
    ) -> Result<(), W::Error> {
        let (Run { block, next_ip, .. }, mut start) = (runs[number], Place::of(runs, number));
        for index in 0..block.len() {
            let (end, is_mispredicted) = match index + 1 == block.len() {
                true => (
                    Place::of(runs, number + 1),
                    !self.model.mispredicted(number..number + 1).is_empty(),
                ),
                false => (Place::within(runs, number, index + 1, accesses), false),
            };
            let own = &accesses[start.access as usize..end.access as usize];
            let instruction = block.instruction(index, next_ip);
            let retire = || self.retire_modelled(instruction, own, start..end, is_mispredicted);
            watcher.single(&instruction, block.end_ip(), own, retire)?;
            start = end;
        }
        Ok(())
    }

    /// Retires an instruction that the model has run, at `places`.
    fn retire_modelled(
        &mut self,
        instruction: Instruction,
        accesses: &[Access],
        places: Range<Place>,
        is_mispredicted: bool,
    ) {
        self.simulator.approach(&instruction);
        let mut tally = Tally::of(&instruction);
        tally.count_misprediction(instruction.branch.filter(|_| is_mispredicted));
        self.model.assess(&mut tally, places.clone());
        self.model.settle(&mut tally);
        // A repeated instruction may have made all of its accesses in its turns.
        let has_turns = instruction.is_heavy && accesses.is_empty();
        let accesses = if has_turns { &self.last_turn[..] } else { accesses };
        let mut instruction =
            recording::with_data(instruction, accesses, places.start, self.model.mishaps(places));
        instruction.mispredicted = is_mispredicted;
        if self.simulator.with(|cpu| {
            cpu.retire_one(&tally, &instruction);
            cpu.has_interrupt()
        }) {
            self.simulator.deliver(Interrupted::at(instruction.next_ip, instruction.next_ring));
        }
    }
}

/// The number of the first run, from `first` on, for which there is no more room.
fn first_misfit(model: &Model, batch: &[Run<'_>], first: usize, room: &Room) -> usize {
    let (mut counts, mut all) = (Counts::default(), model.owed());
    let fitting =
        batch[first..].iter().zip(model.costs(batch, first)).take_while(|(run, (cost, _))| {
            counts = counts.plus(run.block.counts);
            all = Cost { slots: all.slots + cost.slots, mishaps: all.mishaps + cost.mishaps };
            let exact = [counts.instructions(), counts.loads(), counts.stores(), counts.branches()];
            !run.block.branches_early && fits(room, exact, all)
        });
    first + fitting.count()
}

fn fits(room: &Room, [instructions, loads, stores, branches]: [u64; 4], cost: Cost) -> bool {
    (instructions <= room.instructions)
        & (loads <= room.loads)
        & (stores <= room.stores)
        & (branches <= room.branches)
        & (cost.slots <= room.slots)
        & (cost.mishaps <= room.mishaps)
}
