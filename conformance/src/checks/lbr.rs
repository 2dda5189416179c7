//! Last branch records, legacy and architectural.

use crate::bench::{Bench, Outcome, Stop, require};
use crate::msr::{self, BRANCHES, INTERRUPT};
use crate::program::{Program, Writer};
use crate::text::{bits, list, numbers, those, yes_no};
use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;

const FREEZE_ON_PMI: u64 = 1 << 11;

/// One choice of branches: as MSR_LBR_SELECT, whose bits leave out, and as IA32_LBR_CTL.
#[derive(Clone, Copy)]
struct Filter {
    legacy: u64,
    architectural: u64,
}

const ALL: Filter = Filter { legacy: 0, architectural: 0x7F_0006 };
const CALL_STACK: Filter = Filter { legacy: 0x3C4, architectural: 0x38_000E };

struct Lbr<'a> {
    bench: &'a Bench<'a>,
    /// FROM, TO and INFO of entry 0.
    bases: [u32; 3],
    depth: u32,
    is_architectural: bool,
}

impl<'a> Lbr<'a> {
    fn find(bench: &'a Bench) -> Outcome<Self> {
        let plan = bench.plan;
        let bases = msr::LBR_ENTRIES.into_iter().find(|[from, ..]| plan.has(*from));
        let bases = bases.ok_or(Stop("it needs last branch records".into()))?;
        let depth = plan.reset_value(msr::LBR_DEPTH);
        if let Some(depth) = depth {
            bench.write(msr::LBR_DEPTH, depth)?;
        }
        let entries = || (0..32).take_while(|entry| plan.has(bases[0] + entry)).count() as u32;
        let is_architectural = depth.is_some();
        Ok(Self {
            bench,
            bases,
            depth: depth.map_or_else(entries, |it| it as u32),
            is_architectural,
        })
    }

    /// The register whose bit 0 turns recording on.
    fn switch(&self) -> u32 {
        if self.is_architectural { msr::LBR_CTL } else { msr::DEBUGCTL }
    }

    fn start<'w>(&self, code: &'w mut Writer, filter: Filter, debugctl: u64) -> &'w mut Writer {
        if self.is_architectural {
            return code
                .wrmsr(msr::DEBUGCTL, debugctl)
                .wrmsr(msr::LBR_CTL, filter.architectural | 1);
        }
        if self.bench.plan.has(msr::LBR_SELECT) {
            code.wrmsr(msr::LBR_SELECT, filter.legacy);
        }
        code.wrmsr(msr::DEBUGCTL, debugctl | 1)
    }

    fn stop<'w>(&self, code: &'w mut Writer) -> &'w mut Writer {
        code.wrmsr(self.switch(), 0)
    }

    /// The register at `base` of each entry, newest first.
    fn column(&self, base: u32) -> Outcome<Vec<u64>> {
        let top = if self.is_architectural { 0 } else { self.bench.read(msr::LBR_TOS)? as u32 };
        let slot = |age: u32| if self.is_architectural { age } else { top.wrapping_sub(age) };
        (0..self.depth).map(|age| self.bench.read(base + slot(age) % self.depth)).collect()
    }

    /// Sources and targets without their flags, newest first.
    fn addresses(&self) -> Outcome<Vec<(u64, u64)>> {
        const ADDRESS: u64 = (1 << 48) - 1;
        let is_packed = !self.is_architectural && self.bench.plan.capabilities() & 0x3F == 0;
        let entries = self.column(self.bases[0])?.into_iter().zip(self.column(self.bases[1])?);
        let unpack = |(from, to): (u64, u64)| match is_packed {
            true => (from & 0xFFFF_FFFF, from >> 32),
            false => (from & ADDRESS, to & ADDRESS),
        };
        Ok(entries.map(unpack).collect())
    }

    /// Runs `body`, and names the entries that it has left, oldest first. Some cores cannot have
    /// their entries cleared, so a loop fills them beforehand.
    fn record(
        &self,
        filter: Filter,
        body: impl FnOnce(&mut Writer) -> &mut Writer,
    ) -> Outcome<Vec<String>> {
        let mut filled = 0;
        let program = Program::new(|code| {
            self.start(code, ALL, 0).repeat(self.depth + 1, |body| body.nops(1));
            self.start(self.stop(code).mark(&mut filled), filter, 0);
            self.stop(body(code))
        });
        self.bench.run(&program)?;
        let is_new =
            |(from, _): &(u64, u64)| self.bench.offset(*from).is_none_or(|at| at >= filled);
        let mut entries: Vec<_> = self.addresses()?.into_iter().take_while(is_new).collect();
        entries.reverse();
        Ok(entries.into_iter().map(|(from, to)| self.name(&program, from, to)).collect())
    }

    fn name(&self, program: &Program, from: u64, to: u64) -> String {
        if (from, to) == (0, 0) { "empty".into() } else { self.bench.branch(program, from, to) }
    }
}

pub(super) fn entries(bench: &Bench) -> Outcome {
    let lbr = Lbr::find(bench)?;
    let entries = lbr.record(ALL, |code| code.repeat(100, |body| body.nops(1)))?;
    bench.observe("the entries after a long loop", list(entries));
    let entries = lbr.record(ALL, Writer::tour)?;
    bench.observe("the entries after a tour of all near branches", list(entries));

    // Whether a branch was mispredicted, and the cycles that it took, are not for a check to say.
    let has_cycles_in_to = !lbr.is_architectural && bench.plan.capabilities() & 0x3F == 6;
    let known =
        [0x7FFF << 48, if has_cycles_in_to { 0 } else { 0xFFFF << 48 }, 0x70FF_FFFF_FFFF_0000];
    for (base, known) in lbr.bases.into_iter().zip(known).filter(|(base, _)| bench.plan.has(*base))
    {
        let flags = bits(lbr.column(base)?[0] & known);
        bench
            .observe(format_args!("other bits of the newest entry, as {}", msr::name(base)), flags);
    }
    if !lbr.is_architectural {
        let before = bench.read(msr::LBR_TOS)?;
        bench.run(&Program::new(|code| lbr.stop(lbr.start(code, ALL, 0).jump().jump().jump())))?;
        let moved = bench.read(msr::LBR_TOS)?.wrapping_sub(before) % u64::from(lbr.depth);
        bench.observe("how far 3 jumps move the top of the stack", moved);
        return Ok(());
    }
    let types = lbr.column(lbr.bases[2])?.into_iter().take(8).rev().map(|info| info >> 56 & 0xF);
    bench.observe("the types of the tour's entries", list(types));
    bench.write(msr::LBR_DEPTH, lbr.depth.into())?;
    let left = lbr.addresses()?.into_iter().filter(|entry| *entry != (0, 0)).count();
    bench.observe("entries that a write of the depth leaves", left);
    let depths = (0..=72).step_by(4).filter(|&depth| bench.try_write(msr::LBR_DEPTH, depth));
    bench.observe(format_args!("values that {} takes", msr::name(msr::LBR_DEPTH)), list(depths));
    if bench.try_write(msr::LBR_DEPTH, 8) {
        let readable = those(64, |entry| bench.try_read(lbr.bases[0] + entry).is_some());
        bench.observe("entries that can be read at a depth of 8", numbers(readable));
    }
    bench.write(msr::LBR_DEPTH, lbr.depth.into())
}

/// Each bit is tried by its number, so no table of ours says what it should mean.
pub(super) fn filters(bench: &Bench) -> Outcome {
    let lbr = Lbr::find(bench)?;
    require(lbr.is_architectural || bench.plan.has(msr::LBR_SELECT), "an LBR with a filter")?;
    let (register, fields) = match lbr.is_architectural {
        true => (msr::LBR_CTL, [1, 2, 16, 17, 18, 19, 20, 21, 22]),
        false => (msr::LBR_SELECT, [0, 1, 2, 3, 4, 5, 6, 7, 8]),
    };
    for number in fields {
        let (legacy, architectural) = (ALL.legacy ^ 1 << number, ALL.architectural ^ 1 << number);
        let entries = list(lbr.record(Filter { legacy, architectural }, Writer::tour)?);
        let register = msr::name(register);
        bench.observe(
            format_args!("the tour, less what bit {number} of {register} is for"),
            entries,
        );
    }
    Ok(())
}

pub(super) fn call_stacks(bench: &Bench) -> Outcome {
    let lbr = Lbr::find(bench)?;
    let is_offered = match lbr.is_architectural {
        true => bench.try_write(msr::LBR_CTL, CALL_STACK.architectural),
        false => bench.try_write(msr::LBR_SELECT, CALL_STACK.legacy),
    };
    require(is_offered, "an LBR with a call-stack mode")?;
    // The slots that returns have left are the oldest, and `record` does not reach them.
    let entries = lbr.record(CALL_STACK, |code| {
        code.call(|outer| outer.tour().indirect_call(|inner| lbr.stop(inner.call(|it| it.jump()))))
    })?;
    bench.observe("the stack within a call and an indirect call", list(entries));
    lbr.record(CALL_STACK, |code| code.call(|outer| outer.call(|inner| inner.nops(1))))?;
    let emptied = lbr.addresses()?.into_iter().filter(|(from, _)| *from == 0).count();
    bench.observe("entries that are empty after two nested calls have returned", emptied);

    fn nest<'w>(lbr: &Lbr, code: &'w mut Writer, depth: u32) -> &'w mut Writer {
        if depth == 0 { lbr.stop(code) } else { code.call(|inner| nest(lbr, inner, depth - 1)) }
    }
    let entries = lbr.record(CALL_STACK, |code| nest(&lbr, code, lbr.depth + 3))?;
    bench.observe("the stack within more calls than it holds", list(entries));
    Ok(())
}

pub(super) fn freeze(bench: &Bench) -> Outcome {
    let (lbr, counter) = (Lbr::find(bench)?, bench.plan.general[0]);
    require(bench.plan.has(msr::GLOBAL_CTRL), "perfmon version 2")?;
    bench.subject.mask_lvt(false);
    bench.arm(counter, BRANCHES | INTERRUPT, 256)?;
    // The overflow comes in the first loop. An LBR that goes on ends with the second one's jumps.
    let program = bench.count(counter.bit(), |code| {
        lbr.start(code, ALL, FREEZE_ON_PMI).repeat(1000, Writer::dawdle);
        code.repeat(100, Writer::jump).jump()
    })?;
    let newest = |program: &Program| {
        let (from, to) = lbr.addresses()?[0];
        Outcome::Ok(lbr.name(program, from, to))
    };
    bench.observe("the newest entry after a PMI in a loop", newest(&program)?);
    bench.observe("the status after it", bench.status()?);
    bench.observe("the LBR is still enabled", yes_no(bench.read(lbr.switch())? & 1 != 0));

    let thaw = Program::new(|code| {
        match bench.plan.cpuid.perfmon_version {
            4.. => code.wrmsr(msr::STATUS_RESET, msr::LBRS_FROZEN),
            _ => lbr.start(code, ALL, FREEZE_ON_PMI),
        };
        lbr.stop(code.indirect_jump())
    });
    bench.run(&thaw)?;
    bench.observe("the newest entry once the freeze is undone", newest(&thaw)?);
    Ok(())
}

/// The simulator has no debug exceptions. The driver expects that one may stop the LBR.
pub(super) fn debug_exception(bench: &Bench) -> Outcome {
    let lbr = Lbr::find(bench)?;
    bench.run(&Program::new(|code| lbr.start(code, ALL, 0).single_step()))?;
    let is_on = bench.read(lbr.switch())? & 1 != 0;
    bench.measure(
        format!("bit 0 of {} after a single step", msr::name(lbr.switch())),
        u8::from(is_on),
    );
    Ok(())
}
