//! From the instructions that started to those that retired.
//!
//! Of a run of a block, all but the last instruction that started have retired. What became of that
//! one shows in where the guest went next.

use super::code::{Block, Step};
use super::retiring::{Order, Retirer};
use pmu_qemu::system::Place;
use pmu_sim::internal::Outlook;
use pmu_sim::{Branch, Simulator};
use std::collections::VecDeque;

/// So many interrupted tasks are remembered.
const MOST_IN_DOUBT: usize = 256;

/// The last that is known of the guest.
#[derive(Clone, Copy)]
enum Last {
    Nothing,
    /// It was about to run the code there.
    At(Place),
    /// It ran the block with this number, and started so many instructions.
    Ran(u32, u32),
}

pub(super) struct Flow {
    blocks: Vec<Block>,
    /// How many blocks at the start of the list are from before QEMU's numbers last began again.
    kept: u32,
    last: Last,
    /// Instructions that ended a block, after which a handler ran. Whether they faulted, or retired
    /// and were followed by an interrupt, shows in where the handler returns to.
    in_doubt: VecDeque<Step>,
    retirer: Retirer,
}

impl Flow {
    pub(super) fn new(simulator: Simulator) -> Self {
        let retirer = Retirer::new(simulator);
        Self {
            blocks: Vec::new(),
            kept: 0,
            last: Last::Nothing,
            in_doubt: VecDeque::new(),
            retirer,
        }
    }

    pub(super) fn define(&mut self, place: Place, code: &[u8]) {
        self.blocks.push(Block::decode(place, code));
    }

    pub(super) fn forget_blocks(&mut self) {
        let mut old = std::mem::take(&mut self.blocks);
        if let Last::Ran(number, _) = &mut self.last {
            self.blocks.push(old.swap_remove(std::mem::take(number) as usize));
        }
        self.kept = self.blocks.len() as u32;
    }

    /// The machine has been reset.
    pub(super) fn reset(&mut self) {
        self.retirer.settle();
        self.last = Last::Nothing;
        self.in_doubt.clear();
    }

    #[inline]
    pub(super) fn ran(&mut self, number: u32, started: u32) {
        let number = number + self.kept;
        self.arrive(self.blocks[number as usize].place());
        self.last = Last::Ran(number, started);
    }

    /// Retires all that the guest has run, on its way to `place`. Only the last block can have made
    /// a counter overflow, so it goes last, and in order.
    pub(super) fn stop(&mut self, place: Place) {
        self.retirer.settle();
        self.retirer.order = Order::All;
        self.arrive(place);
    }

    /// The guest goes on at `place`.
    pub(super) fn resume(&mut self, place: Place, outlook: &Outlook) {
        let is_watched = outlook.counts || outlook.records_branches;
        self.last = if is_watched { Last::At(place) } else { Last::Nothing };
        self.retirer.order = match outlook {
            Outlook { minds_order: true, .. } => Order::All,
            Outlook { records_branches: true, .. } => Order::TakenBranches,
            _ => Order::None,
        };
    }

    #[inline]
    fn arrive(&mut self, next: Place) {
        let (block, started) = match self.last {
            Last::Ran(number, started) => (&self.blocks[number as usize], started as usize),
            Last::At(place) if place != next => return self.retirer.divert(place, next),
            _ => return,
        };
        let is_whole = started > block.body.len();
        let step = if is_whole {
            self.retirer.body(block);
            &block.last
        } else {
            self.retirer.plain(&block.body[..started - 1]);
            &block.body[started - 1]
        };
        let (following, target) = (step.following(), step.at(step.target));
        let (branch, successor) = match step.branch {
            None if next == following => (None, following),
            // It has another turn to make, starts again, or has exited.
            None if next == step.at(step.ip) => return,
            None => {
                let step = *step;
                return self.interrupted(step, is_whole, next);
            }
            // If an interrupt hides which way it went, that gives the LBRs nothing false.
            Some(Branch::Taken) if next != target => (Some(Branch::NotTaken), following),
            Some(Branch::Taken | Branch::Jump | Branch::Call) => (step.branch, target),
            Some(_) => (step.branch, next),
        };
        self.retirer.step(step, branch, successor);
        if successor != next {
            self.retirer.divert(successor, next);
        } else if matches!(branch, Some(Branch::Far)) {
            self.returned_to(next);
        }
    }

    #[cold]
    fn interrupted(&mut self, step: Step, ended_block: bool, handler: Place) {
        self.retirer.divert(step.at(step.ip), handler);
        // QEMU takes no interrupt within a block.
        if ended_block {
            self.in_doubt.truncate(MOST_IN_DOUBT);
            self.in_doubt.push_front(step);
        }
    }

    #[cold]
    fn returned_to(&mut self, place: Place) {
        let is_its = |step: &Step| place == step.following() || place == step.at(step.ip);
        let found = self.in_doubt.iter().position(is_its).and_then(|at| self.in_doubt.remove(at));
        if let Some(step) = found.filter(|step| place == step.following()) {
            self.retirer.plain(&[step]);
        }
    }
}
