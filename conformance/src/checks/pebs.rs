//! Precise samples, read straight from the debug store.

use crate::bench::{Bench, Outcome, require};
use crate::msr::{self, ADAPTIVE, BRANCHES, INSTRUCTIONS};
use crate::plan::Counter;
use crate::program::{Program, RAX, RCX, RDI, RDX, RSI, Writer};
use crate::text::{bits, list, yes_no};
use alloc::format;
use alloc::vec::Vec;
use core::sync::atomic::Ordering::SeqCst;
use pmu_core::PinnedMemory;

/// Words of the debug store's table. The buffer follows it, and is as small as old cores need.
const BASE: usize = 4;
const INDEX: usize = 5;
const MAXIMUM: usize = 6;
const THRESHOLD: usize = 7;
const RELOADS: usize = 8;
const BUFFER: u64 = 4096;

/// Bits of MSR_PEBS_DATA_CFG.
const MEMORY_GROUP: u64 = 1;
const REGISTER_GROUP: u64 = 2;
const PERIOD: u64 = 256;
const LOADS: u64 = 0x81D0;

struct Pebs<'a> {
    bench: &'a Bench<'a>,
    memory: PinnedMemory,
    format: u64,
    /// Whether records have groups.
    is_adaptive: bool,
}

impl<'a> Pebs<'a> {
    fn find(bench: &'a Bench) -> Outcome<Self> {
        let (plan, format) = (bench.plan, bench.plan.capabilities() >> 8 & 0xF);
        require(plan.has(msr::PEBS_ENABLE) && plan.has(msr::DS_AREA), "PEBS")?;
        let is_adaptive = plan.has(msr::PEBS_DATA_CFG);
        require(
            matches!((format, is_adaptive), (1..=3, _) | (4..=6, true)),
            "PEBS with registers",
        )?;
        Ok(Self { bench, memory: bench.memory(), format, is_adaptive })
    }

    /// The code for all branches that is precise on this core.
    fn branches(&self) -> u64 {
        let older = 0x400 | BRANCHES;
        if !self.is_adaptive && self.bench.plan.is_exact(older) { older } else { BRANCHES }
    }

    fn get(&self, word: usize) -> u64 {
        // SAFETY: no driver has the memory.
        unsafe { self.memory.words() }.get(word).map_or(0, |word| word.load(SeqCst))
    }

    fn set(&self, word: usize, value: u64) {
        // SAFETY: as above.
        let words = unsafe { self.memory.words() };
        words[word].store(value, SeqCst);
    }

    /// Empties the buffer, and makes a counter ready to fill it with these groups.
    fn arm(&self, counter: Counter, event: u64, groups: u64) -> Outcome {
        let (bench, base) = (self.bench, self.memory.linear() + BUFFER);
        bench.reset();
        let end = base + BUFFER;
        [(BASE, base), (INDEX, base), (MAXIMUM, end), (THRESHOLD, end + BUFFER)]
            .into_iter()
            .for_each(|(word, value)| self.set(word, value));
        let general_slots = if self.format >= 5 { 32 } else { 8 };
        let slot = counter.number() as usize + counter.select.map_or(general_slots, |_| 0);
        self.set(RELOADS + slot, counter.before_overflow(PERIOD));
        bench.point(msr::DS_AREA, self.memory.linear())?;
        if self.is_adaptive {
            bench.write(msr::PEBS_DATA_CFG, groups)?;
        }
        bench.arm(counter, event | if self.is_adaptive { ADAPTIVE } else { 0 }, PERIOD)?;
        bench.write(msr::PEBS_ENABLE, counter.bit())
    }

    /// Runs a loop of so many periods' turns and half a period more.
    fn run(
        &self,
        counter: Counter,
        periods: u32,
        body: impl FnOnce(&mut Writer) -> &mut Writer,
    ) -> Outcome<Program> {
        let turns = PERIOD as u32 * (2 * periods + 1) / 2;
        let program = self.bench.count(counter.bit(), |code| code.repeat(turns, body))?;
        self.bench.wait().map(|()| program)
    }

    fn bytes_written(&self) -> i64 {
        self.get(INDEX).wrapping_sub(self.get(BASE)) as i64
    }

    /// A word of the buffer.
    fn word(&self, index: usize) -> u64 {
        self.get(BUFFER as usize / 8 + index)
    }

    /// With the group of registers and no other: the words in a record, and where RIP and RSI are.
    fn layout(&self) -> [usize; 3] {
        match self.format {
            1 => [22, 1, 6],
            2 => [24, 1, 6],
            3 => [25, 1, 6],
            _ => [22, 5, 6 + usize::from(RSI)],
        }
    }

    /// The address of the instruction that caused a record, or in format 1 of the next.
    fn cause(&self, record: usize) -> u64 {
        let word = [1, 22, 22].get(self.format as usize - 1).unwrap_or(&1);
        self.word(record * self.layout()[0] + word)
    }
}

pub(super) fn record(bench: &Bench) -> Outcome {
    const MARKED: [u8; 8] = [RAX, RCX, RDX, RDI, 8, 9, 10, 11];
    const MARK: u32 = 0x5EED_0000;
    let (pebs, counter) = (Pebs::find(bench)?, bench.plan.general[0]);
    let marks = |body: &mut Writer| {
        MARKED.into_iter().for_each(|register| _ = body.set(register, MARK | u32::from(register)));
    };
    pebs.arm(counter, pebs.branches(), REGISTER_GROUP)?;
    let before = bench.subject.timestamp();
    pebs.run(counter, 1, |body| {
        marks(body);
        body.dawdle()
    })?;
    let (during, [words, rip, _]) = (before..=bench.subject.timestamp(), pebs.layout());
    bench.observe("bytes in a record with the registers", pebs.bytes_written());
    let words_with = |test: &dyn Fn(u64) -> bool| {
        list((0..words).filter(|&at| test(pebs.word(at))).map(|at| format!("{:#x}", 8 * at)))
    };
    let marked = MARKED.map(|it| words_with(&|word| word == u64::from(MARK | u32::from(it))));
    bench.observe("offsets of RAX, RCX, RDX, RDI and R8 to R11", list(marked));
    bench.observe("RIP in the record of a loop's branch", bench.place(pebs.word(rip)));
    if pebs.format >= 2 {
        bench.observe("the eventing IP in it", bench.place(pebs.cause(0)));
    }
    let counters = pebs.word(if pebs.is_adaptive { 2 } else { 18 });
    bench.observe("the counters that it names", bits(counters & !msr::CONDITION_CHANGED));
    if pebs.format >= 3 {
        let time = pebs.word(if pebs.is_adaptive { 3 } else { 24 });
        bench.observe("its time is within the run", yes_no(during.contains(&time)));
    }
    bench.observe("the status after it", bench.status()?);

    if pebs.format >= 2 && bench.plan.is_exact(LOADS) {
        pebs.arm(counter, LOADS, MEMORY_GROUP)?;
        pebs.run(counter, 1, |body| body.load().dawdle())?;
        let address = pebs.word(if pebs.is_adaptive { 4 } else { 19 });
        bench.observe("the data address in the record of a load", bench.place(address));
    }
    for groups in [0, 1, 2, 4, 0x0700_0008, 0x0700_000F].into_iter().filter(|_| pebs.is_adaptive) {
        pebs.arm(counter, BRANCHES, groups)?;
        pebs.run(counter, 1, Writer::dawdle)?;
        // The bits between the groups and the size are a latency.
        let (header, bytes) = (pebs.word(0) & !(0xFFFF << 32), pebs.bytes_written());
        let answer = format!("{bytes} bytes, header {header:#x}");
        bench.observe(format_args!("a record with MSR_PEBS_DATA_CFG at {groups:#x}"), answer);
    }
    Ok(())
}

/// The driver's totals of precise events rest on these answers. In a slow loop the processor has
/// time to arm between two events, and in a tight one it may not.
pub(super) fn period(bench: &Bench) -> Outcome {
    let pebs = Pebs::find(bench)?;
    let [words, _, rsi] = pebs.layout();
    let records = || (pebs.bytes_written() / 8 / words as i64).clamp(0, 16) as usize;
    let turns_left = |record: usize| pebs.word(record * words + rsi) as i64;
    let gaps = |positions: Vec<i64>| list(positions.windows(2).map(|it| it[1].wrapping_sub(it[0])));

    let can_be_precise = |counter: &&Counter| bench.try_write(msr::PEBS_ENABLE, counter.bit());
    let counters: Vec<_> = bench.plan.general.iter().take(3).filter(can_be_precise).collect();
    for &counter in counters {
        for (pace, is_slow) in [("slow", true), ("tight", false)] {
            pebs.arm(counter, pebs.branches(), REGISTER_GROUP)?;
            pebs.run(counter, 4, |body| if is_slow { body.dawdle() } else { body.nops(1) })?;
            // The loop has one branch, and RSI counts its turns down.
            let start = -(PERIOD as i64 * 9 / 2);
            let turns = (0..records()).map(|record| turns_left(record).wrapping_neg());
            let gaps = gaps([start].into_iter().chain(turns).collect());
            let beyond = bench.read(counter.value)?.wrapping_add(PERIOD) & counter.mask;
            bench.observe(
                format_args!("branches to each record of {counter}, reloaded with -{PERIOD}, in a {pace} loop"),
                format_args!("{gaps}; {beyond} after the last"),
            );
        }
    }
    if let Some(counter) = bench.plan.fixed(0).filter(|_| pebs.is_adaptive) {
        pebs.arm(counter, INSTRUCTIONS, REGISTER_GROUP)?;
        let program = pebs.run(counter, 1, |body| body.dawdle().nops(1))?;
        // A turn is five instructions, each a step of the program.
        let position = |record| {
            let step = bench.offset(pebs.cause(record)).and_then(|at| program.step_at(at));
            step.map_or(0, |(index, _)| index as i64)
                .wrapping_sub(turns_left(record).wrapping_mul(5))
        };
        let question =
            format!("instructions between records of {counter}, reloaded with -{PERIOD}");
        bench.observe(question, gaps((0..records()).map(position).collect()));
    }
    Ok(())
}

pub(super) fn limits(bench: &Bench) -> Outcome {
    let (pebs, counter) = (Pebs::find(bench)?, bench.plan.general[0]);
    let size = 8 * pebs.layout()[0] as u64;
    for (case, word, bytes, periods) in [
        ("1 record, with a threshold of 2", THRESHOLD, 2 * size, 1),
        ("2 records, with a threshold of 2", THRESHOLD, 2 * size, 2),
        ("4 periods, with room for 2 records", MAXIMUM, 2 * size, 4),
    ] {
        pebs.arm(counter, pebs.branches(), REGISTER_GROUP)?;
        pebs.set(word, pebs.get(BASE) + bytes);
        bench.subject.mask_lvt(false);
        pebs.run(counter, periods, Writer::dawdle)?;
        let (bytes, nmis, status) = (pebs.bytes_written(), bench.take_nmis(), bench.status()?);
        let is_reloaded = yes_no(bench.read(counter.value)? > counter.mask / 2);
        let answer = format!("{bytes} bytes, {nmis} NMIs, status {status}, reloaded {is_reloaded}");
        bench.observe(format_args!("after {case}"), answer);
    }
    Ok(())
}
