//! Counters at work, with no interrupt.

use crate::bench::{Bench, Outcome, require};
use crate::msr::{self, BRANCHES, CYCLES, ENABLE, INSTRUCTIONS, KERNEL, USER};
use crate::plan::Counter;
use crate::program::Writer;
use crate::text::{list, yes_no};
use alloc::format;
use alloc::vec::Vec;

/// The events for loads and stores, on one core or another.
const ACCESSES: [u64; 8] = [0x010B, 0x020B, 0x4004, 0x8004, 0x81D0, 0x82D0, 0x83D0, 0x87D0];
const METRICS_ON: u64 = 1 << 48;

fn plain_loop(code: &mut Writer, turns: u32) -> &mut Writer {
    code.repeat(turns, |body| body.nops(1))
}

/// Each kind of branch and access comes a different number of times.
fn mixed_loop(code: &mut Writer, turns: u32) -> &mut Writer {
    code.repeat(turns, |body| {
        body.call(|it| it.load().store()).indirect_call(|it| it.call(|it| it.load()));
        (0..5).fold(body, |body, _| body.not_taken().indirect_jump().load())
    })
}

/// What 100 more turns add. That leaves out what starting and stopping cost.
fn count_100_turns(
    bench: &Bench,
    counter: Counter,
    event: u64,
    code: fn(&mut Writer, u32) -> &mut Writer,
) -> Outcome<i64> {
    let count = |turns| {
        bench.arm(counter, event, 0)?;
        bench.count(counter.bit(), |writer| code(writer, turns))?;
        bench.read(counter.value)
    };
    Ok(count(110)?.wrapping_sub(count(10)?) as i64)
}

pub(super) fn each_counter(bench: &Bench) -> Outcome {
    let plan = bench.plan;
    for (name, event) in [("instructions", INSTRUCTIONS), ("branches", BRANCHES)] {
        let counts = plan.general.iter().map(|it| count_100_turns(bench, *it, event, plain_loop));
        let counts = list(counts.collect::<Outcome<Vec<_>>>()?);
        bench.observe(format_args!("{name} in 100 turns, on each general counter"), counts);
    }
    if let Some(counter) = plan.fixed(0) {
        let count = count_100_turns(bench, counter, INSTRUCTIONS, plain_loop)?;
        bench.observe(format_args!("instructions in 100 turns, on {counter}"), count);
    }
    for counter in plan.one_of_each() {
        bench.arm(counter, INSTRUCTIONS, 0)?;
        bench.count(counter.bit(), |code| code)?;
        let question = format!("instructions of WRMSR, 3 moves and WRMSR, on {counter}");
        bench.observe(question, bench.read(counter.value)?);
    }
    let clocks = [Some(plan.general[0]), plan.fixed(1), plan.fixed(2)];
    for counter in clocks.into_iter().flatten() {
        bench.arm(counter, CYCLES, 0)?;
        bench.count(counter.bit(), |code| code.repeat(1000, Writer::dawdle))?;
        let runs = yes_no(bench.read(counter.value)? != 0);
        bench.observe(format_args!("{counter} counts cycles"), runs);
    }
    Ok(())
}

pub(super) fn enables(bench: &Bench) -> Outcome {
    for counter in bench.plan.one_of_each() {
        let mut cases = Vec::from([
            ("both rings", ENABLE | KERNEL | USER, counter.bit()),
            ("only the outer rings", ENABLE | USER, counter.bit()),
            ("no ring", ENABLE, counter.bit()),
            ("no bit in the global control", ENABLE | KERNEL, 0),
        ]);
        cases.extend(counter.select.map(|_| ("no EN", KERNEL, counter.bit())));
        for (case, select, global) in cases {
            bench.reset();
            bench.program(counter, INSTRUCTIONS | select, 0)?;
            bench.count(global, |code| plain_loop(code, 100))?;
            let counts = yes_no(bench.read(counter.value)? != 0);
            bench.observe(format_args!("{counter} counts in ring 0 with {case}"), counts);
        }
    }
    Ok(())
}

/// Every event that the simulator calls exact, on this core.
pub(super) fn exact_events(bench: &Bench) -> Outcome {
    let branches = (0..0x100).map(|umask| umask << 8 | BRANCHES);
    // Newer cores have a second unit mask.
    let has_umask2 = bench.plan.leaf(7, 1).eax >> 8 & bench.plan.leaf(0x23, 0).ebx & 1 != 0;
    let wide = branches.clone().filter(|_| has_umask2).map(|event| event | 1 << 40);
    let events = [INSTRUCTIONS].into_iter().chain(branches).chain(wide).chain(ACCESSES);
    for event in events.filter(|&event| bench.plan.is_exact(event)) {
        let count = count_100_turns(bench, bench.plan.general[0], event, mixed_loop)?;
        bench.observe(format_args!("event {event:#06x} in 100 turns of a mixed loop"), count);
    }
    Ok(())
}

pub(super) fn overflow(bench: &Bench) -> Outcome {
    for counter in bench.plan.one_of_each() {
        bench.reset();
        bench.subject.mask_lvt(false);
        let run = |period| {
            bench.arm(counter, INSTRUCTIONS, period)?;
            bench.count(counter.bit(), |code| plain_loop(code, 300))?;
            bench.read(counter.value)
        };
        let total = run(0)?;
        run(total.wrapping_add(1))?;
        bench.observe(format_args!("status with {counter} at all ones"), bench.status()?);
        run(total)?;
        bench.observe(format_args!("status with {counter} wrapped to zero"), bench.status()?);
        let lost = total.wrapping_sub(200).wrapping_sub(run(200)?) as i64;
        bench.observe(format_args!("events that {counter} loses as it wraps"), lost);
        bench.wait()?;
        bench.observe(format_args!("NMIs from {counter} without INT"), bench.take_nmis());
        bench.write(counter.value, 0)?;
        bench.observe(format_args!("status after a write to {counter}"), bench.status()?);
        bench.write(msr::STATUS_RESET, counter.bit())?;
        bench.observe(format_args!("status after a reset for {counter}"), bench.status()?);
    }
    Ok(())
}

pub(super) fn top_down(bench: &Bench) -> Outcome {
    let counters = bench.plan.fixed(1).zip(bench.plan.fixed(3));
    let (Some((cycles, slots)), true) = (counters, bench.plan.has(msr::METRICS)) else {
        return require(false, "PERF_METRICS");
    };
    bench.arm(cycles, 0, 0)?;
    bench.arm(slots, 0, 0)?;
    let enabled = cycles.bit() | slots.bit() | METRICS_ON;
    bench.count(enabled, |code| code.repeat(100, |body| body.nops(1000)))?;
    let (metrics, total) = (bench.read(msr::METRICS)?, bench.read(slots.value)?);
    let (bytes, cycles) = (metrics.to_le_bytes(), bench.read(cycles.value)?);
    let width = total.saturating_add(cycles / 2).checked_div(cycles);
    bench.observe("slots in a cycle", width.unwrap_or(0));
    let sum: u32 = bytes[..4].iter().copied().map(u32::from).sum();
    bench.observe("the sum of the first four fractions", sum);
    let are_parts = (0..4).all(|class| bytes[class + 4] <= bytes[class]);
    bench.observe("each of the other four is within its class", yes_no(are_parts));
    let by_rdpmc = bench.subject.rdpmc(0x2000_0000);
    bench.observe("RDPMC gives the same fractions", yes_no(by_rdpmc == Ok(metrics)));
    bench.measure("the fractions for NOPs, in 255ths", list(bytes));

    for (case, slots_value, fractions) in [("zeros", 0, 0), ("a saved pair", 255_000, 0x1020_3F90)]
    {
        bench.write(slots.value, slots_value)?;
        bench.write(msr::METRICS, fractions)?;
        let held = bench.read(msr::METRICS)?;
        bench.observe(format_args!("PERF_METRICS after {case}"), format_args!("{held:#x}"));
    }
    Ok(())
}
