//! Guessing where branches go.

use crate::instruction::Branch;
use crate::machine::designs::Design::{self, *};
use alloc::boxed::Box;

const MOST_COUNTERS: usize = 1 << 16;
const TARGETS: usize = 1 << 12;
const MOST_RETURNS: usize = 32;

/// A branch that ran.
#[derive(Clone, Copy)]
pub(super) struct Transfer {
    pub(super) kind: Branch,
    pub(super) ip: u64,
    pub(super) end_ip: u64,
    pub(super) next_ip: u64,
}

pub(super) struct Predictor {
    /// Saturating counters of two bits, of which the higher says "taken".
    counters: [u8; MOST_COUNTERS],
    counter_mask: u64,
    /// The latest conditional outcomes, the newest in bit 0.
    outcomes: u64,
    /// The low halves of indirect targets.
    targets: [u32; TARGETS],
    /// A hash of the latest indirect targets.
    path: u64,
    returns: [u64; MOST_RETURNS],
    return_mask: usize,
    depth: usize,
}

impl Predictor {
    pub(super) fn new(design: Design) -> Box<Self> {
        let (index_bits, returns) = match design {
            _ if design.within(IceLake, CoyoteCove) || design >= Gracemont => (16, MOST_RETURNS),
            _ if design.within(Haswell, Skylake) => (15, 16),
            _ => (13, 16),
        };
        Box::new(Self {
            counters: [1; MOST_COUNTERS],
            counter_mask: (1 << index_bits) - 1,
            outcomes: 0,
            targets: [0; TARGETS],
            path: 0,
            returns: [0; MOST_RETURNS],
            return_mask: returns - 1,
            depth: 0,
        })
    }

    pub(super) fn would_miss(&self, Transfer { kind, ip, next_ip, .. }: Transfer) -> bool {
        match kind {
            Branch::Taken | Branch::NotTaken => {
                (self.counters[self.counter(ip)] >= 2) != (kind == Branch::Taken)
            }
            Branch::IndirectJump | Branch::IndirectCall => {
                self.targets[self.target(ip)] != next_ip as u32
            }
            Branch::Return => self.returns[self.top()] != next_ip,
            Branch::Jump | Branch::Call | Branch::Far => false,
        }
    }

    /// Learns from a branch, and returns whether it was mispredicted.
    #[inline]
    pub(super) fn misses(&mut self, Transfer { kind, ip, end_ip, next_ip }: Transfer) -> bool {
        if matches!(kind, Branch::Taken | Branch::NotTaken) {
            return self.misses_condition(ip, kind == Branch::Taken);
        }
        if kind == Branch::Return {
            let missed = self.returns[self.top()] != next_ip;
            self.depth = self.depth.wrapping_sub(1);
            return missed;
        }
        if matches!(kind, Branch::Call | Branch::IndirectCall) {
            self.depth = self.depth.wrapping_add(1);
            self.returns[self.top()] = end_ip;
        }
        if !matches!(kind, Branch::IndirectJump | Branch::IndirectCall) {
            return false;
        }
        let guess = core::mem::replace(&mut self.targets[self.target(ip)], next_ip as u32);
        self.path = self.path << 4 ^ next_ip ^ next_ip >> 4 ^ next_ip >> 8;
        guess != next_ip as u32
    }

    /// Like [`misses`](Self::misses), for a conditional jump.
    #[inline]
    pub(super) fn misses_condition(&mut self, ip: u64, is_taken: bool) -> bool {
        const NEXT: [u8; 8] = [0, 1, 0, 2, 1, 3, 2, 3];
        let counter = &mut self.counters[self.counter(ip)];
        let old =
            core::mem::replace(counter, NEXT[usize::from(*counter << 1 | u8::from(is_taken)) % 8]);
        self.outcomes = self.outcomes << 1 | u64::from(is_taken);
        (old >= 2) != is_taken
    }

    #[inline]
    fn counter(&self, ip: u64) -> usize {
        ((ip ^ self.outcomes) & self.counter_mask) as usize % MOST_COUNTERS
    }

    #[inline]
    fn target(&self, ip: u64) -> usize {
        (ip ^ self.path) as usize % TARGETS
    }

    #[inline]
    fn top(&self) -> usize {
        (self.depth & self.return_mask) % MOST_RETURNS
    }
}
