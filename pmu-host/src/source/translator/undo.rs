//! The registers and the stack at a sample, long after the thread has run past it.
//!
//! Each instruction logs what it overwrites. The thread is stopped while its log is retired, so undoing the
//! instructions after the sample gives the state there.

use super::Program;
use super::cache::Translated;
use super::plan::Logged;
use crate::os::linux::ThreadState;
use crate::sys::registers::{ARITHMETIC_FLAGS, Registers};
use pmu_sim::RegisterFile;

/// One instruction that has been undone.
struct Undone<'a> {
    overwritten: Logged,
    words: &'a [u64],
}

pub(super) struct Rewinder<'a> {
    program: &'a dyn Program,
    /// The registers before the last of `undone`.
    registers: RegisterFile,
    /// Each instruction of the log that has not been undone, and their words.
    blocks: Vec<&'a [Logged]>,
    words: &'a [u64],
    /// The instructions after the one that is retiring, the latest first, if they have been undone.
    undone: Vec<Undone<'a>>,
    /// The values that they gave to registers and flags, in the same order.
    newer: Vec<u64>,
    /// How many instructions have not retired.
    left: usize,
}

impl<'a> Rewinder<'a> {
    /// The thread has these registers `now`. It has run the `blocks`, of the last of which so many instructions
    /// may have `retired`. They have logged at least the first of `words`.
    pub(super) fn new(
        blocks: impl Iterator<Item = &'a Translated>,
        retired: Option<usize>,
        words: &'a [u64],
        now: &Registers,
        program: &'a dyn Program,
    ) -> Option<Self> {
        let mut blocks = Vec::from_iter(blocks.map(|block| &*block.logs));
        if let Some((last, retired)) = blocks.last_mut().zip(retired) {
            *last = last.get(..retired)?;
        }
        let all = || blocks.iter().copied().flatten();
        let (left, words) = (all().count(), words.get(..all().map(|it| it.undo_words()).sum())?);
        let (registers, undone, newer) = (now.file(), Vec::new(), Vec::new());
        Some(Self { program, registers, blocks, words, undone, newer, left })
    }

    /// Undoes or redoes instructions, until just those that have not retired are undone.
    fn seek(&mut self) {
        while self.undone.len() < self.left
            && let Some(block) = self.blocks.last_mut()
        {
            match block.split_off_last() {
                Some(&overwritten) => self.undo(overwritten),
                None => _ = self.blocks.pop(),
            }
        }
        while self.undone.len() > self.left
            && let Some(Undone { overwritten, .. }) = self.undone.pop()
        {
            self.registers.flags = self.newer.pop().unwrap_or_default();
            for number in numbers_in(overwritten).rev() {
                self.registers.general[number] = self.newer.pop().unwrap_or_default();
            }
        }
    }

    fn undo(&mut self, overwritten: Logged) {
        let words;
        (self.words, words) = self.words.split_at(self.words.len() - overwritten.undo_words());
        for (number, old) in numbers_in(overwritten).zip(words) {
            self.newer.push(std::mem::replace(&mut self.registers.general[number], *old));
        }
        self.newer.push(self.registers.flags);
        if let Some(ax) = words.last().filter(|_| overwritten.flags) {
            let (low_flags, overflow) = (ax >> 8 & 0xFF, ax & 1);
            let flags = &mut self.registers.flags;
            *flags = *flags & !ARITHMETIC_FLAGS | (low_flags | overflow << 11) & ARITHMETIC_FLAGS;
        }
        self.undone.push(Undone { overwritten, words });
    }
}

fn numbers_in(overwritten: Logged) -> impl DoubleEndedIterator<Item = usize> {
    (0..16).filter(move |number| overwritten.registers >> number & 1 == 1)
}

impl ThreadState for Rewinder<'_> {
    fn advance(&mut self, instructions: u64) {
        self.left = self.left.saturating_sub(instructions as usize);
    }

    fn registers(&mut self) -> Option<RegisterFile> {
        self.seek();
        Some(self.registers)
    }

    fn read(&mut self, address: u64, bytes: &mut [u8]) -> usize {
        self.seek();
        let length = self.program.read(address, bytes);
        for Undone { overwritten, words } in self.undone.iter().filter(|it| it.overwritten.bytes != 0) {
            let [start, old @ ..] = &words[overwritten.registers.count_ones() as usize..] else { continue };
            let old = old.iter().flat_map(|word| word.to_le_bytes()).take(overwritten.bytes.into());
            let first = start.wrapping_sub(address);
            for (index, byte) in old.enumerate() {
                bytes[..length].get_mut(first.wrapping_add(index as u64) as usize).into_iter().for_each(|it| *it = byte);
            }
        }
        length
    }
}
