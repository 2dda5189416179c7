//! The first-level caches and TLBs, and the tight loops that pass their plain hits.

use super::cache::Inner;
use crate::access::Access;
use crate::block::Run;
use crate::lines::{LINE_BITS, page_of};
use crate::machine::Geometry;
use alloc::boxed::Box;

/// The side for code, or that for data.
pub(super) struct FirstLevel {
    pub(super) cache: Box<Inner>,
    pub(super) tlb: Box<Inner>,
    /// Orders the uses of both.
    pub(super) clock: u64,
}

// The loops are out of line so that all of their state stays in registers.
impl FirstLevel {
    pub(super) fn new(cache: Geometry, tlb: Geometry) -> Self {
        Self { cache: Inner::new(cache), tlb: Inner::new(tlb), clock: 0 }
    }

    /// Fetches runs while each is at most two lines of one page, and plain hits. Returns how many.
    #[inline(never)]
    pub(super) fn plain_fetches(&mut self, runs: &[Run<'_>]) -> usize {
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
    pub(super) fn plain_accesses(&mut self, accesses: &[Access]) -> usize {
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
