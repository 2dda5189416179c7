//! Retiring the guest's instructions on the simulator.
//!
//! Between two stops no counter can request a PMI, so mostly their order does not matter. They are
//! then only added up, and each kind retires at once.

use super::code::{Block, MEMORY_USES, Step, ring_of};
use pmu_core::Interrupted;
use pmu_qemu::system::Place;
use pmu_sim::{Branch, Simulator};

/// How much of the order of instructions the simulator has to see.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Order {
    None,
    TakenBranches,
    All,
}

const KINDS: [Option<Branch>; 9] = [
    Some(Branch::Taken),
    Some(Branch::NotTaken),
    Some(Branch::Jump),
    Some(Branch::IndirectJump),
    Some(Branch::Call),
    Some(Branch::IndirectCall),
    Some(Branch::Return),
    Some(Branch::Far),
    None,
];
const PLAIN: usize = KINDS.len() - 1;
const NOT_TAKEN: usize = Branch::NotTaken as usize;
const _: () = {
    let mut index = 0;
    while let Some(kind) = KINDS[index] {
        assert!(kind as usize == index, "a kind's number is its index");
        index += 1;
    }
};

pub(super) struct Retirer {
    simulator: Simulator,
    pub(super) order: Order,
    /// What the simulator has not seen yet: by kind, by whether it is user code, and by memory use.
    owed: [[[u64; MEMORY_USES]; 2]; KINDS.len()],
}

impl Retirer {
    pub(super) fn new(simulator: Simulator) -> Self {
        Self { simulator, order: Order::None, owed: Default::default() }
    }

    /// All of a block but its last instruction.
    #[inline]
    pub(super) fn body(&mut self, block: &Block) {
        if self.order == Order::All {
            return self.plain(&block.body);
        }
        let (owed, counts) =
            (&mut self.owed[PLAIN][usize::from(block.last.is_user)], block.body_counts);
        owed[0] += u64::from(counts[0]);
        owed[1] += u64::from(counts[1]);
        owed[2] += u64::from(counts[2]);
        owed[3] += u64::from(counts[3]);
    }

    pub(super) fn plain(&mut self, steps: &[Step]) {
        steps.iter().for_each(|step| self.step(step, None, step.following()));
    }

    /// An instruction that led to `next`, by this kind of `branch`.
    #[inline]
    pub(super) fn step(&mut self, step: &Step, branch: Option<Branch>, next: Place) {
        let kind = branch.map_or(PLAIN, |kind| kind as usize);
        match self.order {
            Order::TakenBranches if kind != PLAIN && kind != NOT_TAKEN => {
                self.singly(step, branch, next)
            }
            Order::All => self.singly(step, branch, next),
            _ => self.owed[kind][usize::from(step.is_user)][usize::from(step.memory)] += 1,
        }
    }

    fn singly(&mut self, step: &Step, branch: Option<Branch>, next: Place) {
        self.settle_in_order();
        let plain = step.instruction();
        let instruction = branch.map_or(plain, |kind| plain.branch(kind, next.ip));
        self.simulator.execute(instruction.entering(ring_of(next)));
    }

    /// An interrupt or an exception.
    #[cold]
    pub(super) fn divert(&mut self, from: Place, to: Place) {
        if self.order != Order::None {
            self.settle_in_order();
            let state = |place: Place| Interrupted::at(place.ip, ring_of(place));
            self.simulator.divert(state(from), state(to));
        }
    }

    /// Lets the simulator catch up.
    pub(super) fn settle(&mut self) {
        (0..KINDS.len()).for_each(|kind| self.settle_kind(kind));
    }

    /// While order matters, no other kinds are owed.
    fn settle_in_order(&mut self) {
        self.settle_kind(PLAIN);
        self.settle_kind(NOT_TAKEN);
    }

    fn settle_kind(&mut self, kind: usize) {
        for (is_user, owed) in [false, true].into_iter().zip(std::mem::take(&mut self.owed[kind])) {
            for (memory, times) in (0..).zip(owed).filter(|(_, times)| *times != 0) {
                let plain = Step { memory, is_user, length: 1, ..Step::default() }.instruction();
                self.simulator.repeat(KINDS[kind].map_or(plain, |it| plain.branch(it, 0)), times);
            }
        }
    }
}
