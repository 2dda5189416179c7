//! The way of fetches and accesses through the TLBs and the caches.
//!
//! Nothing that data does changes the first level for code. So a batch's fetches are all made first,
//! in one tight loop. Those that miss go on to the shared levels in their turn among the accesses.

use super::cache::{Inner, Outer};
use super::mishap::{Mishap, Place, Supplier, Translator};
use super::timing::HIDDEN;
use crate::access::Access;
use crate::block::Run;
use crate::machine::{Caches, Geometry};
use crate::tally::Source;
use alloc::boxed::Box;
use alloc::vec::Vec;
use core::ops::Range;

const LINE_BITS: u32 = Geometry::LINE.ilog2();
const PAGE_BITS: u32 = 12;
const STREAMS: usize = 16;

pub(super) struct Memory {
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
    missed_fetches: Vec<Fetch>,
    /// Those of the last call, in order.
    pub(super) mishaps: Vec<Mishap>,
}

/// The side for code, or that for data.
struct FirstLevel {
    cache: Box<Inner>,
    tlb: Box<Inner>,
    /// Orders the uses of both.
    clock: u64,
}

#[derive(Clone, Copy)]
struct Fetch {
    place: Place,
    line: u64,
    hits_tlb: bool,
    hits_cache: bool,
}

impl Memory {
    pub(super) fn new(caches: &Caches) -> Self {
        let side =
            |cache, tlb| FirstLevel { cache: Inner::new(cache), tlb: Inner::new(tlb), clock: 0 };
        Self {
            code: side(caches.l1i, caches.itlb),
            data: side(caches.l1d, caches.dtlb),
            l2: Outer::new(caches.l2),
            l3: caches.l3.map(Outer::new),
            stlb: Outer::new(caches.stlb),
            streams: [0; STREAMS],
            last_miss: None,
            last_loader: None,
            // With this much room a single step allocates nothing, and may be in a signal handler.
            missed_fetches: Vec::with_capacity(1),
            mishaps: Vec::with_capacity(16),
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
                    Place::within(runs, number, block.count_below(line << LINE_BITS), accesses)
                });
            }
            next = number + 1;
        }
        // Whether an earlier access is of the same run. It is seldom asked.
        let share_a_run = |earlier: usize, later: usize| {
            let next_run = runs.partition_point(|run| run.end_of_accesses as usize <= earlier);
            later < runs[next_run].end_of_accesses as usize
        };
        self.serve(accesses, Place::of(runs, runs.len()).access as usize, true, share_a_run);
    }

    /// Fetches one instruction, and makes its accesses.
    pub(super) fn step(&mut self, ip: u64, accesses: &[Access]) {
        self.begin();
        self.fetch(ip >> LINE_BITS, Place::default);
        self.serve(accesses, accesses.len(), true, |_, _| true);
    }

    /// Makes accesses that belong to no retired instruction, each on its own.
    pub(super) fn touch(&mut self, accesses: &[Access]) {
        self.begin();
        self.serve(accesses, accesses.len(), false, |_, _| false);
    }

    fn begin(&mut self) {
        (self.last_miss, self.last_loader) = (None, None);
        self.missed_fetches.clear();
        self.mishaps.clear();
    }

    fn fetch(&mut self, line: u64, place: impl FnOnce() -> Place) {
        let FirstLevel { cache, tlb, clock } = &mut self.code;
        *clock += 1;
        let (hits_tlb, hits_cache) = (tlb.hits(page_of(line), *clock), cache.hits(line, *clock));
        if !(hits_tlb && hits_cache) {
            self.missed_fetches.push(Fetch { place: place(), line, hits_tlb, hits_cache });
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
            let limit = fetch.map_or(count, |fetch| fetch.place.access as usize);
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
            let (translator, mut supplier, is_hidden) = self.access(access);
            let is_own = |earlier: usize| share_an_instruction(earlier, index);
            // If an earlier piece of the same operand has missed, its lines come at no further cost.
            if self.last_miss.is_some_and(|it| is_own(it) && is_piece_of(accesses[it], access)) {
                supplier = Supplier::L1;
            }
            let mut is_retired_load = false;
            if supplier != Supplier::L1 {
                self.last_miss = Some(index);
                is_retired_load = loads_retire
                    && !access.is_store()
                    && !self.last_loader.replace(index).is_some_and(is_own);
            } else if translator == Translator::FirstTlb {
                continue;
            }
            let wait = if is_hidden { supplier.wait() / HIDDEN } else { supplier.wait() };
            self.mishaps.push(Mishap {
                place: Place::of_access(index),
                source: if access.is_store() { Source::Store } else { Source::Load },
                supplier,
                translator,
                is_retired_load,
                lost_cycles: (translator.wait() + wait) as u32,
            });
        }
    }

    /// Also says whether most of the wait is hidden. An access that straddles lines is one, and as
    /// bad as its worst.
    #[inline(always)]
    fn access(&mut self, access: Access) -> (Translator, Supplier, bool) {
        let (mut line, last) = (access.address() >> LINE_BITS, access.last_address() >> LINE_BITS);
        let (mut supplier, mut is_hidden) = (Supplier::L1, access.is_store());
        self.data.clock += 1;
        let hits_tlb = self.data.tlb.hits(page_of(line), self.data.clock);
        let translator = self.translate(hits_tlb, line);
        loop {
            if !self.data.cache.hits(line, self.data.clock) {
                supplier = supplier.max(self.supply(line));
                let stream = &mut self.streams[page_of(line) as usize % STREAMS];
                is_hidden |= core::mem::replace(stream, line).abs_diff(line) == 1;
            }
            if line == last {
                return (translator, supplier, is_hidden);
            }
            (line, self.data.clock) = (line + 1, self.data.clock + 1);
        }
    }

    fn complete_fetch(&mut self, Fetch { place, line, hits_tlb, hits_cache }: Fetch) {
        let translator = self.translate(hits_tlb, line);
        let supplier = if hits_cache { Supplier::L1 } else { self.supply(line) };
        let lost_cycles = (translator.wait() + supplier.wait()) as u32;
        let (source, is_retired_load) = (Source::Fetch, false);
        self.mishaps.push(Mishap {
            place,
            source,
            supplier,
            translator,
            is_retired_load,
            lost_cycles,
        });
    }

    #[inline(always)]
    fn supply(&mut self, line: u64) -> Supplier {
        if self.l2.hits(line) {
            Supplier::L2
        } else if self.l3.as_mut().is_some_and(|l3| l3.hits(line)) {
            Supplier::L3
        } else {
            Supplier::Memory
        }
    }

    #[inline(always)]
    fn translate(&mut self, hits_first_tlb: bool, line: u64) -> Translator {
        if hits_first_tlb {
            Translator::FirstTlb
        } else if self.stlb.hits(page_of(line)) {
            Translator::SecondTlb
        } else {
            Translator::PageTables
        }
    }
}

// These two loops are out of line so that all of their state stays in registers.
impl FirstLevel {
    /// Fetches runs while each is at most two lines of one page, and plain hits. Returns how many.
    #[inline(never)]
    fn plain_fetches(&mut self, runs: &[Run<'_>]) -> usize {
        let (cache, tlb, start) = (&mut *self.cache, &mut *self.tlb, self.clock + 1);
        self.clock += 2 * runs.len() as u64;
        // Using the page of the last fetch again changes nothing in the TLB.
        let mut page = u64::MAX;
        for (index, Run { block, .. }) in runs.iter().enumerate() {
            let now = start + 2 * index as u64;
            if block.plain_page != page {
                page = block.plain_page;
                if !tlb.hits_at_once(page, now) {
                    return index;
                }
            }
            // To use one line twice is quicker than to ask whether there is a second.
            if !(cache.hits_at_once(block.ip() >> LINE_BITS, now)
                && cache.hits_at_once(block.last_ip() >> LINE_BITS, now + 1))
            {
                return index;
            }
        }
        runs.len()
    }

    /// Makes accesses while they are plain hits, and returns how many.
    #[inline(never)]
    fn plain_accesses(&mut self, accesses: &[Access]) -> usize {
        let (cache, tlb, start) = (&mut *self.cache, &mut *self.tlb, self.clock + 1);
        self.clock += accesses.len() as u64;
        for (index, access) in accesses.iter().enumerate() {
            let (line, now) = (access.address() >> LINE_BITS, start + index as u64);
            if !(access.is_within_a_line()
                && tlb.hits_at_once(page_of(line), now)
                && cache.hits_at_once(line, now))
            {
                return index;
            }
        }
        accesses.len()
    }
}

/// The page of a block whose instructions start in at most two of its lines. For any other block,
/// a number that no TLB holds.
#[cfg(feature = "decode")]
pub(crate) fn plain_page(ip: u64, last_ip: u64) -> u64 {
    let (first, last) = (ip >> LINE_BITS, last_ip >> LINE_BITS);
    let is_plain = last.wrapping_sub(first) <= 1 && page_of(first) == page_of(last);
    if is_plain { page_of(first) } else { u64::MAX - 1 }
}

#[inline]
fn page_of(line: u64) -> u64 {
    line >> (PAGE_BITS - LINE_BITS)
}

/// QEMU reports a vector operand as several accesses of 8 bytes.
fn is_piece_of(first: Access, later: Access) -> bool {
    const WIDEST_OPERAND: u64 = 32;
    first.is_store() == later.is_store()
        && later.address().wrapping_sub(first.address()) < WIDEST_OPERAND
}
