//! The kernel's work between instructions: following the call stack, and the timer tick that rotates
//! multiplexed events.

use super::Kernel;
use super::hooks::as_current;
use crate::job::Error;
use pmu_sim::Instruction;
use pmu_sim::internal::{Access, RetireObserver, Run};

/// The instructions from one turn of multiplexed events to the next grow with the run: a short
/// program needs short turns, and a long one cannot afford them. Both limits are prime, so as not
/// to keep time with a loop.
const SHORTEST_TICK: u64 = 251;
const LONGEST_TICK: u64 = 100_003;
const TICKS_IN_A_RUN: u64 = 1024;

pub(super) struct Timer {
    instructions: u64,
    next_tick: u64,
}

impl Default for Timer {
    fn default() -> Self {
        Self { instructions: 0, next_tick: SHORTEST_TICK }
    }
}

impl Timer {
    /// Lets one instruction pass, and returns whether a tick is due.
    fn advance(&mut self) -> bool {
        self.instructions += 1;
        let is_due = self.instructions >= self.next_tick;
        if is_due {
            let length = (self.instructions / TICKS_IN_A_RUN) | 1;
            self.next_tick = self.instructions + length.clamp(SHORTEST_TICK, LONGEST_TICK);
        }
        is_due
    }
}

impl RetireObserver for Kernel<'_> {
    type Error = Error;

    fn bulk_limit(&self) -> u64 {
        self.timer.next_tick - self.timer.instructions - 1
    }

    fn retired_in_bulk(&mut self, runs: &[Run<'_>], accesses: &[Access], instructions: u64) {
        self.timer.instructions += instructions;
        if !self.needs.stacks {
            return;
        }
        let Some(context) = &mut self.context else { return };
        for run in runs {
            let (block, so_far) = (run.block(), &accesses[..run.end_of_accesses()]);
            context.stack.follow(block.branch(), block.end_ip(), so_far);
        }
    }

    fn retire_instruction(
        &mut self,
        instruction: &Instruction,
        following_ip: u64,
        accesses: &[Access],
        retire: impl FnOnce(),
    ) -> Result<(), Error> {
        // An interrupt comes after the instruction, and so sees what it did to the stack.
        if self.needs.stacks
            && let Some(context) = &mut self.context
        {
            context.stack.follow(instruction.branch, following_ip, accesses);
        }
        as_current(&mut self.context, retire);
        if self.timer.advance() {
            as_current(&mut self.context, || self.processor.driver.tick())?;
            // A program that is killed gives no warning before its pages go.
            if self.needs.lookups {
                self.flush_samples()?;
            }
        }
        self.drain()
    }
}
