//! Misses in the caches and TLBs, and their positions in a batch.

use super::timing::*;
use crate::access::Access;
use crate::block::Run;
use crate::data::MemoryLevel;
use crate::tally::{MissLevel, Misses, Requester, SlowLoads};

/// The outermost level from which a request needed a line.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum CacheLevel {
    L1,
    L2,
    L3,
    Memory,
}

impl CacheLevel {
    const ALL: [Self; 4] = [Self::L1, Self::L2, Self::L3, Self::Memory];

    pub(crate) fn level(self) -> MemoryLevel {
        [MemoryLevel::L1, MemoryLevel::L2, MemoryLevel::L3, MemoryLevel::Memory][self as usize]
    }

    /// The cycles until a load has its data.
    pub(crate) fn latency(self, tlb_level: TlbLevel) -> u16 {
        self.level().latency() + tlb_level.wait() as u16
    }

    /// The cycles that are lost by waiting for it.
    pub(super) fn wait(self) -> u64 {
        [0, FROM_L2, FROM_L3, FROM_MEMORY][self as usize]
    }
}

/// Where a request found its page.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum TlbLevel {
    FirstTlb,
    SecondTlb,
    PageTables,
}

impl TlbLevel {
    const ALL: [Self; 3] = [Self::FirstTlb, Self::SecondTlb, Self::PageTables];

    /// The cycles that are lost by waiting for it.
    pub(super) fn wait(self) -> u64 {
        [0, FROM_SECOND_TLB, FROM_PAGE_TABLES][self as usize]
    }
}

/// The start of an instruction in a batch.
#[derive(Clone, Copy, Default)]
pub(crate) struct BatchPosition {
    run: u16,
    instruction: u16,
    /// How many accesses come before it.
    pub(crate) access: u32,
}

impl BatchPosition {
    /// After all of a batch.
    pub(crate) const END: Self = Self { run: u16::MAX, instruction: 0, access: u32::MAX };

    /// The start of the run with this number, or the end of the one before.
    #[inline]
    pub(crate) fn of(runs: &[Run<'_>], run: usize) -> Self {
        let access = run.checked_sub(1).map_or(0, |before| runs[before].end_of_accesses);
        Self { run: run as u16, instruction: 0, access }
    }

    pub(super) fn of_access(number: usize) -> Self {
        Self { access: number as u32, ..Self::default() }
    }

    pub(crate) fn within(runs: &[Run<'_>], run: usize, instruction: usize, all: &[Access]) -> Self {
        let start = Self::of(runs, run);
        let own = all[start.access as usize..runs[run].end_of_accesses as usize].iter();
        let made = own.take_while(|access| access.instruction() < instruction).count();
        Self { instruction: instruction as u16, access: start.access + made as u32, ..start }
    }
}

/// A fetch or a data access that missed in the first-level cache or the first-level TLB.
#[derive(Clone, Copy)]
pub(crate) struct Miss {
    /// For an access only its number is known, since finding its run would take time.
    pub(crate) position: BatchPosition,
    pub(crate) requester: Requester,
    pub(crate) cache_level: CacheLevel,
    pub(crate) tlb_level: TlbLevel,
    /// Whether it also counts as a [`Requester::RetiredLoad`].
    pub(crate) is_retired_load: bool,
    /// Whether it is the first of a retired load, and so gives that its latency.
    pub(crate) is_timed: bool,
    pub(crate) lost_cycles: u32,
}

impl Miss {
    #[inline]
    pub(super) fn is_before(&self, position: BatchPosition) -> bool {
        match self.requester {
            Requester::Fetch => {
                (self.position.run, self.position.instruction)
                    < (position.run, position.instruction)
            }
            _ => self.position.access < position.access,
        }
    }
}

/// The sum of some misses.
#[derive(Clone, Copy, Default)]
pub(super) struct MissTotals {
    pub(super) count: u64,
    pub(super) stalls: Stalls,
    /// By source, and then by supplier or translator.
    supplied: [[u64; 4]; 4],
    translated: [[u64; 3]; 4],
    /// By supplier, and then by translator.
    timed: [[u64; 3]; 4],
}

impl MissTotals {
    pub(super) fn add(&mut self, misses: &[Miss]) {
        let (mut all, mut fetch) = (0, 0);
        for &Miss {
            requester,
            cache_level,
            tlb_level,
            is_retired_load,
            is_timed,
            lost_cycles,
            ..
        } in misses
        {
            self.supplied[requester as usize][cache_level as usize] += 1;
            self.translated[requester as usize][tlb_level as usize] += 1;
            self.supplied[Requester::RetiredLoad as usize][cache_level as usize] +=
                u64::from(is_retired_load);
            self.timed[cache_level as usize][tlb_level as usize] += u64::from(is_timed);
            all += u64::from(lost_cycles);
            fetch += u64::from(lost_cycles) * u64::from(requester == Requester::Fetch);
        }
        self.count += misses.len() as u64;
        self.stalls.fetch += fetch;
        self.stalls.data += all - fetch;
    }

    pub(super) fn slow_loads(&self) -> SlowLoads {
        core::array::from_fn(|index| {
            let (cache_level, tlb_level) = (index / 3, index % 3);
            (
                CacheLevel::ALL[cache_level].latency(TlbLevel::ALL[tlb_level]),
                self.timed[cache_level][tlb_level],
            )
        })
    }

    pub(super) fn misses(&self, has_l3: bool) -> Misses {
        core::array::from_fn(|requester| {
            let [_, l2, l3, memory] = self.supplied[requester];
            let [_, second_tlb, walks] = self.translated[requester];
            let mut misses = [0; _];
            misses[MissLevel::L1 as usize] = l2 + l3 + memory;
            misses[MissLevel::L2 as usize] = l3 + memory;
            misses[MissLevel::Inner as usize] = memory + if has_l3 { l3 } else { l2 };
            misses[MissLevel::LastLevel as usize] = memory;
            misses[MissLevel::FirstTlb as usize] = second_tlb + walks;
            misses[MissLevel::EveryTlb as usize] = walks;
            misses
        })
    }
}
