//! What some real code did. Every signal is a sum over this, so tallies can be cut anywhere.

use crate::instruction::Instruction;

/// Who asked for a line or a page.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Source {
    Load,
    Store,
    Fetch,
    /// Of the loads, the first of each instruction that did not hit in the level-1 cache.
    RetiredLoad,
}

/// Where a request failed to find what it asked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Miss {
    L1,
    L2,
    /// In every cache before the last.
    Inner,
    LastLevel,
    FirstTlb,
    EveryTlb,
}

pub(crate) type Misses = [[u64; 6]; 4];

#[derive(Default)]
pub(crate) struct Tally {
    pub(crate) instructions: u64,
    pub(crate) loads: u64,
    pub(crate) stores: u64,
    pub(crate) loads_or_stores: u64,
    pub(crate) heavy: u64,
    /// By [`Branch`](crate::Branch).
    pub(crate) branches: [u64; 8],
    pub(crate) mispredicted: [u64; 8],
    /// By [`Source`], and then by [`Miss`].
    pub(crate) misses: Misses,
    /// The classes of PERF_METRICS, in its order.
    pub(crate) slots: [u64; 8],
    pub(crate) cycles: u64,
    pub(crate) recovery_cycles: u64,
    pub(crate) empty_cycles: u64,
}

impl Tally {
    pub(crate) fn of(instruction: &Instruction) -> Self {
        let mut tally = Self {
            instructions: 1,
            loads: instruction.loads.into(),
            stores: instruction.stores.into(),
            loads_or_stores: (instruction.loads || instruction.stores).into(),
            heavy: instruction.is_heavy.into(),
            ..Self::default()
        };
        if let Some(kind) = instruction.branch {
            tally.branches[kind as usize] = 1;
        }
        tally
    }

    /// Times it as a script would be: each instruction retires one slot of its own cycle.
    pub(crate) fn take_a_cycle_each(&mut self, width: u64) {
        self.cycles = self.instructions;
        (self.slots[0], self.slots[3]) = (self.instructions, self.instructions * (width - 1));
    }
}

/// How much more can run before a counter overflows or something arrives.
#[derive(Clone, Copy, Default)]
pub(crate) struct Room {
    pub(crate) instructions: u64,
    pub(crate) loads: u64,
    pub(crate) stores: u64,
    pub(crate) branches: u64,
    pub(crate) slots: u64,
    /// Accesses and fetches that miss anywhere, and mispredicted branches.
    pub(crate) mishaps: u64,
}
