//! How fast a stream's instructions go, for the times that its trace does not have.

use crate::pt::TraceFile;

/// So many instructions a nanosecond is about as fast as code goes, so a time that is guessed from it stays early.
pub(super) const FASTEST: u64 = 4;
/// Fewer instructions than this between two times say little.
const FEWEST_MEASURED: u64 = 100;

/// The time that some instructions last took.
#[derive(Clone, Copy, Debug)]
pub struct Pace {
    nanoseconds: u64,
    instructions: u64,
}

impl Pace {
    /// That of a stream of this file before any has been measured.
    pub fn first(file: &TraceFile) -> Self {
        if !file.description().is_some_and(|it| it.is_simulated()) {
            return Self { nanoseconds: 1, instructions: FASTEST };
        }
        // The simulator's TSC ticks once for each instruction.
        let instructions = 1 << 20;
        let [start, end] = [0, instructions].map(|tsc| file.nanoseconds(tsc).unwrap_or(tsc));
        Self { nanoseconds: end.wrapping_sub(start), instructions }
    }

    /// So many instructions have taken this long, with no pause.
    pub fn measure(&mut self, instructions: u64, nanoseconds: u64) {
        if instructions >= FEWEST_MEASURED {
            *self = Self { nanoseconds, instructions };
        }
    }

    /// The time at which so many instructions end, if they begin at `start`.
    pub fn end_of(self, start: u64, instructions: u64) -> u64 {
        let length = u128::from(instructions) * u128::from(self.nanoseconds);
        start
            .saturating_add((length / u128::from(self.instructions)).try_into().unwrap_or(u64::MAX))
    }

    /// When a pause began, which came so many instructions after `start` and ended at `end`. A trace need not
    /// say. A pause so short that it may be only the error of this estimate gets no time.
    pub fn start_of_pause(self, start: u64, instructions: u64, end: u64) -> u64 {
        let estimate = self.end_of(start, instructions);
        let error = (estimate - start).div_ceil(64) + u64::from(instructions > 0);
        if estimate.saturating_add(error) < end { estimate } else { end }
    }
}
