//! The timer tick that rotates multiplexed events.

/// The interval between two rotations of multiplexed events, in instructions, grows as the program runs.
/// A short program needs short intervals for every event to get a counter, and they would slow a long one
/// down. Both limits are prime, so that the ticks do not fall in step with a loop.
const SHORTEST_TICK: u64 = 251;
const LONGEST_TICK: u64 = 4_000_037;
const TICKS_IN_A_RUN: u64 = 1024;

pub(super) struct Timer {
    /// Those of all threads.
    pub(super) instructions: u64,
    next_tick: u64,
}

impl Default for Timer {
    fn default() -> Self {
        Self { instructions: 0, next_tick: SHORTEST_TICK }
    }
}

impl Timer {
    /// The instructions up to the next tick.
    pub(super) fn left(&self) -> u64 {
        self.next_tick - self.instructions
    }

    /// Lets instructions pass, and returns whether a tick is due.
    pub(super) fn advance(&mut self, instructions: u64) -> bool {
        self.instructions += instructions;
        let is_due = self.instructions >= self.next_tick;
        if is_due {
            let length = (self.instructions / TICKS_IN_A_RUN) | 1;
            self.next_tick = self.instructions + length.clamp(SHORTEST_TICK, LONGEST_TICK);
        }
        is_due
    }
}
