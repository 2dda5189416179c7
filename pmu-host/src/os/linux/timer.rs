//! The kernel's work between instructions: following the call stack, and the timer tick that rotates
//! multiplexed events.

use super::Kernel;
use super::hooks::as_current;
use crate::job::Error;
use pmu_sim::Instruction;
use pmu_sim::internal::{Access, RetireObserver, Run};

/// The interval between two rotations of multiplexed events, in instructions, grows as the program runs.
/// A short program needs short intervals for every event to get a counter, and they would slow a long one
/// down. Both limits are prime, so that the ticks do not fall in step with a loop.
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
            // A program can be killed at any time, and then its pages cannot be looked up any more.
            if self.needs.lookups {
                self.flush_samples()?;
            }
        }
        self.drain()
    }
}
