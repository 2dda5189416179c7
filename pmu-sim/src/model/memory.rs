//! The way of a fetch or an access through the TLBs and the caches.

use super::cache::{Inner, Outer};
use super::timing::*;
use crate::access::Access;
use crate::machine::{Caches, Geometry};
use crate::tally::{Miss, Misses, Source};
use alloc::boxed::Box;

pub(super) const LINE_BITS: u32 = Geometry::LINE.ilog2();
const PAGE_BITS: u32 = 12;
const STREAMS: usize = 16;

/// The furthest place from which a request needed a line.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Supplier {
    L1,
    L2,
    L3,
    Memory,
}

pub(super) struct Memory {
    l1i: Box<Inner>,
    l1d: Box<Inner>,
    itlb: Box<Inner>,
    dtlb: Box<Inner>,
    l2: Outer,
    l3: Option<Outer>,
    stlb: Outer,
    /// Orders the uses of the first levels.
    clock: u64,
    /// The page of the last fetch. Using it again changes nothing in the TLB.
    code_page: u64,
    /// The line of data that last missed, by the low bits of its page.
    streams: [u64; STREAMS],
    pub(super) misses: Misses,
    pub(super) stalls: Stalls,
}

impl Memory {
    pub(super) fn new(caches: &Caches) -> Self {
        Self {
            l1i: Inner::new(caches.l1i),
            l1d: Inner::new(caches.l1d),
            itlb: Inner::new(caches.itlb),
            dtlb: Inner::new(caches.dtlb),
            l2: Outer::new(caches.l2),
            l3: caches.l3.map(Outer::new),
            stlb: Outer::new(caches.stlb),
            clock: 0,
            code_page: u64::MAX,
            streams: [0; STREAMS],
            misses: Misses::default(),
            stalls: Stalls::default(),
        }
    }

    /// Fetches from `first` to `last` if they are at most two lines, and plain hits. If not, each
    /// line must be given to [`fetch`](Self::fetch).
    #[inline]
    pub(super) fn fetches_at_once(&mut self, first: u64, last: u64) -> bool {
        if last.wrapping_sub(first) > 1 || page_of(first) != page_of(last) {
            return false;
        }
        self.clock += 2;
        let now = self.clock;
        if page_of(first) != self.code_page {
            if !self.itlb.hits_at_once(page_of(first), now) {
                return false;
            }
            self.code_page = page_of(first);
        }
        // To use one line twice is quicker than to ask whether there is a second.
        self.l1i.hits_at_once(first, now - 1) && self.l1i.hits_at_once(last, now)
    }

    /// Makes accesses while they are plain hits, and returns the rest.
    #[inline]
    pub(super) fn access_at_once<'a>(&mut self, mut accesses: &'a [Access]) -> &'a [Access] {
        let (dtlb, l1d, mut now) = (&mut *self.dtlb, &mut *self.l1d, self.clock);
        while let [access, rest @ ..] = accesses {
            let line = access.address() >> LINE_BITS;
            now += 1;
            if !(access.is_within_a_line()
                && dtlb.hits_at_once(page_of(line), now)
                && l1d.hits_at_once(line, now))
            {
                break;
            }
            accesses = rest;
        }
        self.clock = now;
        accesses
    }

    pub(super) fn fetch_would_hit(&self, line: u64) -> bool {
        self.itlb.holds(page_of(line)) && self.l1i.holds(line)
    }

    pub(super) fn access_would_hit(&self, access: Access) -> bool {
        let (first, last) = lines_of(access);
        self.dtlb.holds(page_of(first)) && (first..last + 1).all(|line| self.l1d.holds(line))
    }

    /// Returns the cycles lost.
    pub(super) fn fetch(&mut self, line: u64) -> u64 {
        (self.clock, self.code_page) = (self.clock + 1, page_of(line));
        let mut lost = 0;
        if !self.itlb.hits(page_of(line), self.clock) {
            lost += self.translate(Source::Fetch, page_of(line));
        }
        if !self.l1i.hits(line, self.clock) {
            let supplier = self.supply(line);
            lost += self.record(Source::Fetch, supplier);
        }
        self.stalls.fetch += lost;
        lost
    }

    /// Returns the cycles lost. An access that straddles lines is one, and as bad as its worst.
    /// So if an earlier piece of the same operand `has_missed`, its lines come at no further cost.
    pub(super) fn access(&mut self, access: Access, has_missed: bool) -> (u64, Supplier) {
        let source = if access.is_store() { Source::Store } else { Source::Load };
        let (first, last) = lines_of(access);
        let (mut lost, mut supplier, mut is_hidden) = (0, Supplier::L1, access.is_store());
        self.clock += 1;
        if !self.dtlb.hits(page_of(first), self.clock) {
            lost += self.translate(source, page_of(first));
        }
        for line in first..last + 1 {
            self.clock += 1;
            if !self.l1d.hits(line, self.clock) {
                supplier = supplier.max(self.supply(line));
                let stream = &mut self.streams[page_of(line) as usize % STREAMS];
                is_hidden |= core::mem::replace(stream, line).abs_diff(line) == 1;
            }
        }
        let supplier = if has_missed { Supplier::L1 } else { supplier };
        let wait = self.record(source, supplier);
        lost += if is_hidden { wait / HIDDEN } else { wait };
        self.stalls.data += lost;
        (lost, supplier)
    }

    /// Counts the misses on the way to `supplier`, and returns the wait for it.
    pub(super) fn record(&mut self, source: Source, supplier: Supplier) -> u64 {
        let last_level = if self.l3.is_some() { Supplier::L3 } else { Supplier::L2 };
        let misses = &mut self.misses[source as usize];
        misses[Miss::L1 as usize] += u64::from(supplier > Supplier::L1);
        misses[Miss::L2 as usize] += u64::from(supplier > Supplier::L2);
        misses[Miss::Inner as usize] += u64::from(supplier >= last_level);
        misses[Miss::LastLevel as usize] += u64::from(supplier > last_level);
        [0, FROM_L2, FROM_L3, FROM_MEMORY][supplier as usize]
    }

    fn supply(&mut self, line: u64) -> Supplier {
        if self.l2.hits(line) {
            Supplier::L2
        } else if self.l3.as_mut().is_some_and(|l3| l3.hits(line)) {
            Supplier::L3
        } else {
            Supplier::Memory
        }
    }

    fn translate(&mut self, source: Source, page: u64) -> u64 {
        let (misses, walks) = (&mut self.misses[source as usize], !self.stlb.hits(page));
        misses[Miss::FirstTlb as usize] += 1;
        misses[Miss::EveryTlb as usize] += u64::from(walks);
        if walks { FROM_PAGE_TABLES } else { FROM_SECOND_TLB }
    }
}

#[inline]
fn page_of(line: u64) -> u64 {
    line >> (PAGE_BITS - LINE_BITS)
}

#[inline]
fn lines_of(access: Access) -> (u64, u64) {
    (access.address() >> LINE_BITS, access.last_address() >> LINE_BITS)
}
