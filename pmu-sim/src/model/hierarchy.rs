//! The memory hierarchy: how fetches and data accesses go through the TLBs and the caches.
//!
//! Data accesses never change the L1 instruction cache or the iTLB. So all the fetches of a batch are
//! made first, in one tight loop. Those that miss then reach the shared levels in program order,
//! among the data accesses.

use super::cache::Outer;
use super::first_level::FirstLevel;
use super::miss::{BatchPosition, CacheLevel, Miss, TlbLevel};
use super::timing::HIDDEN;
use crate::access::Access;
use crate::block::Run;
use crate::lines::{LINE_BITS, page_of};
use crate::machine::Caches;
use crate::tally::Requester;
use alloc::vec::Vec;
use core::cell::Cell;
use core::ops::Range;

const STREAMS: usize = 16;

pub(super) struct Hierarchy {
    code: FirstLevel,
    data: FirstLevel,
    l2: Outer,
    l3: Option<Outer>,
    stlb: Outer,
    /// The line of data that last missed, by the low bits of its page.
    streams: [u64; STREAMS],
    /// The number of the last access that missed in the first cache, and of the last load that did.
    last_miss: Option<usize>,
    last_loader: Option<usize>,
    /// The number of the last load that missed in a cache or a TLB.
    last_slow_load: Option<usize>,
    missed_fetches: Vec<Fetch>,
    /// The misses of the last call, in program order.
    pub(super) misses: Vec<Miss>,
}

#[derive(Clone, Copy)]
struct Fetch {
    position: BatchPosition,
    line: u64,
    hits_tlb: bool,
    hits_cache: bool,
}

impl Hierarchy {
    pub(super) fn new(caches: &Caches) -> Self {
        Self {
            code: FirstLevel::new(caches.l1i, caches.itlb),
            data: FirstLevel::new(caches.l1d, caches.dtlb),
            l2: Outer::new(caches.l2),
            l3: caches.l3.map(Outer::new),
            stlb: Outer::new(caches.stlb),
            streams: [0; STREAMS],
            last_miss: None,
            last_loader: None,
            last_slow_load: None,
            // With this much room a single step allocates nothing, and may be in a signal handler.
            missed_fetches: Vec::with_capacity(1),
            misses: Vec::with_capacity(16),
        }
    }

    pub(super) fn has_l3(&self) -> bool {
        self.l3.is_some()
    }

    /// Makes the fetches and accesses of `runs`.
    pub(super) fn run(&mut self, runs: &[Run<'_>], accesses: &[Access]) {
        self.begin();
        let mut next = 0;
        while let number = next + self.code.plain_fetches(&runs[next..])
            && let Some(Run { block, .. }) = runs.get(number)
        {
            for line in block.ip() >> LINE_BITS..(block.last_ip() >> LINE_BITS) + 1 {
                self.fetch(line, || {
                    BatchPosition::within(
                        runs,
                        number,
                        block.count_below(line << LINE_BITS),
                        accesses,
                    )
                });
            }
            next = number + 1;
        }
        // The pieces of a vector ask about the same run, one after the other.
        let last_found = Cell::new((0, 0));
        let share_a_run = |earlier: usize, later: usize| {
            let (start, end) = last_found.get();
            if !(start..end).contains(&earlier) {
                let number = runs.partition_point(|run| run.end_of_accesses() <= earlier);
                last_found.set((earlier, runs[number].end_of_accesses()));
            }
            later < last_found.get().1
        };
        self.serve(
            accesses,
            BatchPosition::of(runs, runs.len()).access as usize,
            true,
            share_a_run,
        );
    }

    /// Fetches one instruction, and makes its accesses.
    pub(super) fn step(&mut self, ip: u64, accesses: &[Access]) {
        self.begin();
        self.fetch(ip >> LINE_BITS, BatchPosition::default);
        self.serve(accesses, accesses.len(), true, |_, _| true);
    }

    /// Makes accesses that belong to no retired instruction, each on its own.
    pub(super) fn access_only(&mut self, accesses: &[Access]) {
        self.begin();
        self.serve(accesses, accesses.len(), false, |_, _| false);
    }

    fn begin(&mut self) {
        (self.last_miss, self.last_loader, self.last_slow_load) = (None, None, None);
        self.missed_fetches.clear();
        self.misses.clear();
    }

    fn fetch(&mut self, line: u64, position: impl FnOnce() -> BatchPosition) {
        let FirstLevel { cache, tlb, clock } = &mut self.code;
        *clock += 1;
        let (hits_tlb, hits_cache) = (tlb.hits(page_of(line), *clock), cache.hits(line, *clock));
        if !(hits_tlb && hits_cache) {
            self.missed_fetches.push(Fetch { position: position(), line, hits_tlb, hits_cache });
        }
    }

    /// Makes the first `count` accesses, and among them completes the fetches that missed.
    #[inline]
    fn serve(
        &mut self,
        accesses: &[Access],
        count: usize,
        loads_retire: bool,
        share_a_run: impl Fn(usize, usize) -> bool,
    ) {
        let share_an_instruction = |earlier: usize, later: usize| {
            let is_alike =
                |index: usize| accesses[index].instruction() == accesses[later].instruction();
            is_alike(later - 1) && is_alike(earlier) && share_a_run(earlier, later)
        };
        let mut made = 0;
        for number in 0..self.missed_fetches.len() + 1 {
            let fetch = self.missed_fetches.get(number).copied();
            let limit = fetch.map_or(count, |fetch| fetch.position.access as usize);
            self.access_all(accesses, made..limit, loads_retire, share_an_instruction);
            fetch.into_iter().for_each(|fetch| self.complete_fetch(fetch));
            made = limit;
        }
    }

    #[inline]
    fn access_all(
        &mut self,
        accesses: &[Access],
        Range { mut start, end }: Range<usize>,
        loads_retire: bool,
        share_an_instruction: impl Fn(usize, usize) -> bool,
    ) {
        while let index = start + self.data.plain_accesses(&accesses[start..end])
            && index < end
        {
            start = index + 1;
            let access = accesses[index];
            let (tlb_level, mut cache_level, is_hidden) = self.access(access);
            let is_own = |earlier: usize| share_an_instruction(earlier, index);
            // If an earlier piece of the same operand has missed, its lines come at no further cost.
            if self.last_miss.is_some_and(|it| is_own(it) && is_piece_of(accesses[it], access)) {
                cache_level = CacheLevel::L1;
            }
            let (retires, mut is_retired_load) = (loads_retire && !access.is_store(), false);
            if cache_level != CacheLevel::L1 {
                self.last_miss = Some(index);
                is_retired_load = retires && !self.last_loader.replace(index).is_some_and(is_own);
            } else if tlb_level == TlbLevel::FirstTlb {
                continue;
            }
            let wait = if is_hidden { cache_level.wait() / HIDDEN } else { cache_level.wait() };
            self.misses.push(Miss {
                position: BatchPosition::of_access(index),
                requester: if access.is_store() { Requester::Store } else { Requester::Load },
                cache_level,
                tlb_level,
                is_retired_load,
                is_timed: retires && !self.last_slow_load.replace(index).is_some_and(is_own),
                lost_cycles: (tlb_level.wait() + wait) as u32,
            });
        }
    }

    /// Makes one access, and also says whether most of its wait is hidden. An access that straddles
    /// lines counts once, as the slowest of them.
    #[inline(always)]
    fn access(&mut self, access: Access) -> (TlbLevel, CacheLevel, bool) {
        let (mut line, last) = (access.address() >> LINE_BITS, access.last_address() >> LINE_BITS);
        let (mut cache_level, mut is_hidden) = (CacheLevel::L1, access.is_store());
        self.data.clock += 1;
        let hits_tlb = self.data.tlb.hits(page_of(line), self.data.clock);
        let tlb_level = self.translate(hits_tlb, line);
        loop {
            if !self.data.cache.hits(line, self.data.clock) {
                cache_level = cache_level.max(self.supply(line));
                let stream = &mut self.streams[page_of(line) as usize % STREAMS];
                is_hidden |= core::mem::replace(stream, line).abs_diff(line) == 1;
            }
            if line == last {
                return (tlb_level, cache_level, is_hidden);
            }
            (line, self.data.clock) = (line + 1, self.data.clock + 1);
        }
    }

    fn complete_fetch(&mut self, Fetch { position, line, hits_tlb, hits_cache }: Fetch) {
        let tlb_level = self.translate(hits_tlb, line);
        let cache_level = if hits_cache { CacheLevel::L1 } else { self.supply(line) };
        self.misses.push(Miss {
            position,
            requester: Requester::Fetch,
            cache_level,
            tlb_level,
            is_retired_load: false,
            is_timed: false,
            lost_cycles: (tlb_level.wait() + cache_level.wait()) as u32,
        });
    }

    #[inline(always)]
    fn supply(&mut self, line: u64) -> CacheLevel {
        if self.l2.hits(line) {
            CacheLevel::L2
        } else if self.l3.as_mut().is_some_and(|l3| l3.hits(line)) {
            CacheLevel::L3
        } else {
            CacheLevel::Memory
        }
    }

    #[inline(always)]
    fn translate(&mut self, hits_first_tlb: bool, line: u64) -> TlbLevel {
        if hits_first_tlb {
            TlbLevel::FirstTlb
        } else if self.stlb.hits(page_of(line)) {
            TlbLevel::SecondTlb
        } else {
            TlbLevel::PageTables
        }
    }
}

/// QEMU reports a vector operand as several accesses of 8 bytes.
fn is_piece_of(first: Access, later: Access) -> bool {
    const WIDEST_OPERAND: u64 = 32;
    first.is_store() == later.is_store()
        && later.address().wrapping_sub(first.address()) < WIDEST_OPERAND
}
