//! Code that changes under a trace.

use crate::allocator::allocations;
use crate::bench::*;
use crate::program::Program;
use pmu_core::CodeChange::{Free, LivePatch, Load, Patch};
use pmu_core::{Ring, TraceConfig, TraceMode};
use pmu_pt::{EventKind, Gap, Image};
use pmu_sim::{Branch, Instruction, Simulator};
use pmu_tests::{Driver, Rig};
use std::hint::black_box;

const PLAIN: TraceConfig = TraceConfig::new(TraceMode::UntilFull).user_only();
const SITE: u64 = 0x7000;
/// A NOP that can be patched, two more, and a system call.
const FUNCTION: [u8; 6] = [0x66, 0x90, 0x90, 0x90, 0x0F, 0x05];
const NOP: [u8; 2] = [0x66, 0x90];
const JUMP: [u8; 2] = [0xEB, 0x02];

/// Runs [`FUNCTION`], which leaves the same packets whether or not it jumps.
fn call(cpu: &Simulator, jumps: bool) -> Vec<u64> {
    let at = |offset: u64, length| Instruction::at(SITE + offset, Ring::User).of_length(length);
    let mut path = match jumps {
        true => vec![at(0, 2).branch(Branch::Jump, SITE + 4)],
        false => vec![at(0, 2), at(2, 1), at(3, 1)],
    };
    path.push(at(4, 2).branch(Branch::Far, Simulator::KERNEL_IP).entering(Ring::Kernel));
    path.iter().inspect(|&&instruction| cpu.execute(instruction)).map(|it| it.ip).collect()
}

/// Loads a program, runs it and frees it. Returns what ran.
fn visit(rig: &Rig, seed: u64, instructions: usize) -> Vec<u64> {
    let mut program = Program::user(seed);
    rig.pmu.before_code_change(Load { address: program.base, bytes: &program.code }).unwrap();
    program.run(&rig.cpu, instructions);
    rig.pmu.before_code_change(Free { address: program.base, bytes: &program.code }).unwrap();
    program.ran
}

#[test]
fn a_nop_that_is_patched_into_a_jump_and_back_decodes_as_it_ran() {
    for ((name, machine), timed) in machines().zip([true, false].into_iter().cycle()) {
        let rig = Rig::on(machine);
        rig.start(PLAIN.tsc(timed), 16 * KIB);
        rig.pmu.before_code_change(Load { address: SITE, bytes: &FUNCTION }).unwrap();
        let mut ran = call(&rig.cpu, false);
        for (old, new) in [(NOP, JUMP), (JUMP, NOP), (NOP, JUMP)] {
            rig.pmu.before_code_change(Patch { address: SITE, old: &old, new: &new }).unwrap();
            ran.extend(call(&rig.cpu, new == JUMP));
        }
        assert_exact(&decode(&rig.stop(), &[]), &ran, name);
    }
}

#[test]
fn code_from_before_the_trace_is_kept_when_it_is_patched_or_freed() {
    let rig = Rig::new("skylake");
    rig.start(PLAIN, 16 * KIB);
    let mut ran = call(&rig.cpu, false);
    assert_eq!(rig.pmu.with_trace(|trace| trace.code_versions().count()), Ok(0));
    rig.pmu.before_code_change(Patch { address: SITE, old: &NOP, new: &JUMP }).unwrap();
    ran.extend(call(&rig.cpu, true));
    let patched = [&JUMP, &FUNCTION[2..]].concat();
    rig.pmu.before_code_change(Free { address: SITE, bytes: &patched }).unwrap();
    assert_exact(&decode(&rig.stop(), &[]), &ran, "older code");
}

#[test]
fn one_address_can_be_used_again_and_again() {
    for (name, machine) in machines() {
        let rig = Rig::on(machine);
        rig.start(PLAIN.tsc(false).code_log(16 * KIB), 64 * KIB);
        let ran = Vec::from_iter((0..10).flat_map(|seed| visit(&rig, seed, 700)));
        assert_exact(&decode(&rig.stop(), &[]), &ran, name);
    }
}

#[test]
fn a_full_log_gives_gaps_and_never_the_code_of_the_file() {
    let rig = Rig::new("icelake");
    rig.start(PLAIN, 256 * KIB);
    let ran = Vec::from_iter((0..60).flat_map(|seed| visit(&rig, seed, 300)));
    let listing = decode(&rig.stop(), &[&Program::user(1000)]);
    let gaps = assert_stretches(&listing, &ran, "a full log");
    assert!(gaps.len() >= 50 && gaps.iter().all(|gap| *gap == Gap::Code), "{gaps:?}");
    assert!(listing.addresses.len() >= 900 && ran.starts_with(&listing.addresses));
}

#[test]
fn a_ring_lets_go_of_the_code_that_it_has_overwritten() {
    let rig = Rig::new("icelake");
    rig.start(TraceConfig::new(TraceMode::Ring).code_log(8 * KIB), 4 * KIB);
    let mut ran = Vec::new();
    for seed in 0..60 {
        ran.extend(visit(&rig, seed, [2500, 30_000][usize::from(seed % 20 == 7)]));
        assert_ends(&rig.pmu.with_trace(|trace| decode(trace, &[])).unwrap(), &ran, 2000, seed);
    }
}

#[test]
fn a_streams_log_is_sent_on_and_emptied() {
    let (rig, mut image, mut ran) = (Rig::new("broadwell"), Image::new(), Vec::new());
    let mut stream = rig.start_stream(TraceConfig::new(TraceMode::Stream), 16 * KIB);
    for seed in 0..40 {
        ran.extend(visit(&rig, seed, 2000));
        let send_on = |trace: &mut pmu_core::Trace| {
            image.extend(trace.code_versions().map(code_of));
            trace.forget_code_versions();
        };
        rig.pmu.with_trace(send_on).unwrap();
        stream.drain();
    }
    assert_exact(&stream.decode(&image), &ran, "a stream");
}

#[test]
fn a_task_that_is_switched_out_is_told_of_changes_too() {
    let rig = Rig::new("goldmont");
    let (mut trace, mut ran) = (rig.try_trace(PLAIN, 16 * KIB).ok(), Vec::new());
    for change in
        [Load { address: SITE, bytes: &FUNCTION }, Patch { address: SITE, old: &NOP, new: &JUMP }]
    {
        trace.as_mut().unwrap().before_code_change(change);
        rig.pmu.swap_trace(&mut trace).unwrap();
        ran.extend(call(&rig.cpu, matches!(change, Patch { .. })));
        rig.pmu.swap_trace(&mut trace).unwrap();
    }
    assert_exact(&decode(&trace.unwrap(), &[]), &ran, "switched out");
}

#[test]
fn a_pass_through_a_live_patch_is_a_gap_on_each_cpu_whichever_bytes_it_met() {
    let rigs = [Rig::new("skylake"), Rig::new("skylake")];
    let everywhere =
        |change| rigs.iter().for_each(|rig| rig.pmu.before_code_change(change).unwrap());
    rigs.iter().for_each(|rig| rig.start(PLAIN.mtc(9), 16 * KIB));
    everywhere(Load { address: SITE, bytes: &FUNCTION });
    let before = rigs.each_ref().map(|rig| call(&rig.cpu, false));
    everywhere(LivePatch { address: SITE, old: &NOP });
    call(&rigs[0].cpu, false);
    call(&rigs[1].cpu, true);
    everywhere(Load { address: SITE, bytes: &JUMP });
    for (rig, before) in rigs.iter().zip(before) {
        let after = call(&rig.cpu, true);
        let listing = decode(&rig.stop(), &[]);
        assert_eq!(
            Vec::from_iter(listing.failures().map(|it| it.kind)),
            [EventKind::Gap(Gap::Code)]
        );
        assert_eq!(listing.addresses, [before, after].concat());
    }
}

#[test]
fn with_no_trace_a_notification_is_one_load_and_one_branch_and_keeps_nothing() {
    #[inline(never)]
    fn notify<const DOES: bool>(pmu: &Driver) {
        if DOES {
            _ = pmu.before_code_change(Free { address: SITE, bytes: &FUNCTION });
        }
        black_box(());
    }
    let rig = Rig::new("icelake");
    rig.start(PLAIN, 16 * KIB);
    let trace = rig.stop();
    let cost = |notify: fn(&Driver)| {
        let before = rig.cpu.truth().user;
        pmu_host::step(&rig.cpu, Ring::User, || black_box(notify)(&rig.pmu));
        let after = rig.cpu.truth().user;
        [after.loads - before.loads, after.branches - before.branches]
    };
    let [loads, branches] = cost(notify::<false>);
    assert_eq!(cost(notify::<true>), [loads + 1, branches + 1]);
    assert_eq!(rig.accesses(|| assert_eq!(allocations(|| notify::<true>(&rig.pmu)), 0)), 0);
    assert_eq!(trace.code_versions().count(), 0);

    rig.pmu.start_trace(trace).unwrap();
    assert_eq!(allocations(|| notify::<true>(&rig.pmu)), 0);
}
