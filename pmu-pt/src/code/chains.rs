//! Chains: all the routes of a few dozen bytes of trace, joined into one.
//!
//! Following routes costs the host a mispredicted branch for most packets, and a sink's loop over the
//! blocks of a route costs another. Programs repeat themselves, so the same bytes often come again at the
//! same address. A chain then does their work with one lookup, and gives the sink one long run.

use super::Row;
use super::blocks::Id;
use super::route::{Lists, Route};
use rustc_hash::FxBuildHasher;
use std::hash::BuildHasher;

/// The most bytes that a chain covers.
pub(crate) const CHAIN_BYTES: usize = 32;
/// The most return addresses that a chain takes from the stack, and the most that it leaves there.
pub(crate) const CHAIN_RETURNS: usize = 8;

const SLOTS: usize = 1 << 16;
/// When the chains take more bytes than this, they are forgotten.
const BUDGET: usize = 8 << 20;

/// After so many more misses than hits, the trace is taken not to repeat itself, and no chain is looked
/// for in the next `PAUSE` bytes.
const PATIENCE: u32 = 2048;
const PAUSE: usize = 512 << 10;

/// All that decides what the next packets do, but for the return stack.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct ChainKey {
    pub(crate) bytes: [u8; CHAIN_BYTES],
    pub(crate) last_ip: u64,
    pub(crate) start: Id,
}

impl ChainKey {
    /// Its slot, and a tag that tells it from most others there.
    #[inline(always)]
    fn place(&self) -> (usize, u32) {
        let hash = FxBuildHasher.hash_one(self);
        (hash as usize % SLOTS, (hash >> 32) as u32)
    }
}

/// What a chain needs of the return stack, and what it does to it.
pub(crate) struct StackChange {
    /// The addresses that it takes off, newest first, and those that it then leaves, oldest first.
    pub(crate) popped: [u64; CHAIN_RETURNS],
    pub(crate) pushed: [u64; CHAIN_RETURNS],
    pub(crate) pops: u8,
    pub(crate) pushes: u8,
    /// The greatest depth from which it does the same.
    pub(crate) deepest: u16,
}

/// The state of the hot loop after a chain.
pub(crate) struct ChainEnd {
    pub(crate) last_ip: u64,
    pub(crate) row: Row,
    /// The block of that row.
    pub(crate) block: Id,
    /// From the chain's first byte to the next packet, and to the last one that moved the flow.
    pub(crate) at: u8,
    pub(crate) last_at: u8,
}

pub(crate) struct Chain {
    key: ChainKey,
    /// It is only to be reported.
    pub(crate) route: Route,
    pub(crate) stack: StackChange,
    pub(crate) end: ChainEnd,
}

#[derive(Default)]
pub(crate) struct Chains {
    /// For each slot, the index of a chain, and the tag of the last key that had none. An index may be stale.
    /// It is empty until the first miss, since some traces are decoded in thousands of short stretches.
    slots: Vec<(u32, u32)>,
    chains: Vec<Chain>,
    pub(super) lists: Lists,
    excess_misses: u32,
    /// For so many more bytes, no chain is to be looked for.
    pub(crate) pause: usize,
}

impl Chains {
    pub(super) fn clear(&mut self) {
        self.chains.clear();
        self.lists.clear();
    }

    #[inline(always)]
    pub(crate) fn find(&self, key: &ChainKey) -> Option<&Chain> {
        let &(index, _) = self.slots.get(key.place().0)?;
        self.chains.get(index as usize).filter(|chain| chain.key == *key)
    }

    /// Notes a miss that came after so many hits, and says whether to make a chain for it. Most keys never
    /// come again, so one is made only the second time.
    #[inline]
    pub(crate) fn miss(&mut self, key: &ChainKey, hits: u32) -> bool {
        self.excess_misses = self.excess_misses.saturating_sub(hits) + 1;
        if self.excess_misses == PATIENCE {
            (self.excess_misses, self.pause) = (0, PAUSE);
        }
        if self.slots.is_empty() {
            self.slots = vec![(0, 0); SLOTS];
        }
        let (slot, tag) = key.place();
        std::mem::replace(&mut self.slots[slot].1, tag) == tag
    }

    /// Keeps a chain of these routes, whose blocks are in `lists`, unless it is too long.
    pub(crate) fn add(
        &mut self,
        key: ChainKey,
        routes: &[Route],
        lists: &Lists,
        stack: StackChange,
        end: ChainEnd,
    ) {
        if size_of_val(&*self.chains) + self.lists.bytes() > BUDGET {
            self.clear();
        }
        if let Some(route) = self.lists.join(routes, lists) {
            self.slots[key.place().0] = (self.chains.len() as u32, 0);
            self.chains.push(Chain { key, route, stack, end });
        }
    }
}
