//! The PMI, as an NMI whose handler only counts it.

use crate::bench::{Bench, Outcome, require};
use crate::msr::{self, BRANCHES, INSTRUCTIONS, INTERRUPT};
use crate::plan::Counter;
use crate::program::{Program, Writer};
use crate::text::{bits, list, yes_no};
use alloc::format;
use alloc::vec::Vec;

const FREEZE_ON_PMI: u64 = 1 << 12;
/// It is above every core's least period.
const PERIOD: u64 = 256;

/// Makes counters overflow once, at the same instruction, and gives the NMIs that follow.
fn overflow(bench: &Bench, counters: &[Counter]) -> Outcome<u64> {
    counters.iter().try_for_each(|&it| bench.arm(it, INSTRUCTIONS | INTERRUPT, PERIOD))?;
    let enabled = counters.iter().map(|counter| counter.bit()).sum();
    bench.count(enabled, |code| code.repeat(200, Writer::dawdle))?;
    nmis_after_a_while(bench)
}

fn nmis_after_a_while(bench: &Bench) -> Outcome<u64> {
    bench.wait().map(|()| bench.take_nmis())
}

pub(super) fn delivery(bench: &Bench) -> Outcome {
    let (plan, unmask) = (bench.plan, || bench.subject.mask_lvt(false));
    for counter in plan.one_of_each() {
        bench.reset();
        unmask();
        bench.observe(
            format_args!("NMIs for an overflow of {counter}"),
            overflow(bench, &[counter])?,
        );
        let lvt = bench.subject.read_lvt();
        bench.observe(
            format_args!("the LVT entry after that of {counter}"),
            format_args!("{lvt:#x}"),
        );
        bench.observe(format_args!("the status after that of {counter}"), bench.status()?);
    }

    let first = plan.general[0];
    bench.reset();
    bench.observe("NMIs for an overflow while the LVT entry is masked", overflow(bench, &[first])?);
    bench.observe("the status after it", bench.status()?);
    unmask();
    bench.observe("NMIs when the entry is then unmasked", nmis_after_a_while(bench)?);

    bench.reset();
    unmask();
    overflow(bench, &[first])?;
    unmask();
    let early = nmis_after_a_while(bench)?;
    bench.observe("NMIs when a PMI's mask is cleared before its status", early);
    unmask();
    bench.observe("NMIs for an overflow whose status bit is still set", overflow(bench, &[first])?);

    if let [first, second, ..] = plan.general[..] {
        bench.reset();
        unmask();
        bench.observe("NMIs for two overflows at once", overflow(bench, &[first, second])?);
        bench.observe("the status after both", bench.status()?);
    }
    if plan.has(msr::STATUS_SET) {
        bench.reset();
        unmask();
        bench.arm(first, INSTRUCTIONS | INTERRUPT, 0)?;
        bench.write(msr::STATUS_SET, first.bit())?;
        bench.observe("NMIs for a status bit that software sets", nmis_after_a_while(bench)?);
    }
    Ok(())
}

/// In a row of NOPs, an address is also a count of instructions.
pub(super) fn skid(bench: &Bench) -> Outcome {
    const NOPS: usize = 12_000;
    for counter in bench.plan.one_of_each() {
        let mut skids = Vec::new();
        for _ in 0..9 {
            bench.reset();
            bench.subject.mask_lvt(false);
            bench.arm(counter, INSTRUCTIONS | INTERRUPT, PERIOD)?;
            let mut start = 0;
            bench.count(counter.bit(), |code| code.mark(&mut start).nops(NOPS))?;
            // The WRMSR that starts the counter is its first event.
            let overflow = start + PERIOD as usize - 1;
            let has_come = nmis_after_a_while(bench)? != 0;
            let stopped = bench.offset(bench.nmi_address()).filter(|&at| at < start + NOPS);
            skids.extend(stopped.filter(|_| has_come).map(|at| at as i64 - overflow as i64));
        }
        skids.sort_unstable();
        let answer = match skids[..] {
            [] => "no PMI came among them".into(),
            _ => list(skids),
        };
        bench.measure(format_args!("NOPs from the overflow of {counter} to its PMI"), answer);
    }
    Ok(())
}

pub(super) fn freeze(bench: &Bench) -> Outcome {
    let [trigger, witness, ..] = bench.plan.general[..] else {
        return require(false, "two general counters");
    };
    require(bench.plan.has(msr::GLOBAL_CTRL), "perfmon version 2")?;
    let enabled = trigger.bit() | witness.bit();
    let is_counting = || {
        let before = bench.read(witness.value)?;
        bench.wait()?;
        Outcome::Ok(yes_no(bench.read(witness.value)? != before))
    };
    for (case, interrupt, is_masked) in [
        ("an overflow without INT", 0, false),
        ("a PMI that is masked", INTERRUPT, true),
        ("a PMI", INTERRUPT, false),
    ] {
        bench.reset();
        bench.subject.mask_lvt(is_masked);
        bench.write(msr::DEBUGCTL, FREEZE_ON_PMI)?;
        bench.arm(trigger, BRANCHES | interrupt, PERIOD)?;
        bench.arm(witness, BRANCHES, 0)?;
        bench.run(&Program::new(|code| {
            code.wrmsr(msr::GLOBAL_CTRL, enabled).repeat(1000, Writer::dawdle)
        }))?;
        let (counts, status) = (is_counting()?, bench.status()?);
        let control = bits(bench.read(msr::GLOBAL_CTRL)?);
        let state = format!("counting {counts}, status {status}, global control {control}");
        bench.observe(format_args!("after {case}"), state);
    }
    let overshoot = bench.read(witness.value)?.wrapping_sub(PERIOD) as i64;
    bench.measure("turns of a slow loop from the overflow to the freeze", overshoot);
    bench.write(msr::STATUS_RESET, trigger.bit())?;
    bench.observe("counting, once the overflow is cleared", is_counting()?);
    match bench.plan.cpuid.perfmon_version {
        4.. => bench.write(msr::STATUS_RESET, msr::COUNTERS_FROZEN)?,
        _ => bench.write(msr::GLOBAL_CTRL, enabled)?,
    }
    bench.observe("counting, once the freeze is undone", is_counting()?);
    Ok(())
}
