//! Guessing where branches go.

use super::BATCH;
use crate::block::Run;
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
    counter_mask: u16,
    /// Whether the latest conditional jumps fell through, with the newest in bit 0.
    outcomes: u16,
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
            counter_mask: u16::MAX >> (16 - index_bits),
            outcomes: u16::MAX,
            targets: [0; TARGETS],
            path: 0,
            returns: [0; MOST_RETURNS],
            return_mask: returns - 1,
            depth: 0,
        })
    }

    /// Learns from the branches of `runs`, and lists the numbers of those that were mispredicted.
    #[inline(never)]
    pub(super) fn run(&mut self, runs: &[Run<'_>], mispredicted: &mut [u16; BATCH]) -> usize {
        let (mut outcomes, mask, mut count) = (self.outcomes, self.counter_mask, 0);
        for (number, &Run { block, next_ip, branch, .. }) in runs.iter().enumerate() {
            let ip = block.last_ip();
            let is_wrong = match branch {
                Some(kind @ (Branch::Taken | Branch::NotTaken)) => {
                    self.misses_condition(&mut outcomes, mask, ip, kind)
                }
                _ => {
                    core::hint::cold_path();
                    let transfer = |kind| Transfer { kind, ip, end_ip: block.end_ip(), next_ip };
                    block.branch().is_some_and(|kind| self.misses_target(transfer(kind)))
                }
            };
            // A branch that the model mispredicts is as hard for the host to predict, so this code does not
            // branch on its outcome.
            mispredicted[count % BATCH] = number as u16;
            count += usize::from(is_wrong);
        }
        self.outcomes = outcomes;
        count
    }

    /// Learns from a branch, and returns whether it was mispredicted.
    pub(super) fn misses(&mut self, transfer @ Transfer { kind, ip, .. }: Transfer) -> bool {
        if !matches!(kind, Branch::Taken | Branch::NotTaken) {
            return self.misses_target(transfer);
        }
        let mut outcomes = self.outcomes;
        let is_wrong = self.misses_condition(&mut outcomes, self.counter_mask, ip, kind);
        self.outcomes = outcomes;
        is_wrong
    }

    #[inline(always)]
    fn misses_target(&mut self, Transfer { kind, ip, end_ip, next_ip }: Transfer) -> bool {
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

    /// The caller holds the `outcomes` and the `mask`, so that a loop keeps them in registers.
    #[inline(always)]
    fn misses_condition(&mut self, outcomes: &mut u16, mask: u16, ip: u64, kind: Branch) -> bool {
        // By the counter, and then by whether the jump fell through.
        const NEXT: [u8; 8] = [1, 0, 2, 0, 3, 1, 3, 2];
        const IS_WRONG: [bool; 8] = [true, false, true, false, false, true, false, true];
        let fell_through = u8::from(kind == Branch::NotTaken);
        let counter = &mut self.counters[usize::from((ip as u16 ^ *outcomes) & mask)];
        let case = usize::from(*counter * 2 + fell_through) % 8;
        (*counter, *outcomes) = (NEXT[case], *outcomes << 1 | u16::from(fell_through));
        IS_WRONG[case]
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
