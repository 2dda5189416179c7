//! The return addresses that compressed returns stand for.

use super::Gap;
use crate::code::{CHAIN_RETURNS, LONGEST_ROUTE, Route, StackChange};
use std::fmt;

/// The processor remembers 64 calls. A deeper stack here is harmless, and has to drop old
/// entries less often.
const CAPACITY: usize = 512;

#[derive(Clone)]
pub(super) struct Returns {
    pub(super) addresses: [u64; CAPACITY],
    pub(super) depth: usize,
    /// Why calls since the last PSB went unseen, if some may have.
    pub(super) unseen: Option<Gap>,
}

/// The depth of the stack, and its newest addresses, newest first.
type Top = (usize, [u64; CHAIN_RETURNS]);

impl Returns {
    /// Up to this depth, no route can fill the stack.
    pub(super) const ROOMY: usize = CAPACITY - LONGEST_ROUTE - 1;

    pub(super) fn new() -> Self {
        Self { addresses: [0; CAPACITY], depth: 0, unseen: None }
    }

    pub(super) fn clear(&mut self) {
        (self.depth, self.unseen) = (0, None);
    }

    pub(super) fn push(&mut self, address: u64) {
        if self.depth == CAPACITY {
            self.addresses.copy_within(CAPACITY / 2.., 0);
            self.depth = CAPACITY / 2;
        }
        self.addresses[self.depth] = address;
        self.depth += 1;
    }

    pub(super) fn pop(&mut self) -> Option<u64> {
        self.depth = self.depth.checked_sub(1)?;
        Some(self.addresses[self.depth])
    }

    /// Those of the addresses that are past the bottom mean nothing.
    #[inline(always)]
    pub(super) fn top(&self) -> Top {
        let below = |index: usize| self.addresses[self.depth.wrapping_sub(index + 1) % CAPACITY];
        (self.depth, std::array::from_fn(below))
    }

    /// What these routes have done to the stack, if it is little enough for a chain.
    pub(super) fn change_since(
        &self,
        (depth, popped): Top,
        routes: &[Route],
    ) -> Option<StackChange> {
        let (mut level, mut low, mut high, mut was_empty) = (depth, depth, depth, false);
        for route in routes {
            let next = level.checked_add_signed(route.calls.into());
            (level, was_empty) = (next.unwrap_or(0), was_empty || next.is_none());
            (low, high) = (low.min(level), high.max(level));
        }
        // A return that found the stack empty would take an address from a deeper one.
        let deepest = if was_empty { depth } else { Self::ROOMY.checked_sub(high - depth)? };
        let (pops, pushes) = (depth - low, level - low);
        (pops <= CHAIN_RETURNS && pushes <= CHAIN_RETURNS && high <= Self::ROOMY).then_some(
            StackChange {
                popped,
                pushed: *self.addresses[low..].first_chunk()?,
                pops: pops as u8,
                pushes: pushes as u8,
                deepest: deepest as u16,
            },
        )
    }

    /// Makes the change if it fits this stack, and says whether it did. Only that takes a branch.
    #[inline(always)]
    pub(super) fn apply(&mut self, change: &StackChange) -> bool {
        let ((depth, top), pops) = (self.top(), usize::from(change.pops));
        let mut fits = (pops <= depth) & (depth <= change.deepest.into());
        for (index, (found, wanted)) in top.iter().zip(&change.popped).enumerate() {
            fits &= (index >= pops) | (found == wanted);
        }
        if fits {
            self.addresses[depth - pops..][..CHAIN_RETURNS].copy_from_slice(&change.pushed);
            self.depth = depth - pops + usize::from(change.pushes);
        }
        fits
    }

    fn live(&self) -> (&[u64], Option<Gap>) {
        (&self.addresses[..self.depth], self.unseen)
    }
}

impl PartialEq for Returns {
    fn eq(&self, other: &Self) -> bool {
        self.live() == other.live()
    }
}

impl fmt::Debug for Returns {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.live().fmt(f)
    }
}
