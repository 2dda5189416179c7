//! The registers at rest: which there are, and what they take.

use crate::Subject;
use crate::bench::{Bench, Outcome, require};
use crate::msr::{self, name};
use crate::plan::Plan;
use crate::text::{bits, hex_or_fault, list, numbers, those, yes_no};
use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;

/// The counters and recorders that firmware has left on. It only reads.
pub(crate) fn running(subject: &dyn Subject, plan: &Plan) -> String {
    let selects = plan.general.iter().filter_map(|counter| Some((counter.select?, msr::ENABLE)));
    let others = [msr::FIXED_CTRL, msr::DEBUGCTL, msr::PEBS_ENABLE, msr::LBR_CTL, msr::RTIT_CTL];
    let controls = selects.chain(others.map(|msr| (msr, u64::MAX))).filter(|it| plan.has(it.0));
    list(controls.filter_map(|(msr, enables)| {
        let value = subject.rdmsr(msr).ok().filter(|value| value & enables != 0)?;
        Some(format!("{} = {value:#x}", name(msr)))
    }))
}

pub(super) fn guess(bench: &Bench) -> Outcome {
    require(!bench.plan.cpuid.hypervisor, "bare metal")?;
    require(bench.plan.cpuid.pdcm, "IA32_PERF_CAPABILITIES")?;
    bench.observe(name(msr::CAPABILITIES), hex_or_fault(bench.try_read(msr::CAPABILITIES)));
    Ok(())
}

pub(super) fn existence(bench: &Bench) -> Outcome {
    if let Some(deepest) = bench.plan.reset_value(msr::LBR_DEPTH) {
        bench.try_write(msr::LBR_DEPTH, deepest);
    }
    for family in msr::FAMILIES {
        let reads: Vec<bool> = family.addresses().map(|it| bench.try_read(it).is_some()).collect();
        if let [reads] = reads[..] {
            bench.observe(format_args!("{} can be read", name(family.first)), yes_no(reads));
        } else {
            let (name, first) = (family.name, family.first);
            let numbers = numbers(those(family.count, |number| reads[number as usize]));
            bench.observe(format_args!("{name} (from {first:#x}) can be read for #"), numbers);
        }
    }
    Ok(())
}

/// One bit at a time enables nothing, except TraceEn, which is left out.
pub(super) fn writable_bits(bench: &Bench) -> Outcome {
    let plan = bench.plan;
    // Counter 2 has a bit of its own, and the last one lacks some on several cores.
    let last = plan.general.len() - 1;
    let counters = plan.general.iter().enumerate().filter(|(at, _)| [0, 2, last].contains(at));
    let controls = [msr::FIXED_CTRL, msr::GLOBAL_CTRL, msr::DEBUGCTL, msr::METRICS];
    let pebs = [msr::PEBS_ENABLE, msr::PEBS_DATA_CFG, msr::DS_AREA];
    let lbr = [msr::LBR_SELECT, msr::LBR_TOS, msr::LBR_CTL];
    let output = [msr::RTIT_CTL, msr::RTIT_STATUS, msr::RTIT_BASE, msr::RTIT_POINTERS];
    let filters = [msr::RTIT_CR3, msr::RTIT_BOUND];
    let mut all: Vec<u32> = counters.filter_map(|(_, counter)| counter.select).collect();
    all.extend([&controls[..], &msr::EXTRA, &pebs, &lbr, &output, &filters].concat());
    all.extend(msr::LBR_ENTRIES.into_iter().filter(|[from, ..]| plan.has(*from)).flatten());

    for msr in all.into_iter().filter(|&msr| plan.has(msr)) {
        let untried = if msr == msr::RTIT_CTL { msr::TRACE_ON } else { 0 };
        let mut kept = 0;
        let accepted = those(64, |index| {
            let bit = 1 << index & !untried;
            let is_accepted = bit != 0 && bench.try_write(msr, bit);
            kept |= if is_accepted { bench.try_read(msr).unwrap_or(0) & bit } else { 0 };
            is_accepted
        });
        bench.try_write(msr, 0);
        let name = name(msr);
        bench.observe(format_args!("what {name} takes"), bits(accepted));
        // Fractions of no slots mean nothing.
        if msr != msr::METRICS {
            let lost = bits(accepted & !kept);
            bench.observe(format_args!("what {name} takes and does not keep"), lost);
        }
    }
    for msr in [msr::STATUS, msr::IN_USE, msr::CAPABILITIES] {
        if let Some(value) = bench.try_read(msr).filter(|_| plan.has(msr)) {
            let is_accepted = yes_no(bench.try_write(msr, value));
            bench.observe(format_args!("{} takes its own value", name(msr)), is_accepted);
        }
    }
    Ok(())
}

pub(super) fn widths(bench: &Bench) -> Outcome {
    let plan = bench.plan;
    let general = [msr::PMC, msr::FULL_PMC, msr::V6_PMC].map(|alias| (alias, plan.general[0]));
    let fixed = plan.fixed(0).map(|it| [(msr::FIXED_CTR, it), (msr::V6_FIXED_CTR, it)]);
    let aliases = general.into_iter().chain(fixed.into_iter().flatten());
    for (alias, counter) in aliases.filter(|(alias, _)| plan.has(*alias)) {
        let too_wide = counter.mask.wrapping_add(6);
        for value in [0x7FFF_FFFF, 0x8000_0000, 0x1_0000_0005, too_wide, u64::MAX] {
            let held = bench.try_write(alias, value).then(|| bench.try_read(counter.value));
            let question = format!("{counter} after {value:#x} is written to {}", name(alias));
            bench.observe(question, hex_or_fault(held.flatten()));
        }
    }
    let widths = plan.counters().map(|counter| {
        bench.try_write(counter.value, counter.mask);
        hex_or_fault(bench.try_read(counter.value))
    });
    bench.observe("each counter after it is filled with ones", list(widths));
    Ok(())
}

pub(super) fn rdpmc(bench: &Bench) -> Outcome {
    let rdpmc = |index| bench.subject.rdpmc(index).ok();
    for kind in [0, 0x2000_0000, 0x4000_0000, 0x8000_0000] {
        let numbers = numbers(those(16, |number| rdpmc(kind + number).is_some()));
        bench.observe(format_args!("RDPMC takes {kind:#x} + # for #"), numbers);
    }
    let agreeing = bench.plan.counters().filter(|counter| {
        let value = counter.before_overflow(1000 + u64::from(counter.index));
        let kind = if counter.select.is_some() { 0 } else { 0x4000_0000 };
        bench.try_write(counter.value, value) && rdpmc(kind + counter.number()) == Some(value)
    });
    let agreeing = bits(agreeing.map(|counter| counter.bit()).sum());
    bench.observe("counters whose whole value RDPMC gives", agreeing);
    Ok(())
}

pub(super) fn global(bench: &Bench) -> Outcome {
    require(bench.plan.has(msr::STATUS_RESET), "perfmon version 2")?;
    let accepted = those(64, |index| bench.try_write(msr::STATUS_RESET, 1 << index));
    bench.observe(format_args!("what {} takes", name(msr::STATUS_RESET)), bits(accepted));
    if !bench.plan.has(msr::STATUS_SET) {
        return Ok(());
    }
    let (mut shown, mut stuck) = (0, 0);
    let accepted = those(64, |index| {
        let status = || bench.try_read(msr::STATUS).unwrap_or(0) & 1 << index;
        bench.try_write(msr::STATUS_SET, 1 << index) && {
            shown |= status();
            bench.try_write(msr::STATUS_RESET, 1 << index);
            stuck |= status();
            true
        }
    });
    bench.observe(format_args!("what {} takes", name(msr::STATUS_SET)), bits(accepted));
    bench.observe("those that the status does not show", bits(accepted & !shown));
    bench.observe("those that cannot be reset", bits(stuck));

    for counter in bench.plan.one_of_each() {
        for (case, select) in [
            ("only an event", msr::INSTRUCTIONS),
            ("only a ring", msr::USER | msr::ENABLE),
            ("only INT", msr::INTERRUPT),
        ] {
            bench.reset();
            bench.program(counter, select, 0)?;
            let question = format!("{} with {case} for {counter}", name(msr::IN_USE));
            bench.observe(question, bits(bench.read(msr::IN_USE)?));
        }
    }
    Ok(())
}
