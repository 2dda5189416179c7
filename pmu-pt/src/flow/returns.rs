//! The return addresses that compressed returns stand for.

use super::Gap;
use crate::code::LONGEST_ROUTE;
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
