//! Telling the host which blocks the guest runs, and in which ring.
//!
//! QEMU translates code anew for each privilege level, so a block has one ring for life. It does not
//! tell a plugin which. That is worked out when the block first runs: from the block before it if
//! possible, and else by asking the host, which asks QEMU's own monitor.

use super::link::Link;
use super::opcodes;
use super::versions::InlineCounter;
use crate::system::wire::{Answer, Cause, CodeAddress, MOST_BLOCKS, Message, Reply, Stop, Watch};

/// After so many blocks that the host does not watch, it pays to translate everything again without
/// callbacks.
const MOST_UNWATCHED_RUNS: u64 = 30_000_000;
/// Addresses that differ only in so many bits are taken for one region.
const REGION_BITS: u32 = 30;

/// What is needed of a block each time that it runs.
#[derive(Clone, Copy, Default)]
struct Block {
    address: CodeAddress,
    /// The host's number for it, once it has run while watched.
    number: Option<u32>,
    /// Whether its last instruction can change the ring.
    ends_far: bool,
    /// Whether it is one repeated string instruction, and so runs once for each turn.
    is_rep_iteration: bool,
}

pub(super) struct Tracer {
    pub(super) started: InlineCounter,
    /// This and the next are in the order of translation.
    blocks: Vec<Block>,
    undescribed: Vec<Box<[u8]>>,
    described: u32,
    /// What is running. After an exit it has no number, and is where the guest stopped.
    current: Block,
    /// How many more instructions may start before a pause, if the host is watching.
    budget: Option<u64>,
    unwatched_runs: u64,
    /// The regions in which ring 0 has run, and so where an interrupt can lead.
    kernel_regions: Vec<u64>,
}

impl Tracer {
    pub(super) fn new(started: InlineCounter) -> Self {
        Self {
            started,
            blocks: Vec::new(),
            undescribed: Vec::new(),
            described: 0,
            current: Block::default(),
            budget: None,
            unwatched_runs: 0,
            kernel_regions: Vec::new(),
        }
    }

    pub(super) fn is_watched(&self) -> bool {
        self.budget.is_some()
    }

    pub(super) fn has_been_unwatched_for_long(&self) -> bool {
        self.unwatched_runs >= MOST_UNWATCHED_RUNS
    }

    pub(super) fn is_full(&self) -> bool {
        self.blocks.len() >= MOST_BLOCKS
    }

    /// Takes a block's `code`, whose last instruction starts at `last`. Returns its index.
    pub(super) fn add(&mut self, ip: u64, code: Vec<u8>, last: usize) -> usize {
        self.blocks.push(Block {
            address: CodeAddress { ip, is_user: false },
            number: None,
            ends_far: opcodes::is_far(&code[last + 1..]),
            is_rep_iteration: last == 0 && opcodes::repeats(&code[1..]),
        });
        self.undescribed.push(code.into());
        self.blocks.len() - 1
    }

    /// QEMU has thrown all its translations away.
    pub(super) fn forget(&mut self, link: &mut Link) {
        self.end_block(link);
        link.tell(Message::Forget);
        self.blocks.clear();
        self.undescribed.clear();
        (self.described, self.unwatched_runs) = (0, 0);
    }

    #[inline]
    pub(super) fn start_block(&mut self, cpu: u32, index: usize, link: &mut Link) {
        if self.budget.is_none() {
            self.unwatched_runs += 1;
            return;
        }
        let before = self.current.number;
        self.end_block(link);
        if self.blocks[index].number.is_none() {
            self.describe(index, link);
        }
        let block = self.blocks[index];
        if block.is_rep_iteration && block.number == before {
            // Only the last iteration retires, so the one before must not count against the budget.
            self.budget = self.budget.map(|budget| budget.saturating_add(1));
        }
        if self.budget == Some(0) {
            self.stop(cpu, Stop { address: block.address, length: 0, cause: Cause::Pause }, link);
        }
        let number = if self.is_watched() { block.number } else { None };
        self.current = Block { number, ..block };
    }

    #[inline]
    fn end_block(&mut self, link: &mut Link) {
        let started = self.started.take();
        if let Some(number) = self.current.number.take()
            && started != 0
        {
            link.tell(Message::Ran(number, started as u32));
            self.budget = self.budget.map(|budget| budget.saturating_sub(started));
        }
    }

    /// Lets the host catch up with the guest.
    #[cold]
    pub(super) fn stop(&mut self, cpu: u32, stop: Stop, link: &mut Link) -> Answer {
        self.end_block(link);
        let Reply(answer, watch) = link.ask(Message::Stop(cpu, stop));
        self.current = Block { address: stop.address, ..Block::default() };
        self.budget = None;
        if let Watch::For(instructions) = watch {
            (self.budget, self.unwatched_runs) = (Some(instructions), 0);
            self.note_region(stop.address);
        }
        answer
    }

    /// The machine has been reset.
    pub(super) fn reset(&mut self) {
        (self.current, self.budget) = (Block::default(), None);
    }

    #[cold]
    fn describe(&mut self, index: usize, link: &mut Link) {
        let (ip, was_user) = (self.blocks[index].address.ip, self.current.address.is_user);
        let may_be_a_handler = was_user && self.kernel_regions.contains(&(ip >> REGION_BITS));
        let is_user = match self.current.ends_far || may_be_a_handler {
            true => link.ask(Message::AskLevel).0 != Answer::Value(0),
            false => was_user,
        };
        let address = CodeAddress { ip, is_user };
        self.note_region(address);
        link.tell(Message::Block(address, &std::mem::take(&mut self.undescribed[index])));
        self.blocks[index] = Block { address, number: Some(self.described), ..self.blocks[index] };
        self.described += 1;
    }

    fn note_region(&mut self, address: CodeAddress) {
        if !address.is_user && !self.kernel_regions.contains(&(address.ip >> REGION_BITS)) {
            self.kernel_regions.push(address.ip >> REGION_BITS);
        }
    }
}
