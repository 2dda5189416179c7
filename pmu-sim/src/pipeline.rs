//! Feeding real code to a simulator: whole blocks while nothing can happen, and else one by one.

use crate::access::Access;
use crate::block::Block;
use crate::instruction::Instruction;
use crate::model::Model;
use crate::simulator::Simulator;
use crate::tally::{Room, Tally};
use pmu_core::{Interrupted, Ring};

/// The budget is four lanes of 16 bits, in the order of [`Block::needs`]. The top bit of each is
/// set, and a subtraction that overdraws the lane clears it.
const GUARDS: u64 = 0x8000_8000_8000_8000;
const MOST_IN_A_LANE: u64 = 0x7FFF;
const NO_BRANCH: usize = 8;

/// Feeds real code to one [`Simulator`], with or without the model of caches and predictors.
///
/// Offer each block to [`run_quietly`](Self::run_quietly). If that declines, give the block's
/// instructions to [`retire`](Self::retire). Every event has the same total either way. Call
/// [`flush`](Self::flush) before anything else uses the simulator.
///
/// ```
/// # #[cfg(feature = "decode")] {
/// use pmu_sim::{Block, Machine, Pipeline, Simulator};
///
/// let cpu = Simulator::new(Machine::preset("icelake").unwrap());
/// let mut pipeline = Pipeline::new(&cpu, true);
/// let block = Block::decode(0x1000, &[0x90, 0xEB, 0xFD]); // nop; jmp 0x1000
/// if !pipeline.run_quietly(&block, 0x1000, &[]) {
///     (0..block.len()).for_each(|index| pipeline.retire(block.instruction(index, 0x1000), &[]));
/// }
/// pipeline.flush();
/// assert_eq!(cpu.truth().user.instructions, 2);
/// # }
/// ```
pub struct Pipeline {
    budget: u64,
    /// The sums of [`Block::extras`], by how the blocks ended. The budget bounds each lane.
    extras: [u64; NO_BRANCH + 1],
    /// The budget as it was granted. While there is none, nothing is in the private tally.
    granted: Option<u64>,
    /// Whether the model holds effects that only an instruction which retires singly may bring.
    owes: bool,
    model: Option<Model>,
    width: u64,
    simulator: Simulator,
}

impl Pipeline {
    /// With the model, caches and predictors start empty. Without it, each instruction takes one
    /// cycle, accesses are ignored, and nothing misses.
    pub fn new(simulator: &Simulator, with_model: bool) -> Self {
        let (design, caches) = simulator.with(|cpu| (cpu.profile.design, cpu.machine.caches()));
        Self {
            budget: GUARDS,
            extras: [0; _],
            granted: None,
            owes: false,
            model: with_model.then(|| Model::new(design, &caches)),
            width: design.width().into(),
            simulator: simulator.clone(),
        }
    }

    /// Retires a whole block that led to `next_ip`, if no counter can overflow and nothing can
    /// arrive within it. Otherwise it retires nothing and returns false. The `accesses` are in the
    /// order in which they were made.
    ///
    /// It never runs an interrupt handler, and locks the simulator only to renew its budget.
    #[inline(always)]
    #[must_use]
    pub fn run_quietly(&mut self, block: &Block, next_ip: u64, accesses: &[Access]) -> bool {
        let surely_fits = self.is_within_budget(block)
            && self.model.as_ref().is_none_or(|model| model.surely_fits(block, accesses));
        if !surely_fits && !self.make_room(block, next_ip, accesses) {
            return false;
        }
        self.budget -= block.needs;
        self.extras[block.branch_to(next_ip).map_or(NO_BRANCH, |kind| kind as usize)] +=
            block.extras;
        if let Some(model) = &mut self.model {
            model.run(block, next_ip, accesses);
        }
        true
    }

    /// Retires one instruction, and delivers interrupts as [`Simulator::execute`] does. What
    /// only a script can say of it, its slots and the events that it causes, is ignored.
    pub fn retire(&mut self, instruction: Instruction, accesses: &[Access]) {
        self.flush();
        self.simulator.approach(&instruction);
        if let Some(model) = &mut self.model {
            model.step(&instruction, accesses);
        }
        let mut tally = Tally::of(&instruction);
        self.complete(&mut tally);
        self.owes = false;
        if self.simulator.with(|cpu| {
            cpu.retire_tally(&tally, instruction.ring, instruction.ip);
            cpu.has_interrupt()
        }) {
            self.simulator.deliver(Interrupted::at(instruction.next_ip, instruction.next_ring));
        }
    }

    /// Makes the accesses of one turn of a repeated instruction that has not retired yet. They are
    /// counted by the time that the next instruction is.
    #[inline]
    pub fn touch(&mut self, accesses: &[Access]) {
        let Some(model) = &self.model else { return };
        if self.granted.is_none() || !model.has_room(0, accesses.len() as u64) {
            self.make_room_to_touch(accesses.len() as u64);
        }
        if let Some(model) = &mut self.model {
            model.touch(accesses);
        }
    }

    /// Gives the simulator all that ran quietly, and forgets the budget.
    pub fn flush(&mut self) {
        let Some(granted) = self.granted.take() else { return };
        let spent = granted - core::mem::replace(&mut self.budget, GUARDS);
        let extras = core::mem::take(&mut self.extras);
        let lane = |lanes: u64, index: u32| lanes >> (16 * index) & 0xFFFF;
        let all_extras = extras.iter().sum();
        let mut tally = Tally {
            instructions: lane(spent, 0),
            loads: lane(spent, 1),
            stores: lane(spent, 2),
            loads_or_stores: lane(all_extras, 1),
            heavy: lane(all_extras, 2),
            branches: core::array::from_fn(|kind| lane(extras[kind], 0)),
            ..Tally::default()
        };
        self.complete(&mut tally);
        // Nothing overflows, so the address is of no account.
        self.simulator.with(|cpu| cpu.retire_tally(&tally, Ring::User, 0));
    }

    fn complete(&mut self, tally: &mut Tally) {
        match &mut self.model {
            Some(model) => model.complete(tally),
            None => tally.take_a_cycle_each(self.width),
        }
    }

    #[inline]
    fn is_within_budget(&self, block: &Block) -> bool {
        (self.budget - block.needs) & GUARDS == GUARDS
    }

    #[cold]
    fn make_room(&mut self, block: &Block, next_ip: u64, accesses: &[Access]) -> bool {
        let fits = |this: &Self| {
            this.is_within_budget(block)
                && this.model.as_ref().is_none_or(|model| model.fits(block, next_ip, accesses))
        };
        // A budget errs on the safe side, so a new one may have room where the old one had none.
        fits(self) || {
            self.renew();
            fits(self)
        }
    }

    #[cold]
    fn make_room_to_touch(&mut self, accesses: u64) {
        self.renew();
        if self.granted.is_none() || self.model.as_ref().is_some_and(|it| !it.has_room(0, accesses))
        {
            self.flush();
            self.owes = true;
        }
    }

    fn renew(&mut self) {
        self.flush();
        if self.owes {
            return;
        }
        let Some(mut room) = self.simulator.with(|cpu| cpu.room()) else { return };
        match &mut self.model {
            Some(model) => model.allow(&room),
            None => room.instructions = room.instructions.min(room.slots / self.width),
        }
        let Room { instructions, loads, stores, branches, .. } = room;
        let lanes = [branches, stores, loads, instructions].map(|room| room.min(MOST_IN_A_LANE));
        self.budget = GUARDS | lanes.iter().fold(0, |all, lane| all << 16 | lane);
        self.granted = Some(self.budget);
    }
}

impl Drop for Pipeline {
    fn drop(&mut self) {
        self.flush();
    }
}
