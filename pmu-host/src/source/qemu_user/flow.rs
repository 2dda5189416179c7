//! From a ring's words to runs of blocks. This is where the reader's time goes.
//!
//! A word says that a block is about to run. Only the next says how far it got, and where its
//! branch led. So each block waits here until its successor comes.

use super::translated::Translated;
use crate::cpu::Cpu;
use crate::job::Error;
use crate::os::linux::System;
use pmu_qemu::user::{Mark, Reader, Word};
use pmu_sim::internal::{Access, Run};
use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};

/// The words come from another core, and are asked for this far ahead.
const WORDS_AHEAD: usize = 128;

/// The blocks of all threads.
#[derive(Default)]
pub(super) struct Code {
    blocks: Vec<Option<Box<Translated>>>,
    /// Room for the accesses of one batch.
    accesses: Vec<Access>,
}

impl Code {
    pub(super) fn insert(&mut self, id: u32, block: Translated) {
        self.blocks.resize_with(self.blocks.len().max(id as usize + 1), || None);
        self.blocks[id as usize] = Some(Box::new(block));
    }
}

/// Where one thread is in its code.
#[derive(Default)]
pub(super) struct Flow {
    /// The word of the block that was last entered.
    entered: Option<Word>,
    /// For a trace: a bit for each block that the thread has entered.
    has_entered: Vec<u64>,
    /// Whether a repeated instruction has had a turn, and not retired yet.
    is_repeating: bool,
    /// With several threads in a process no hazards are counted, and every block counts as whole.
    pub(super) is_multithreaded: bool,
}

impl Flow {
    /// Returns how many words it took. It stops at a message, or at a block that is not known yet.
    pub(super) fn read(
        &mut self,
        reader: Reader<'_>,
        words: &[Word],
        Code { blocks, accesses }: &mut Code,
        system: &mut System<'_>,
    ) -> Result<usize, Error> {
        let (mut rest, mut runs) = (words, Vec::with_capacity(words.len().min(Cpu::MOST_RUNS)));
        let is_traced = system.kernel.needs.trace;
        while let Some(next) = rest.first().and_then(|word| find(blocks, *word)) {
            let mut taken = 1;
            if let Some((entered, last)) = self.entered.and_then(|it| Some((it, find(blocks, it)?)))
            {
                let mut batch = &rest[..rest.len().min(Cpu::MOST_RUNS)];
                if is_traced && let Some(new) = batch.iter().position(|word| self.is_new(*word)) {
                    batch = &batch[..=new];
                }
                usual_runs(blocks, last, entered.mark(), batch, &mut runs);
                // Each turn of a repeated instruction is a block of its own.
                let is_turn = |word: &&Word| word.number() == entered.number();
                let repeats = last.block.len() == 1 && last.block.ends_in_repeat();
                let turns = if repeats { rest.iter().take_while(is_turn).count() } else { 0 };
                taken = runs.len().max(turns).max(1);
                let marks = [entered.mark(), rest[taken - 1].mark()];
                take_accesses(reader, marks, accesses);
                if runs.is_empty() {
                    self.retire_unusual(last, marks, next.block.ip(), accesses, system)?;
                } else {
                    system.cpu.retire_blocks(&runs, accesses, &mut system.kernel)?;
                }
            }
            let word = rest[taken - 1];
            (self.entered, rest) = (Some(word), &rest[taken..]);
            // QEMU translates code again once it has changed, so a block's first run is enough.
            if is_traced
                && self.is_new(word)
                && let Some(new) = find(blocks, word)
            {
                let (index, bit) = bit_of(word);
                self.has_entered.resize(self.has_entered.len().max(index + 1), 0);
                self.has_entered[index] |= bit;
                system.kernel.before_code(new.block.ip(), &new.code)?;
            }
        }
        Ok(words.len() - rest.len())
    }

    #[inline]
    fn is_new(&self, word: Word) -> bool {
        let (index, bit) = bit_of(word);
        self.has_entered.get(index).is_none_or(|bits| bits & bit == 0)
    }

    /// A block that faulted, or that ends in a repeated instruction or in one that might fault.
    fn retire_unusual(
        &mut self,
        Translated { block, hazards, has_odd_ending, .. }: &Translated,
        [before, after]: [Mark; 2],
        next_ip: u64,
        accesses: &[Access],
        system: &mut System<'_>,
    ) -> Result<(), Error> {
        let (last, passed) = (block.len() - 1, after.hazards.wrapping_sub(before.hazards));
        let repeats = block.ends_in_repeat() && next_ip == block.ip_of(last);
        let had_turns = std::mem::replace(&mut self.is_repeating, repeats);
        let System { cpu, kernel } = system;
        let faulted = if self.is_multithreaded { None } else { hazards.get(usize::from(passed)) };
        let retired = match faulted {
            Some(&faulted) => block.len().min(faulted.instruction()),
            None if *has_odd_ending && next_ip != block.end_ip() => last,
            // QEMU comes back to a repeated instruction that stores after every turn, so one that
            // fell through at once had none. One that compares can end on its first.
            None if block.ends_in_repeat() && !had_turns && block.instruction(last, 0).stores => {
                let mut repeated = block.instruction(last, next_ip);
                (repeated.loads, repeated.stores) = (false, false);
                cpu.retire_part_of_block(block, last, next_ip, accesses, kernel)?;
                return cpu.retire(repeated, next_ip, &[], kernel);
            }
            None => {
                let run = Run::new(block, next_ip, accesses.len() as u32);
                return cpu.retire_blocks(&[run], accesses, kernel);
            }
        };
        cpu.retire_part_of_block(block, retired, next_ip, accesses, kernel)
    }

    /// Retires the last block of a program, which ran up to `mark`.
    pub(super) fn finish(
        &mut self,
        reader: Reader<'_>,
        mark: Mark,
        Code { blocks, accesses }: &mut Code,
        system: &mut System<'_>,
    ) -> Result<(), Error> {
        let entered = self.entered.take().and_then(|word| Some((word, find(blocks, word)?)));
        let Some((entered, last)) = entered else { return Ok(()) };
        take_accesses(reader, [entered.mark(), mark], accesses);
        let next_ip = if last.has_odd_ending { 0 } else { last.block.end_ip() };
        self.retire_unusual(last, [entered.mark(), mark], next_ip, accesses, system)
    }
}

#[inline]
fn bit_of(word: Word) -> (usize, u64) {
    (word.number() as usize / 64, 1 << (word.number() % 64))
}

#[inline]
fn find(blocks: &[Option<Box<Translated>>], word: Word) -> Option<&Translated> {
    blocks.get(word.number() as usize)?.as_deref()
}

/// The inner loop: lists the blocks that ran whole, from the `last` one on, which was entered at
/// `first`. It is out of line so that all of its state stays in registers.
#[inline(never)]
fn usual_runs<'a>(
    blocks: &'a [Option<Box<Translated>>],
    mut last: &'a Translated,
    first: Mark,
    words: &[Word],
    runs: &mut Vec<Run<'a>>,
) {
    runs.clear();
    let (mut before, mut made, mut count) = (first.hazards, 0, 0);
    for (word, room) in words.iter().zip(runs.spare_capacity_mut()) {
        prefetch_after(word);
        let (Some(next), Mark { hazards, accesses }) = (find(blocks, *word), word.mark()) else {
            break;
        };
        let passed = hazards.wrapping_sub(before);
        let end = accesses.wrapping_sub(first.accesses);
        // The accesses go backwards only if the program has written over the ring.
        if end < made || u32::from(passed) != last.usual_hazards && !last.fell_through(passed, next)
        {
            break;
        }
        room.write(Run::new(&last.block, next.block.ip(), end.into()));
        (last, before, made, count) = (next, hazards, end, count + 1);
    }
    // SAFETY: so many have been written, from the start.
    unsafe { runs.set_len(count) };
}

fn take_accesses(reader: Reader<'_>, [from, to]: [Mark; 2], accesses: &mut Vec<Access>) {
    accesses.clear();
    for part in reader.accesses(from.accesses, to.accesses) {
        accesses.extend(part.iter().map(|&bits| Access::from_bits(bits)));
    }
    // SAFETY: they have been copied.
    unsafe { reader.consume_accesses(to.accesses) };
}

#[inline(always)]
fn prefetch_after(word: &Word) {
    // SAFETY: a prefetch has no effect but on speed, and all x86-64 have it.
    unsafe {
        _mm_prefetch::<_MM_HINT_T0>(std::ptr::from_ref(word).wrapping_add(WORDS_AHEAD).cast())
    };
}
