//! The translations of one address space: placing them, linking them, and taking them out of use.
//!
//! Other threads may be running them all the while. So code is whole before anything leads to it, and live code
//! changes only by stores that a thread sees whole. Nothing is moved or freed until the whole cache is cleared.
//!
//! Every link to a block leads to its *entry*, the start of its first translation. Once the program's code has
//! changed, the entry is an INT3, and then a jump to the newest translation.

use super::arena::{Arena, LOOKUP, PAGE};
use super::assembler::{Assembler, Cause, Exit, INT3, JMP, JMP_BYTES, Next, Point};
use super::plan::{Kind, Logged, MOST_BYTES, Mask, Plan, Planner};
use super::syscalls::Watched;
use super::{Program, emit};
use foldhash::{HashMap, HashSet};
use iced_x86::FlowControl;
use pmu_sim::internal::Block;
use std::cell::OnceCell;
use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

/// A stop costs as much as translating several blocks, so each one also translates so many that may follow.
const BLOCKS_AHEAD: usize = 32;
/// No translation is longer than the first, and no landing than the second.
const LONGEST_CODE: u64 = 32 << 10;
const LONGEST_LANDING: u64 = 64;
/// A trap has a spare byte, so that the address after its INT3 is still its own.
const TRAP_BYTES: u64 = 2;

/// What reading a log needs of a block.
#[repr(C)] // The fields that each run needs come first.
pub(super) struct Translated {
    pub(super) ip: u64,
    pub(super) data_words: u16,
    pub(super) undo_words: u16,
    /// The registers whose old values it logs.
    pub(super) written: Mask,
    pub(super) kind: Kind,
    /// Many blocks never run, so this is decoded at first use.
    block: OnceCell<Block>,
    pub(super) bytes: Box<[u8]>,
    /// What each instruction logs.
    pub(super) logs: Box<[Logged]>,
}

impl Translated {
    #[inline]
    pub(super) fn block(&self) -> &Block {
        self.block.get().unwrap_or_else(|| self.decode())
    }

    #[cold]
    fn decode(&self) -> &Block {
        self.block.get_or_init(|| Block::decode(self.ip, &self.bytes))
    }
}

struct Entry {
    address: u64,
    /// The number of the translation that it leads to, if that is valid.
    current: Option<u32>,
    has_landing: bool,
}

pub(super) struct Cache {
    pub(super) arena: Arena,
    watched: Watched,
    planner: Planner,
    /// By their numbers.
    pub(super) blocks: Vec<Translated>,
    /// The address of each, in ascending order, and whether it checks the program's code.
    placed: Vec<(u64, bool)>,
    /// By the program's addresses.
    entries: HashMap<u64, Entry>,
    /// The addresses of those that are valid, by the numbers of their pages.
    by_page: BTreeMap<u64, Vec<u64>>,
    /// The sites of the exits that lead to a trap, by their targets.
    unlinked: HashMap<u64, Vec<u64>>,
    /// The addresses with no translation yet that an indirect branch is likely to lead to.
    awaiting_landings: HashSet<u64>,
    /// The target of each trap.
    traps: Vec<u64>,
    next_code: u64,
    next_landing: u64,
}

impl Cache {
    pub(super) fn new(arena: Arena, watched: Watched) -> Self {
        watched.write_tables(&arena);
        // An empty chain leads to the first landing.
        arena.write(arena.landings().start, &[INT3; TRAP_BYTES as usize]);
        let (blocks, placed, entries, by_page, unlinked, awaiting_landings, traps) =
            Default::default();
        let (next_code, next_landing) = (arena.code().start, arena.landings().start + TRAP_BYTES);
        let planner = Planner::new(arena.detail);
        Self {
            arena,
            watched,
            planner,
            blocks,
            placed,
            entries,
            by_page,
            unlinked,
            awaiting_landings,
            traps,
            next_code,
            next_landing,
        }
    }

    /// Forgets every translation. No thread may be in one, or have one in its log.
    pub(super) fn cleared(self) -> Self {
        self.arena.write(self.arena.base + LOOKUP, &vec![0; 4 << 16]);
        Self::new(self.arena, self.watched)
    }

    /// Whether there may be no room for another block.
    pub(super) fn is_full(&self) -> bool {
        let traps = self.traps.len() + 2 * BLOCKS_AHEAD;
        self.next_code + LONGEST_CODE > self.arena.code().end
            || self.next_landing + (3 * BLOCKS_AHEAD as u64 + 1) * LONGEST_LANDING
                > self.arena.landings().end
            || self.arena.traps().start + traps as u64 * TRAP_BYTES > self.arena.traps().end
    }

    /// Where to run the code at `ip`, which is translated if need be. There is nowhere if its first instruction
    /// has to be stepped. The cache must not be full.
    pub(super) fn entry(
        &mut self,
        ip: u64,
        is_looked_up: bool,
        program: &mut dyn Program,
    ) -> Option<u64> {
        if !self.is_translated(ip) {
            self.translate_from(ip, program);
        }
        let address = self.entries.get(&ip).filter(|entry| entry.current.is_some())?.address;
        if is_looked_up {
            self.add_landing(ip);
        }
        Some(address)
    }

    /// Takes the translations of some of the program's addresses out of use. Returns whether there were any.
    pub(super) fn invalidate(&mut self, addresses: Range<u64>) -> bool {
        let (first, mut has_found) =
            (addresses.start.saturating_sub(MOST_BYTES as u64) / PAGE, false);
        let mut is_kept = |ip: &u64| {
            let Some(entry) = self.entries.get_mut(ip).filter(|_| *ip < addresses.end) else {
                return true;
            };
            let overlaps = |number: &mut u32| {
                ip + self.blocks[*number as usize].bytes.len() as u64 > addresses.start
            };
            if entry.current.take_if(overlaps).is_some() {
                self.arena.store(entry.address, INT3);
                has_found = true;
            }
            entry.current.is_some()
        };
        self.by_page
            .range_mut(first..=first.max(addresses.end / PAGE))
            .for_each(|(_, all)| all.retain(&mut is_kept));
        has_found
    }

    /// The state of a thread at `address`, unless that is not in translated code. The block is translated
    /// again to find it, which is cheaper than keeping a table for each.
    pub(super) fn point_at(&mut self, address: u64) -> Option<Point> {
        if self.arena.landings().contains(&address) {
            return Some(Point {
                borrowed: emit::IN_LOOKUP,
                cause: Cause::Lookup,
                ..Point::before(Next::InTarget)
            });
        } else if self.arena.traps().contains(&address) {
            let target =
                self.traps.get(((address - self.arena.traps().start) / TRAP_BYTES) as usize)?;
            return Some(Point::before(Next::At(*target)));
        } else if address >= self.next_code {
            return None;
        }
        let number = self.placed.partition_point(|&(start, _)| start <= address).checked_sub(1)?;
        let ((start, is_checked), block) = (self.placed[number], &self.blocks[number]);
        let plan = self.planner.plan(block.ip, &block.bytes, is_checked, |_| false)?;
        self.emit(&plan, number as u32, Assembler::new(start, plan.ip).seeking(address)).found
    }

    fn is_translated(&self, ip: u64) -> bool {
        self.entries.get(&ip).is_some_and(|entry| entry.current.is_some())
    }

    fn emit(&self, plan: &Plan, number: u32, asm: Assembler) -> Assembler {
        emit::block(plan, number, asm, &self.arena, &self.watched)
    }

    /// Translates the block at `first`, and some of those to which it may lead.
    fn translate_from(&mut self, first: u64, program: &mut dyn Program) {
        let (mut waiting, mut exits) = (VecDeque::from([first]), Vec::new());
        let mut numbers = self.blocks.len()..self.blocks.len();
        while let Some(ip) =
            waiting.pop_front().filter(|_| numbers.len() < BLOCKS_AHEAD && !self.is_full())
        {
            if self.is_translated(ip) || self.blocks[numbers.clone()].iter().any(|it| it.ip == ip) {
                continue;
            }
            let Some((plan, own_exits)) = self.translate(ip, &mut exits, program) else { continue };
            numbers.end += 1;
            let last = plan.steps.last().map(|step| &step.decoded);
            let is_call = last.is_some_and(|it| it.is_call_near() || it.is_call_near_indirect());
            // What is sure to run comes first, and last the target of the last exit, which can then fall through.
            let sure =
                [is_call.then_some(plan.end_ip()), last.and_then(|it| likely_target(it, program))];
            for ip in sure.into_iter().flatten() {
                waiting.push_front(ip);
                if !self.add_landing(ip) {
                    self.awaiting_landings.insert(ip);
                }
            }
            if let [others @ .., last] = &own_exits[..] {
                waiting.extend(others.iter().map(|exit| exit.target));
                waiting.push_front(last.target);
            }
            exits.extend(own_exits);
        }
        for number in numbers.clone() {
            let (address, current) = (self.placed[number].0, Some(number as u32));
            let entry = Entry { address, current, has_landing: false };
            let ip = self.blocks[number].ip;
            self.entries.entry(ip).or_insert(entry).current = current;
            self.by_page.entry(ip / PAGE).or_default().push(ip);
        }
        exits.into_iter().for_each(|exit| self.link(exit));
        numbers.for_each(|number| self.publish(number));
    }

    /// Adds a block that nothing leads to yet. It takes the place of the last of the `earlier` exits, if that
    /// would only jump to it.
    fn translate(
        &mut self,
        ip: u64,
        earlier: &mut Vec<Exit>,
        program: &mut dyn Program,
    ) -> Option<(Plan, Vec<Exit>)> {
        let mut bytes = [0; MOST_BYTES];
        let (length, may_change) = program.read_code(ip, &mut bytes)?;
        let mut plan =
            self.planner.plan(ip, &bytes[..length], may_change, |it| program.is_stepped(it))?;
        let is_next = |exit: &Exit| exit.target == ip && exit.site + 4 == self.next_code;
        let falls_through = earlier.last().is_some_and(is_next) && !self.entries.contains_key(&ip);
        let address = self.next_code - if falls_through { JMP_BYTES } else { 0 };
        let (code, exits) = loop {
            let mut asm = self.emit(&plan, self.blocks.len() as u32, Assembler::new(address, ip));
            if let Some(code) = asm.finish() {
                break (code, asm.exits);
            }
            // Some instruction has no encoding. The block is made shorter until it ends before that.
            let length = (plan.steps.last()?.decoded.ip() - ip) as usize;
            plan = self.planner.plan(ip, &bytes[..length], may_change, |_| false)?;
        };
        earlier.pop_if(|_| falls_through);
        self.arena.write(address, &code);
        self.next_code = address + code.len() as u64;
        self.placed.push((address, may_change));
        self.blocks.push(Translated {
            ip,
            data_words: plan.data_words() as u16,
            undo_words: plan.undo_words() as u16,
            written: plan.steps.iter().fold(0, |all, step| all | step.logged.registers),
            kind: plan.kind,
            block: OnceCell::new(),
            bytes: plan.bytes.clone(),
            logs: plan.steps.iter().map(|step| step.logged).collect(),
        });
        Some((plan, exits))
    }

    /// Makes an exit lead to its target's entry, or to a trap while there is none.
    fn link(&mut self, Exit { site, target }: Exit) {
        let address = self.entries.get(&target).map(|entry| entry.address).unwrap_or_else(|| {
            let trap = self.arena.traps().start + TRAP_BYTES * self.traps.len() as u64;
            self.arena.write(trap, &[INT3; TRAP_BYTES as usize]);
            self.traps.push(target);
            self.unlinked.entry(target).or_default().push(site);
            trap
        });
        self.aim(site, address);
    }

    /// Lets the code that other threads may be running lead to a new block.
    fn publish(&mut self, number: usize) {
        let (ip, address) = (self.blocks[number].ip, self.placed[number].0);
        let entry = self.entries[&ip].address;
        if entry != address {
            // The INT3 keeps threads off the displacement until that is whole.
            self.aim(entry + 1, address);
            self.arena.store(entry, JMP);
        }
        self.unlinked.remove(&ip).into_iter().flatten().for_each(|site| self.aim(site, entry));
        if self.awaiting_landings.remove(&ip) {
            self.add_landing(ip);
        }
    }

    fn aim(&self, site: u64, address: u64) {
        self.arena.store_u32(site, address.wrapping_sub(site + 4) as u32);
    }

    /// Lets indirect branches find the block at `ip`. Returns whether it has an entry, which that needs.
    fn add_landing(&mut self, ip: u64) -> bool {
        let Some(entry) = self.entries.get_mut(&ip) else { return false };
        let (start, head) =
            (self.arena.landings().start, self.arena.base + LOOKUP + 4 * (ip & 0xFFFF));
        let next = start + u64::from(self.arena.load::<u32>(head));
        if !entry.has_landing
            && let Some(code) = emit::landing(self.next_landing, ip, entry.address, next)
        {
            self.arena.write(self.next_landing, &code);
            self.arena.store_u32(head, (self.next_landing - start) as u32);
            (self.next_landing, entry.has_landing) = (self.next_landing + code.len() as u64, true);
        }
        true
    }
}

/// Where an indirect branch leads at present, if it takes that from a fixed address.
fn likely_target(branch: &iced_x86::Instruction, program: &dyn Program) -> Option<u64> {
    let is_indirect =
        matches!(branch.flow_control(), FlowControl::IndirectBranch | FlowControl::IndirectCall);
    let mut bytes = [0; 8];
    (is_indirect
        && branch.is_ip_rel_memory_operand()
        && program.read(branch.ip_rel_memory_address(), &mut bytes) == 8)
        .then_some(u64::from_le_bytes(bytes))
}
