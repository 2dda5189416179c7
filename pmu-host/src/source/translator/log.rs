//! From a thread's log to retired blocks. This is where the tracer's time goes.
//!
//! An entry says that a block has begun. Only the next one shows that it has ended, and where its branch led.

use super::cache::Translated;
use super::plan::Kind;
use crate::cpu::Cpu;
use crate::job::Error;
use crate::os::linux::{System, ThreadState};
use iced_x86::{Decoder, DecoderOptions, InstructionInfoFactory, Register};
use pmu_core::Ring;
use pmu_sim::internal::{Access, Run, accesses_of};
use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};

/// So many iterations of a repeated instruction go to the model at once.
const ITERATIONS_AT_ONCE: u64 = 1024;

/// How far the last block of a log has run.
#[derive(Clone, Copy)]
pub(super) struct Ending {
    /// If it has not run whole, how many of its instructions have retired.
    pub(super) retired: Option<usize>,
    /// Whether it has logged the registers from before its one instruction.
    pub(super) has_begun: bool,
    pub(super) next_ip: u64,
}

/// The part of a log that has not been retired.
pub(super) struct Entries<'a> {
    pub(super) numbers: &'a [u32],
    /// It may go on past the data of those blocks.
    pub(super) data: &'a [Access],
}

/// For a trace: a bit for each block whose code the thread's trace can decode.
#[derive(Default)]
pub(super) struct Known(Vec<u64>);

impl Known {
    #[inline]
    fn contains(&self, number: u32) -> bool {
        self.0.get(number as usize / 64).is_some_and(|bits| bits >> (number % 64) & 1 == 1)
    }

    fn insert(&mut self, number: u32) {
        self.0.resize(self.0.len().max(number as usize / 64 + 1), 0);
        self.0[number as usize / 64] |= 1 << (number % 64);
    }
}

pub(super) struct Reader<'a, 'b> {
    pub(super) blocks: &'a [Translated],
    pub(super) known: &'a mut Known,
    pub(super) system: &'a mut System<'b>,
    pub(super) state: &'a mut dyn ThreadState,
}

impl<'a> Reader<'a, '_> {
    /// Retires the entries and takes them away, except for the last if there is no `ending` for it.
    pub(super) fn retire(
        &mut self,
        entries: &mut Entries<'_>,
        ending: Option<Ending>,
    ) -> Result<(), Error> {
        let mut runs = Vec::with_capacity(entries.numbers.len().min(Cpu::MOST_RUNS));
        let is_traced = self.system.kernel.needs.trace;
        while let [number, following @ ..] = entries.numbers {
            let first = self.find(*number)?;
            let mut batch = &following[..following.len().min(Cpu::MOST_RUNS)];
            if is_traced {
                self.introduce(*number, first)?;
                let new = batch.iter().position(|number| !self.known.contains(*number));
                batch = &batch[..new.map_or(batch.len(), |index| index + 1)];
            }
            gather(self.blocks, first, batch, &mut runs);
            let words = runs.last().map_or(first.data_words.into(), Run::end_of_accesses);
            let (data, rest) = entries.data.split_at_checked(words).ok_or(Error::Overwritten)?;
            // The entries come from another core, so those of the next batch are asked for now.
            prefetch(following.get(runs.len()..).unwrap_or_default(), runs.len());
            prefetch(rest, words);
            if !runs.is_empty() {
                self.system.retire_blocks(&runs, data, self.state)?;
            } else if let Some(next) = following.first() {
                let whole =
                    Ending { retired: None, has_begun: true, next_ip: self.find(*next)?.ip };
                self.retire_one(first, data, whole)?;
            } else if let Some(ending) = ending {
                self.retire_one(first, data, ending)?;
            } else {
                break;
            }
            (entries.numbers, entries.data) = (&entries.numbers[runs.len().max(1)..], rest);
        }
        Ok(())
    }

    fn find(&self, number: u32) -> Result<&'a Translated, Error> {
        self.blocks.get(number as usize).ok_or(Error::Overwritten)
    }

    /// Gives the trace a block's code. If that replaces other code, blocks that overlap it need theirs again.
    fn introduce(&mut self, number: u32, block: &Translated) -> Result<(), Error> {
        if !self.known.contains(number) {
            if self.system.kernel.before_code(block.ip, &block.bytes)? {
                self.known.0.clear();
            }
            self.known.insert(number);
        }
        Ok(())
    }

    fn retire_one(
        &mut self,
        translated: &Translated,
        data: &[Access],
        ending: Ending,
    ) -> Result<(), Error> {
        let (block, Ending { retired, next_ip, .. }) = (translated.block(), ending);
        let (accesses, registers) =
            data.split_at(data.len() - 2 * translated.kind.logged_registers().len());
        match (translated.kind, retired) {
            (Kind::Repeat, _) if ending.has_begun => {
                self.retire_repeat(translated, registers, ending)
            }
            (_, Some(count)) => {
                // The entries of the instructions that have not run hold anything.
                let made = translated.logs[..count]
                    .iter()
                    .map(|logged| usize::from(logged.accesses))
                    .sum();
                self.system.retire_part_of_block(
                    block,
                    count,
                    next_ip,
                    &accesses[..made],
                    self.state,
                )
            }
            (Kind::Ptwrite, None) => {
                let (value, accesses) = accesses.split_last().ok_or(Error::Overwritten)?;
                let (plain, value) = (block.instruction(0, next_ip), value.to_bits());
                let is_wide = decode(translated).code() == iced_x86::Code::Ptwrite_rm64;
                let instruction =
                    if is_wide { plain.ptwrite(value) } else { plain.ptwrite_32(value as u32) };
                self.system.retire(instruction, block.end_ip(), accesses, self.state)
            }
            (kind, None) => {
                if let (Kind::LoadsStack(load), [old, new]) = (kind, registers) {
                    self.system.kernel.load_stack_pointer(load, old.to_bits(), new.to_bits());
                }
                self.system.retire_blocks(
                    &[Run::new(block, next_ip, accesses.len() as u32)],
                    accesses,
                    self.state,
                )
            }
        }
    }

    /// Works out the accesses of each iteration from the `registers`.
    fn retire_repeat(
        &mut self,
        translated: &Translated,
        registers: &[Access],
        ending: Ending,
    ) -> Result<(), Error> {
        let [count, source, destination, left, last_source, last_destination] =
            std::array::from_fn(|index| registers[index].to_bits());
        let (block, has_retired) = (translated.block(), ending.retired.is_none());
        let (iterations, mut accesses) = (count.wrapping_sub(left), Vec::new());
        if self.system.kernel.needs.all_accesses() && iterations > 0 {
            let (decoded, mut factory) = (decode(translated), InstructionInfoFactory::new());
            let goes_down = last_source < source || last_destination < destination;
            let size = decoded.memory_size().size() as u64;
            let stride = if goes_down { size.wrapping_neg() } else { size };
            let operands = accesses_of(&decoded, factory.info(&decoded).used_memory());
            let start = |base| if base == Register::RSI { source } else { destination };
            let operands =
                Vec::from_iter(operands.map(|(memory, access)| (start(memory.base()), access)));
            for iteration in 0..iterations {
                // Those of the last iteration retire with the instruction.
                if iteration % ITERATIONS_AT_ONCE == 0 || has_retired && iteration + 1 == iterations
                {
                    self.system.cpu.access(&accesses, Ring::User);
                    accesses.clear();
                }
                let offset = iteration.wrapping_mul(stride);
                accesses.extend(
                    operands.iter().map(|(start, access)| access.at(start.wrapping_add(offset))),
                );
            }
        }
        if !has_retired {
            self.system.cpu.access(&accesses, Ring::User);
            Ok(())
        } else if count == 0 {
            let mut instruction = block.instruction(0, ending.next_ip);
            (instruction.loads, instruction.stores) = (false, false);
            self.system.retire(instruction, block.end_ip(), &[], self.state)
        } else {
            let run = Run::new(block, ending.next_ip, accesses.len() as u32);
            self.system.retire_blocks(&[run], &accesses, self.state)
        }
    }
}

fn prefetch<T>(entries: &[T], count: usize) {
    const LINE: usize = 64;
    for entry in entries.iter().take(count).step_by(LINE / size_of::<T>()) {
        // SAFETY: a prefetch has no effect but on speed, and every x86-64 has it.
        unsafe { _mm_prefetch::<_MM_HINT_T1>(std::ptr::from_ref(entry).cast()) };
    }
}

fn decode(translated: &Translated) -> iced_x86::Instruction {
    Decoder::with_ip(64, &translated.bytes, translated.ip, DecoderOptions::NONE).decode()
}

/// Lists the runs of `block` and of the blocks with the following `numbers`, for as long as they are plain.
///
/// Nearly every block goes through this loop, so it is kept apart, where all that it needs fits in registers.
#[inline(never)]
fn gather<'a>(
    blocks: &'a [Translated],
    mut block: &'a Translated,
    numbers: &[u32],
    runs: &mut Vec<Run<'a>>,
) {
    runs.clear();
    let (mut end_of_accesses, mut count) = (0, 0);
    for (&number, room) in numbers.iter().zip(runs.spare_capacity_mut()) {
        let Some(next) = blocks.get(number as usize) else { break };
        if !matches!(block.kind, Kind::Plain | Kind::Syscall) {
            break;
        }
        end_of_accesses += u32::from(block.data_words);
        room.write(Run::new(block.block(), next.ip, end_of_accesses));
        (block, count) = (next, count + 1);
    }
    // SAFETY: so many have been written, from the start.
    unsafe { runs.set_len(count) };
}
