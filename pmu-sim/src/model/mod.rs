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
        let lines = block.ip() >> LINE_BITS..(block.last_ip() >> LINE_BITS) + 1;
        let misses = lines.skip_while(|&line| self.memory.fetch_would_hit(line)).count()
            + accesses.iter().skip_while(|&&access| self.memory.access_would_hit(access)).count();
        let wrong = transfer(block, next_ip).is_some_and(|it| self.predictor.would_miss(it));
        let slots = self.least_slots(block)
            + self.timing.taken_branch
            + u64::from(wrong) * self.timing.misprediction;
        self.has_room(slots, misses as u64) && misses as u64 + u64::from(wrong) <= self.mishaps_left
    }

    #[inline]
    pub(crate) fn has_room(&self, slots: u64, misses: u64) -> bool {
        slots + misses * self.timing.worst_miss <= self.slots_left && misses <= self.mishaps_left
    }

    #[inline]
    fn least_slots(&self, block: &Block) -> u64 {
        block.len() as u64 * self.timing.instruction + block.heavy() * self.timing.heavy
    }

    /// Runs a block that fits.
    #[inline]
    pub(crate) fn run(&mut self, block: &Block, next_ip: u64, accesses: &[Access]) {
        let mut slots = self.least_slots(block);
        let (mut line, last) = (block.ip() >> LINE_BITS, block.last_ip() >> LINE_BITS);
        let mut accesses = accesses;
        while line <= last {
            if !self.memory.fetches_at_once(line) {
                accesses = self.fetch_in_order(block, line, accesses);
            }
            line += 1;
        }
        let rest = self.memory.access_at_once(accesses);
        if !rest.is_empty() {
            self.access_in(block, rest);
        }
        if let Some(transfer) = transfer(block, next_ip) {
            let wrong = self.predict(transfer);
            slots += u64::from(transfer.kind != Branch::NotTaken) * self.timing.taken_branch
                + wrong * self.timing.misprediction;
            self.mishaps_left -= wrong;
        }
        self.slots_left -= slots;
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
    fn predict(&mut self, transfer: Transfer) -> u64 {
        let wrong = u64::from(self.predictor.misses(transfer));
        self.mispredicted[transfer.kind as usize] += wrong;
        wrong
    }

    /// Code and data share the later levels, so the accesses of earlier instructions must get there
    /// first. Returns the other accesses.
    #[cold]
    fn fetch_in_order<'a>(
        &mut self,
        block: &Block,
        line: u64,
        accesses: &'a [Access],
    ) -> &'a [Access] {
        let earlier = block.count_below(line << LINE_BITS);
        let made = accesses.iter().take_while(|access| access.instruction() < earlier).count();
        self.access_in(block, &accesses[..made]);
        let lost = self.memory.fetch(line);
        self.spend(lost);
        &accesses[made..]
    }

    #[inline(never)]
    fn access_in(&mut self, block: &Block, accesses: &[Access]) {
        self.access(accesses, |access| {
            Some(access.instruction()).filter(|&index| block.loads_at(index))
        });
    }

    /// `loader` tells apart the instructions that retire as loads.
    fn access(&mut self, mut accesses: &[Access], loader: impl Fn(Access) -> Option<usize>) {
        let mut last_to_miss = None;
        while let &[access, ref rest @ ..] = accesses {
            let (lost, supplier) = self.memory.access(access);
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

#[inline]
fn transfer(block: &Block, next_ip: u64) -> Option<Transfer> {
    let kind = block.branch_to(next_ip)?;
    Some(Transfer { kind, ip: block.last_ip(), end_ip: block.end_ip(), next_ip })
}
