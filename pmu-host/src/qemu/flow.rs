//! From a ring's words to runs of blocks. This is where the reader's time goes.
//!
//! A word says that a block is about to run. Only the next says how far it got, and where its
//! branch led. So each block waits here until its successor comes.

use crate::outcome::Error;
use crate::run_loop::RunLoop;
use pmu_qemu::{Hazard, Mark, Reader, Word};
use pmu_sim::{Access, Block, Pipeline, Run};
use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};

/// The words come from another core, and are asked for this far ahead.
const WORDS_AHEAD: usize = 128;
const PAGE: u64 = 4096;
/// QEMU reads at most so many bytes of an instruction at once.
const WIDEST_FIELD: u64 = 8;

/// A block that QEMU has translated.
#[repr(C)] // What each run reads comes first.
pub(super) struct Translated {
    /// The hazards of a whole run that needs no closer look. Odd endings have more than can come.
    usual_hazards: u32,
    /// Whether only falling through shows that the last instruction has retired.
    has_odd_ending: bool,
    block: Block,
    hazards: Box<[Hazard]>,
}

impl Translated {
    /// The arguments are those of a [`pmu_qemu::Message::Block`].
    pub(super) fn new(
        ip: u64,
        code: &[u8],
        mut hazards: Vec<Hazard>,
        mut ends_in_hazard: bool,
    ) -> Self {
        // QEMU leaves an instruction that reaches into another page to the next block, but has by
        // then shown the plugin its first bytes.
        let is_near_page_end =
            ip.wrapping_add(code.len() as u64).wrapping_neg() % PAGE < WIDEST_FIELD;
        let whole = if is_near_page_end { Block::whole_bytes(code) } else { code.len() };
        let is_cut = 0 < whole && whole < code.len();
        let block = Block::decode(ip, if is_cut { &code[..whole] } else { code });
        if is_cut {
            hazards.retain(|hazard| hazard.instruction() < block.len());
            let is_lost =
                |it: &mut Hazard| it.is_counted_late() && it.instruction() + 1 == block.len();
            ends_in_hazard = hazards.pop_if(is_lost).is_some();
        }
        let has_odd_ending = ends_in_hazard && block.branch().is_none();
        let usual_hazards = if has_odd_ending { u32::MAX } else { hazards.len() as u32 };
        Self { usual_hazards, has_odd_ending, block, hazards: hazards.into() }
    }

    /// Whether a plain block with an odd ending ran whole.
    #[inline]
    fn fell_through(&self, passed: u16, next: &Self) -> bool {
        std::hint::cold_path();
        usize::from(passed) == self.hazards.len()
            && next.block.ip() == self.block.end_ip()
            && !self.block.ends_in_repeat()
    }
}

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
    /// Whether a repeated instruction has had a turn, and not retired yet.
    is_repeating: bool,
    /// With several threads in a process no hazards are counted, and every block counts as whole.
    pub(super) has_company: bool,
}

impl Flow {
    /// Returns how many words it took. It stops at a message, or at a block that is not known yet.
    pub(super) fn read(
        &mut self,
        reader: Reader<'_>,
        words: &[Word],
        Code { blocks, accesses }: &mut Code,
        into: &mut RunLoop<'_>,
    ) -> Result<usize, Error> {
        let (mut rest, mut runs) =
            (words, Vec::with_capacity(words.len().min(Pipeline::MOST_RUNS)));
        while let Some(next) = rest.first().and_then(|word| find(blocks, *word)) {
            let mut taken = 1;
            if let Some((entered, last)) = self.entered.and_then(|it| Some((it, find(blocks, it)?)))
            {
                let batch = &rest[..rest.len().min(Pipeline::MOST_RUNS)];
                usual_runs(blocks, last, entered.mark(), batch, &mut runs);
                // Each turn of a repeated instruction is a block of its own.
                let is_turn = |word: &&Word| word.number() == entered.number();
                let repeats = last.block.len() == 1 && last.block.ends_in_repeat();
                let turns = if repeats { rest.iter().take_while(is_turn).count() } else { 0 };
                taken = runs.len().max(turns).max(1);
                let marks = [entered.mark(), rest[taken - 1].mark()];
                take_accesses(reader, marks, accesses);
                if runs.is_empty() {
                    self.retire_unusual(last, marks, next.block.ip(), accesses, into)?;
                } else {
                    into.run(&runs, accesses)?;
                }
            }
            (self.entered, rest) = (Some(rest[taken - 1]), &rest[taken..]);
        }
        Ok(words.len() - rest.len())
    }

    /// A block that faulted, or that ends in a repeated instruction or in one that might fault.
    fn retire_unusual(
        &mut self,
        Translated { block, hazards, has_odd_ending, .. }: &Translated,
        [before, after]: [Mark; 2],
        next_ip: u64,
        accesses: &[Access],
        into: &mut RunLoop<'_>,
    ) -> Result<(), Error> {
        let (last, passed) = (block.len() - 1, after.hazards.wrapping_sub(before.hazards));
        let repeats = block.ends_in_repeat() && next_ip == block.ip_of(last);
        let had_turns = std::mem::replace(&mut self.is_repeating, repeats);
        let retired = match hazards.get(usize::from(passed)).filter(|_| !self.has_company) {
            Some(&faulted) => block.len().min(faulted.instruction()),
            None if *has_odd_ending && next_ip != block.end_ip() => last,
            // QEMU comes back to a repeated instruction that stores after every turn, so one that
            // fell through at once had none. One that compares can end on its first.
            None if block.ends_in_repeat() && !had_turns && block.instruction(last, 0).stores => {
                let mut repeated = block.instruction(last, next_ip);
                (repeated.loads, repeated.stores) = (false, false);
                into.part_of_block(block, last, next_ip, accesses)?;
                return into.instruction(repeated, next_ip, &[]);
            }
            None => return into.run(&[Run::new(block, next_ip, accesses.len() as u32)], accesses),
        };
        into.part_of_block(block, retired, next_ip, accesses)
    }

    /// Retires the last block of a program, which ran up to `mark`.
    pub(super) fn finish(
        &mut self,
        reader: Reader<'_>,
        mark: Mark,
        Code { blocks, accesses }: &mut Code,
        into: &mut RunLoop<'_>,
    ) -> Result<(), Error> {
        let entered = self.entered.take().and_then(|word| Some((word, find(blocks, word)?)));
        let Some((entered, last)) = entered else { return Ok(()) };
        take_accesses(reader, [entered.mark(), mark], accesses);
        let next_ip = if last.has_odd_ending { 0 } else { last.block.end_ip() };
        self.retire_unusual(last, [entered.mark(), mark], next_ip, accesses, into)
    }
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
