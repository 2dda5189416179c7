//! A small model of a core: its caches, TLBs and branch predictors, and the time that they cost.
//!
//! A block leaves it in the same state as its instructions would, one by one.

mod cache;
mod memory;
mod predictor;
mod timing;

use crate::access::Access;
use crate::block::Block;
use crate::instruction::{Branch, Instruction};
use crate::machine::Caches;
use crate::machine::designs::Design;
use crate::tally::{Room, Source, Tally};
use alloc::boxed::Box;
use core::hint::select_unpredictable;
use core::ops::Range;
use memory::{LINE_BITS, Memory, Supplier};
use predictor::{Predictor, Transfer};
use timing::Timing;

pub(crate) struct Model {
    memory: Memory,
    predictor: Box<Predictor>,
    timing: Timing,
    mispredicted: [u64; 8],
    /// What is left of the [`Room`]. Only what was found to fit may rely on them.
    slots_left: u64,
    mishaps_left: u64,
}

impl Model {
    pub(crate) fn new(design: Design, caches: &Caches) -> Self {
        Self {
            memory: Memory::new(caches),
            predictor: Predictor::new(design),
            timing: Timing::new(design.width().into()),
            mispredicted: [0; 8],
            slots_left: 0,
            mishaps_left: 0,
        }
    }

    pub(crate) fn allow(&mut self, room: &Room) {
        (self.slots_left, self.mishaps_left) = (room.slots, room.mishaps);
    }

    /// Whether the block fits even if everything in it goes wrong.
    #[inline]
    pub(crate) fn surely_fits(&self, block: &Block, accesses: &[Access]) -> bool {
        // Two more lines than whole ones, and the branch, which costs less than a miss.
        let lines = block.last_ip().wrapping_sub(block.ip()) >> LINE_BITS;
        self.has_room(self.least_slots(block), accesses.len() as u64 + lines + 3)
    }

    /// Like [`surely_fits`](Self::surely_fits), but looks at what would hit. Without this, all of
    /// the last thousand cycles of each period would be retired singly.
    pub(crate) fn fits(&self, block: &Block, next_ip: u64, accesses: &[Access]) -> bool {
        // After one miss, what is present now may have been evicted.
        let misses = lines(block).skip_while(|&line| self.memory.fetch_would_hit(line)).count()
            + accesses.iter().skip_while(|&&access| self.memory.access_would_hit(access)).count();
        let wrong = transfer(block, next_ip).is_some_and(|it| self.predictor.would_miss(it));
        let slots = self.least_slots(block) + u64::from(wrong) * self.timing.misprediction;
        self.has_room(slots, misses as u64) && misses as u64 + u64::from(wrong) <= self.mishaps_left
    }

    #[inline]
    pub(crate) fn has_room(&self, slots: u64, misses: u64) -> bool {
        slots + misses * self.timing.worst_miss <= self.slots_left && misses <= self.mishaps_left
    }

    /// What the block takes of the room if nothing goes wrong. It is charged for a taken branch.
    #[inline]
    fn least_slots(&self, block: &Block) -> u64 {
        block.len() as u64 * self.timing.instruction
            + block.heavy() * self.timing.heavy
            + self.timing.taken_branch
    }

    /// Runs a block that fits.
    #[inline]
    pub(crate) fn run(&mut self, block: &Block, next_ip: u64, accesses: &[Access]) {
        self.slots_left -= self.least_slots(block);
        let mut accesses = accesses;
        if !self.memory.fetches_at_once(block.ip() >> LINE_BITS, block.last_ip() >> LINE_BITS) {
            accesses = self.fetch_in_order(block, accesses);
        }
        let rest = self.memory.access_at_once(accesses);
        if !rest.is_empty() {
            self.access_in(block, rest);
        }
        // What is hard to guess for the model is as hard for the host, so no jump depends on it.
        let wrong = if block.branch() == Some(Branch::NotTaken) {
            let is_taken = next_ip != block.end_ip();
            let wrong = self.predictor.misses_condition(block.last_ip(), is_taken);
            let kind = select_unpredictable(is_taken, Branch::Taken, Branch::NotTaken);
            self.mispredicted[kind as usize] += u64::from(wrong);
            wrong
        } else {
            transfer(block, next_ip).is_some_and(|transfer| self.predict(transfer))
        };
        self.slots_left -= select_unpredictable(wrong, self.timing.misprediction, 0);
        self.mishaps_left -= u64::from(wrong);
    }

    /// Runs one instruction, whether or not it fits.
    pub(crate) fn step(&mut self, instruction: &Instruction, accesses: &[Access]) {
        let Instruction { ip, next_ip, length, loads, .. } = *instruction;
        self.memory.fetch(ip >> LINE_BITS);
        self.access(accesses, |_| loads.then_some(0));
        if let Some(kind) = instruction.branch {
            self.predict(Transfer { kind, ip, end_ip: ip.wrapping_add(length.into()), next_ip });
        }
    }

    /// Makes accesses that belong to no retired instruction, whether or not they fit.
    #[inline]
    pub(crate) fn touch(&mut self, accesses: &[Access]) {
        let rest = self.memory.access_at_once(accesses);
        if !rest.is_empty() {
            self.access(rest, |_| None);
        }
    }

    /// Adds what went wrong since the last call to a tally of what ran, and times it.
    pub(crate) fn complete(&mut self, tally: &mut Tally) {
        tally.misses = core::mem::take(&mut self.memory.misses);
        tally.mispredicted = core::mem::take(&mut self.mispredicted);
        self.timing.time(tally, core::mem::take(&mut self.memory.stalls));
    }

    #[inline]
    fn predict(&mut self, transfer: Transfer) -> bool {
        let wrong = self.predictor.misses(transfer);
        self.mispredicted[transfer.kind as usize] += u64::from(wrong);
        wrong
    }

    /// Fetches a block. Code and data share the later levels, so before a line that misses, the
    /// accesses of earlier instructions are made. Returns the other accesses.
    #[inline(never)]
    fn fetch_in_order<'a>(&mut self, block: &Block, mut accesses: &'a [Access]) -> &'a [Access] {
        for line in lines(block) {
            if self.memory.fetches_at_once(line, line) {
                continue;
            }
            let earlier = block.count_below(line << LINE_BITS);
            let made = accesses.iter().take_while(|access| access.instruction() < earlier).count();
            self.access_in(block, &accesses[..made]);
            accesses = &accesses[made..];
            let lost = self.memory.fetch(line);
            self.spend(lost);
        }
        accesses
    }

    #[inline(never)]
    fn access_in(&mut self, block: &Block, accesses: &[Access]) {
        self.access(accesses, |access| {
            Some(access.instruction()).filter(|&index| block.loads_at(index))
        });
    }

    /// `loader` tells apart the instructions that retire as loads.
    fn access(&mut self, mut accesses: &[Access], loader: impl Fn(Access) -> Option<usize>) {
        let (mut last_to_miss, mut missed) = (None, None);
        while let &[access, ref rest @ ..] = accesses {
            let has_missed = missed.is_some_and(|first| is_piece_of(first, access));
            let (lost, supplier) = self.memory.access(access, has_missed);
            missed = if supplier == Supplier::L1 { missed } else { Some(access) };
            self.spend(lost);
            if supplier != Supplier::L1
                && !access.is_store()
                && let Some(loader) = loader(access)
                && last_to_miss.replace(loader) != Some(loader)
            {
                self.memory.record(Source::RetiredLoad, supplier);
            }
            accesses = self.memory.access_at_once(rest);
        }
    }

    /// Every miss costs at least a cycle.
    fn spend(&mut self, cycles: u64) {
        self.slots_left = self.slots_left.saturating_sub(cycles * self.timing.width);
        self.mishaps_left = self.mishaps_left.saturating_sub(u64::from(cycles != 0));
    }
}

/// QEMU reports a vector operand as several accesses of 8 bytes.
fn is_piece_of(first: Access, later: Access) -> bool {
    const WIDEST_OPERAND: u64 = 32;
    (first.instruction(), first.is_store()) == (later.instruction(), later.is_store())
        && later.address().wrapping_sub(first.address()) < WIDEST_OPERAND
}

/// The lines in which the block's instructions start.
fn lines(block: &Block) -> Range<u64> {
    block.ip() >> LINE_BITS..(block.last_ip() >> LINE_BITS) + 1
}

#[inline]
fn transfer(block: &Block, next_ip: u64) -> Option<Transfer> {
    let kind = block.branch_to(next_ip)?;
    Some(Transfer { kind, ip: block.last_ip(), end_ip: block.end_ip(), next_ip })
}
