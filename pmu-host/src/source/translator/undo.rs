//! The registers and the stack at a sample, long after the thread has run past it.
//!
//! Each instruction logs what it overwrites, and the thread is stopped while its log is retired. So a register or
//! a byte had, at the sample, the value that the first later instruction to write it has logged. If there is no
//! such instruction, it has that value still.

use super::Program;
use super::cache::Translated;
use super::plan::{Logged, Mask};
use crate::os::linux::ThreadState;
use crate::sys::registers::{ARITHMETIC_FLAGS, Registers};
use pmu_sim::RegisterFile;

pub(super) struct Rewinder<'a> {
    pub(super) program: &'a dyn Program,
    /// The registers at the end of the log.
    pub(super) now: &'a Registers,
    pub(super) blocks: &'a [Translated],
    /// The rest of the log, from some block that has retired or is retiring.
    pub(super) numbers: &'a [u32],
    pub(super) words: &'a [u64],
    /// How many instructions of that have retired.
    pub(super) retired: usize,
    /// How many of the last block have run, if not all.
    pub(super) of_last: Option<usize>,
}

impl Rewinder<'_> {
    /// Visits each instruction that has run and has not retired, with its words. `visit` may return the
    /// registers that it still wants, and blocks that write none of them are then passed over.
    fn for_each_later(
        &mut self,
        mut visit: impl FnMut(Logged, &[u64]) -> Option<Mask>,
    ) -> Option<()> {
        while let [number, rest @ ..] = self.numbers
            && let block = self.blocks.get(*number as usize)?
            && block.logs.len() <= self.retired
        {
            (self.numbers, self.retired) = (rest, self.retired - block.logs.len());
            self.words = self.words.get(block.undo_words.into()..)?;
        }
        let (mut words, mut retired, mut wanted) = (self.words, self.retired, None::<Mask>);
        for (number, left) in self.numbers.iter().zip((0..self.numbers.len()).rev()) {
            let block = self.blocks.get(*number as usize)?;
            let mut own = words.split_off(..usize::from(block.undo_words))?;
            if wanted.is_none_or(|wanted| block.written & wanted != 0) {
                let run = self.of_last.filter(|_| left == 0).unwrap_or(usize::MAX);
                for (index, &logged) in block.logs.iter().enumerate().take(run) {
                    let words = own.split_off(..logged.undo_words())?;
                    wanted = if index < retired { wanted } else { visit(logged, words) };
                }
            }
            retired = 0;
        }
        Some(())
    }
}

impl ThreadState for Rewinder<'_> {
    fn advance(&mut self, instructions: u64) {
        self.retired += instructions as usize;
    }

    fn registers(&mut self) -> Option<RegisterFile> {
        let (mut file, mut wanted, mut wants_flags) = (self.now.file(), Mask::MAX, true);
        self.for_each_later(|logged, words| {
            let numbers = (0..16).filter(|number| logged.registers >> number & 1 == 1);
            for (number, old) in numbers.zip(words).filter(|(number, _)| wanted >> number & 1 == 1)
            {
                file.general[number] = *old;
            }
            if let Some(ax) = words.last().filter(|_| logged.flags && wants_flags) {
                let old = ax >> 8 & 0xFF | (ax & 1) << 11;
                (file.flags, wants_flags) =
                    (file.flags & !ARITHMETIC_FLAGS | old & ARITHMETIC_FLAGS, false);
            }
            wanted &= !logged.registers;
            (!wants_flags).then_some(wanted)
        })?;
        Some(file)
    }

    fn read(&mut self, address: u64, bytes: &mut [u8]) -> usize {
        let length = self.program.read(address, bytes);
        let mut is_known = vec![false; length];
        let visited = self.for_each_later(|logged, words| {
            if logged.bytes == 0 {
                return None;
            }
            let [start, old @ ..] = words.get(logged.registers.count_ones() as usize..)? else {
                return None;
            };
            let first = start.wrapping_sub(address) as usize;
            if first.wrapping_add(logged.bytes.into()) < length + usize::from(logged.bytes) {
                for (offset, byte) in old
                    .iter()
                    .flat_map(|word| word.to_le_bytes())
                    .take(logged.bytes.into())
                    .enumerate()
                {
                    let index = first.wrapping_add(offset);
                    if is_known.get_mut(index).is_some_and(|it| !std::mem::replace(it, true)) {
                        bytes[index] = byte;
                    }
                }
            }
            None
        });
        visited.map_or(0, |()| length)
    }
}
