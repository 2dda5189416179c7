//! Tallies: the sums of what a stretch of real code did.
//!
//! The count of every event follows from a tally by addition. So a stretch can be split anywhere
//! without changing a total.

use crate::block::{Counts, Run};
use crate::data::MemoryLevel;
use crate::instruction::{Branch, Instruction};

/// The kinds of [`Branch`], and none.
const KINDS: usize = 9;

#[inline]
pub(crate) fn number_of(branch: Option<Branch>) -> usize {
    branch.map_or(KINDS - 1, |kind| kind as usize)
}

/// Branches by their kind. Each has a field of 16 bits, so that counting one needs no jump.
#[derive(Clone, Copy, Default)]
struct ByKind(u128);

impl ByKind {
    #[inline]
    fn plus(self, branch: Option<Branch>) -> Self {
        const ONE: [u128; KINDS] =
            [1, 1 << 16, 1 << 32, 1 << 48, 1 << 64, 1 << 80, 1 << 96, 1 << 112, 0];
        Self(self.0 + ONE[number_of(branch)])
    }

    fn counts(self) -> [u64; 8] {
        core::array::from_fn(|kind| u64::from((self.0 >> (16 * kind)) as u16))
    }
}

/// Who asked for a line or a page.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Requester {
    Load,
    Store,
    Fetch,
    /// Of the loads, the first of each instruction that did not hit in the level-1 cache.
    RetiredLoad,
}

/// Where a request failed to find what it asked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum MissLevel {
    L1,
    L2,
    /// In every cache before the last.
    Inner,
    LastLevel,
    FirstTlb,
    EveryTlb,
}

pub(crate) type Misses = [[u64; 6]; 4];
/// Latencies, and how many loads had each. The other loads were plain hits.
pub(crate) type SlowLoads = [(u16, u64); 12];

#[derive(Default)]
pub(crate) struct Tally {
    /// Whether the model has timed it. If not, each instruction took one cycle, and nothing is known
    /// of the caches.
    pub(crate) is_modelled: bool,
    pub(crate) instructions: u64,
    pub(crate) loads: u64,
    pub(crate) stores: u64,
    pub(crate) loads_or_stores: u64,
    pub(crate) heavy: u64,
    /// By [`Branch`].
    pub(crate) branches: [u64; 8],
    pub(crate) mispredicted: [u64; 8],
    /// By [`Requester`], and then by [`MissLevel`].
    pub(crate) misses: Misses,
    pub(crate) slow_loads: SlowLoads,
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

    /// The tally of at most [`Counts::MOST_BLOCKS`] runs, or `None` if one of them has a branch before
    /// its last instruction.
    pub(crate) fn of_runs(runs: &[Run<'_>]) -> Option<Self> {
        let (counts, kinds) = runs.iter().fold(Default::default(), |(counts, kinds), run| {
            (Counts::plus(counts, run.block.counts), ByKind::plus(kinds, run.branch))
        });
        let branches = kinds.counts();
        (counts.branches() == branches.iter().sum()).then(|| Self {
            instructions: counts.instructions(),
            loads: counts.loads(),
            stores: counts.stores(),
            loads_or_stores: counts.loads_or_stores(),
            heavy: counts.heavy(),
            branches,
            ..Self::default()
        })
    }

    pub(crate) fn loads_slower_than(&self, latency: u16) -> u64 {
        if latency < MemoryLevel::L1.latency() {
            return self.loads;
        }
        let slower = self.slow_loads.iter().filter(|(taken, _)| *taken > latency);
        slower.map(|(_, loads)| loads).sum::<u64>().min(self.loads)
    }

    pub(crate) fn count_misprediction(&mut self, branch: Option<Branch>) {
        branch.into_iter().for_each(|kind| self.mispredicted[kind as usize] += 1);
    }

    /// Times it as a script would be: each instruction retires one slot of its own cycle.
    pub(crate) fn take_a_cycle_each(&mut self, width: u64) {
        self.cycles = self.instructions;
        (self.slots[0], self.slots[3]) = (self.instructions, self.instructions * (width - 1));
    }
}

/// How much more can retire before a counter overflows or an interrupt arrives.
#[derive(Clone, Copy, Default)]
pub(crate) struct Headroom {
    pub(crate) instructions: u64,
    pub(crate) loads: u64,
    pub(crate) stores: u64,
    pub(crate) branches: u64,
    pub(crate) slots: u64,
    /// Accesses and fetches that miss anywhere, and mispredicted branches.
    pub(crate) misses: u64,
}
