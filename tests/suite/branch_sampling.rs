//! LBR: the branches on a sample, in each format and under each filter.

use crate::recorder_features::as_guest;
use pmu_core::{BranchEntry, BranchFilter as Filter, BranchKind, Error, Event, NoLbr, Precision};
use pmu_core::{Refusal, Ring, Skid, Task};
use pmu_sim::{Branch, Hostility, Instruction, Machine, MsrLie, Simulator};
use pmu_tests::{Rig, machine, with_lbr_format};

pub(crate) const FORMATS: [Option<u8>; 9] =
    [Some(0), Some(1), Some(2), Some(3), Some(4), Some(5), Some(6), Some(7), None];
const KERNEL: u64 = Simulator::KERNEL_IP;
const PERIOD: u64 = 1000;
const EVENT: Event = Event::INSTRUCTIONS.period(PERIOD);

/// Each kind of branch is at an address of its own, where `read_code` has such an instruction.
const KINDS: [(Branch, BranchKind, Filter, &[u8]); 7] = [
    (Branch::Taken, BranchKind::Conditional, Filter::CONDITIONAL, &[0x75, 0x3E]),
    (Branch::IndirectJump, BranchKind::IndirectJump, Filter::INDIRECT_JUMP, &[0xFF, 0xE0]),
    (Branch::Jump, BranchKind::Jump, Filter::JUMP, &[0xEB, 0x3E]),
    (Branch::IndirectCall, BranchKind::IndirectCall, Filter::INDIRECT_CALL, &[0xFF, 0xD0]),
    (Branch::Call, BranchKind::Call, Filter::CALL, &[0xE8, 0x3B, 0, 0, 0]),
    (Branch::Return, BranchKind::Return, Filter::RETURN, &[0xC3]),
    (Branch::Far, BranchKind::Far, Filter::FAR, &[0x48, 0xCB]),
];

fn read_code(address: u64, into: &mut [u8]) -> usize {
    let code = KINDS.get((address >> 12) as usize - 1).map_or(&[][..], |kind| kind.3);
    into[..code.len()].copy_from_slice(code);
    code.len()
}

fn rig(machine: Machine) -> Rig {
    let rig = Rig::with(machine, Rig::options().sibling_is_idle(true));
    rig.pmu.enable_lbr().unwrap();
    rig
}

/// Before stepping 10, a PMI must not freeze its LBR.
fn early_atom(stepping: u32) -> Machine {
    machine("nehalem").with_cpuid(1, 0, |leaf| leaf.eax = 0x106C0 | stepping)
}

/// Jumps from each of these addresses to 64 bytes further on.
pub(crate) fn jump<const N: usize>(
    rig: &Rig<N>,
    ring: Ring,
    sources: impl IntoIterator<Item = u64>,
) {
    for from in sources {
        rig.cpu.execute(Instruction::at(from, ring).branch(Branch::Jump, from + 64));
    }
}

/// Runs plain instructions up to the next sample, and returns its branches.
pub(crate) fn next_branches(rig: &Rig, ring: Ring) -> Vec<BranchEntry> {
    for _ in 0..2 * PERIOD {
        if let Some((_, details)) = rig.detailed().pop() {
            return details.branches().collect();
        }
        rig.cpu.run(1, ring);
    }
    panic!("no sample came")
}

pub(crate) fn sources(entries: &[BranchEntry]) -> Vec<u64> {
    entries.iter().map(|entry| entry.from).collect()
}

#[test]
fn every_format_gives_the_newest_first_from_a_ring_that_is_part_full_or_has_wrapped() {
    for (format, taken) in FORMATS.into_iter().flat_map(|it| [(it, 3), (it, 45)]) {
        let rig = Rig::on(with_lbr_format(format));
        let lbr = rig.pmu.enable_lbr().unwrap();
        assert_eq!(lbr.legacy_format, format);
        rig.open(EVENT.with_branches(Filter::ANY));
        // Format 0 has only 32 bits for an address.
        let base = if format == Some(0) { 0x8100_0000 } else { KERNEL };
        let all: Vec<u64> = (0..taken).map(|n| base + 0x100 * n).collect();
        jump(&rig, Ring::Kernel, all.clone());
        let entries = next_branches(&rig, Ring::Kernel);
        let newest = all.iter().rev().take(lbr.depth.into()).map(|&from| (from, from + 64));
        assert!(entries.iter().map(|it| (it.from, it.to)).eq(newest), "{format:?}: {entries:x?}");
    }
}

#[test]
fn mispredictions_and_cycles_are_given_where_the_format_has_them() {
    for format in FORMATS {
        let rig = rig(with_lbr_format(format));
        rig.open(EVENT.user_only().with_branches(Filter::ANY));
        let jump = |from| Instruction::at(from, Ring::User).branch(Branch::Taken, 0x9000);
        rig.cpu.execute(jump(0x1000));
        rig.user(20);
        rig.cpu.execute(jump(0x2000).mispredicted());
        rig.user(6);
        rig.cpu.execute(jump(0x3000));
        let entries = next_branches(&rig, Ring::User);
        let (has_flag, has_cycles) =
            (format.is_none_or(|it| it >= 3), format.is_none_or(|it| it >= 5));
        let expected = [(0x3000, false, 7), (0x2000, true, 21)].map(|(from, wrong, cycles)| {
            (from, has_flag.then_some(wrong), has_cycles.then_some(cycles))
        });
        let found: Vec<_> =
            entries.iter().map(|it| (it.from, it.is_mispredicted, it.cycles)).collect();
        assert_eq!(found[..2], expected, "{format:?}");
        assert!(entries.iter().all(|it| it.to == 0x9000 && !it.in_transaction && !it.is_abort));
    }
}

#[test]
fn neither_the_skid_nor_the_handler_pushes_a_samples_branches_out() {
    for (format, freeze) in FORMATS.into_iter().flat_map(|it| [(it, false), (it, true)]) {
        let rig = rig(with_lbr_format(format));
        rig.pmu.request_freeze(freeze).unwrap();
        rig.open(
            EVENT
                .user_only()
                .privileged()
                .with_branches(Filter::ANY | Filter::USER | Filter::KERNEL),
        );
        rig.cpu.set_hostility(Hostility::default().skid(40..=40).access_branches(3));
        // Each sample also shows that the one before it has let the LBR go on.
        for round in 1..4 {
            jump(&rig, Ring::User, (1..=PERIOD + 40).map(|n| round << 20 | n << 4));
            let (sample, details) = rig.detailed().pop().unwrap();
            let entries: Vec<_> = details.branches().collect();
            let cause = rig.cpu.truth().last_overflow_ip.unwrap();
            let expected: Vec<_> = (0..entries.len() as u64).map(|age| cause - 16 * age).collect();
            assert!(entries.len() >= 4 && sample.interrupted.unwrap().ip > cause + 500);
            assert_eq!(sources(&entries), expected, "{format:?}, freeze {freeze}");
        }
    }
}

#[test]
fn where_no_pmi_freezes_the_lbr_the_handler_stops_it_first() {
    let rig = rig(early_atom(2));
    rig.open(EVENT.user_only().with_branches(Filter::ANY));
    rig.cpu.set_hostility(Hostility::default().access_branches(1));
    for _ in 0..2 {
        jump(&rig, Ring::User, (1..=PERIOD).map(|n| n << 4));
        // Of its 8 entries, the interrupt takes one and the way to the stop two.
        let expected = [0, 1, 2, 3, 4].map(|age| (PERIOD - age) << 4);
        assert_eq!(sources(&next_branches(&rig, Ring::User)), expected);
    }
}

#[test]
fn a_record_that_is_drained_while_the_lbr_runs_gets_none_of_the_later_branches() {
    let rig = rig(early_atom(2)).skid(u32::MAX);
    rig.enable_pebs(64 << 10);
    rig.open(EVENT.precise(Precision::Record).with_branches(Filter::ANY));
    jump(&rig, Ring::User, (1..=PERIOD + 20).map(|n| n << 4));
    rig.pmu.flush().unwrap();
    let [(_, details)] = &rig.detailed()[..] else { panic!("not one sample") };
    assert_eq!(details.branches().len(), 0);
}

#[test]
fn each_filter_gives_its_kinds_and_no_others_whatever_the_hardware_can_do() {
    let without = |ebx: u32, ecx: u32| {
        with_lbr_format(None).with_cpuid(0x1C, 0, |leaf| (leaf.ebx, leaf.ecx) = (ebx, ecx))
    };
    let machines = FORMATS.map(with_lbr_format).into_iter().chain([without(0, 7), without(0, 0)]);
    for (index, machine) in machines.enumerate() {
        for (at, (_, kind, filter, _)) in KINDS.into_iter().enumerate() {
            let options = Rig::options().sibling_is_idle(true).code_reader(&read_code);
            let rig = Rig::with(machine.clone(), options);
            rig.pmu.enable_lbr().unwrap();
            rig.open(EVENT.user_only().with_branches(filter | Filter::WITH_KINDS));
            // The smallest LBR has four entries, so the wanted one comes late enough for that.
            for at in (at + 3..at + 10).map(|at| at % 7) {
                let from = (at as u64 + 1) << 12;
                rig.cpu.execute(Instruction::at(from, Ring::User).branch(KINDS[at].0, from + 64));
            }
            let found: Vec<_> =
                next_branches(&rig, Ring::User).iter().map(|it| (it.from, it.kind)).collect();
            assert_eq!(found, [((at as u64 + 1) << 12, Some(kind))], "machine {index}");
        }
    }
}

#[test]
fn each_kind_has_the_bits_that_intel_gives_it() {
    for (filter, select, control) in [
        (Filter::CONDITIONAL, 0x1F9, 0x01_0005),
        (Filter::JUMP, 0x17D, 0x02_0005),
        (Filter::INDIRECT_JUMP, 0x1BD, 0x04_0005),
        (Filter::CALL, 0x1F5, 0x08_0005),
        (Filter::INDIRECT_CALL, 0x1ED, 0x10_0005),
        (Filter::RETURN, 0x1DD, 0x20_0005),
        (Filter::FAR, 0x0FD, 0x40_0005),
        (Filter::CALL_STACK, 0x3C5, 0x38_000D),
    ] {
        for (preset, msr, value) in
            [("skylake", 0x1C8, select), ("sapphirerapids", 0x14CE, control)]
        {
            let rig = rig(machine(preset));
            rig.open(EVENT.user_only().with_branches(filter));
            assert_eq!(rig.msr(msr), value, "{filter:?} on {preset}");
        }
    }
}

#[test]
fn a_filter_that_two_threads_share_is_left_open_and_applied_in_software() {
    let rig = Rig::with(machine("nehalem"), Rig::options().code_reader(&read_code));
    rig.pmu.enable_lbr().unwrap();
    rig.open(EVENT.user_only().with_branches(Filter::JUMP));
    assert_eq!(rig.msr(0x1C8), 0);
    jump(&rig, Ring::User, [0x3000]);
    jump(&rig, Ring::Kernel, [KERNEL]);
    rig.cpu.execute(Instruction::at(0x1000, Ring::User).branch(Branch::Taken, 0x1040));
    assert_eq!(sources(&next_branches(&rig, Ring::User)), [0x3000]);
}

#[test]
fn a_filter_that_takes_code_to_apply_is_refused_without_a_reader() {
    let calls = EVENT.with_branches(Filter::CALL);
    for (format, refusal) in [(Some(1), true), (Some(3), true), (Some(5), false), (None, false)] {
        let opened = rig(with_lbr_format(format)).pmu.open(calls);
        let is_refused =
            matches!(opened, Err(Error::Refused { reason: Refusal::NeedsCodeReader, .. }));
        assert_eq!((is_refused, opened.is_ok()), (refusal, !refusal), "{format:?}");
    }
}

#[test]
fn a_user_only_event_sees_no_kernel_address_on_the_way_into_the_kernel_or_out() {
    for format in FORMATS.into_iter().skip(1) {
        for (skid, sees) in [(Skid::Scrub, false), (Skid::Keep, format.is_some())] {
            let rig = rig(with_lbr_format(format));
            rig.open(EVENT.user_only().privileged().on_skid(skid).with_branches(Filter::ANY));
            let far = |from, ring, to, next| {
                Instruction::at(from, ring).branch(Branch::Far, to).entering(next)
            };
            rig.cpu.execute(far(0x1000, Ring::User, KERNEL, Ring::Kernel));
            rig.cpu.execute(far(KERNEL + 8, Ring::Kernel, 0x1004, Ring::User));
            jump(&rig, Ring::User, [0x2000]);
            let expected = if sees { vec![0x2000, KERNEL + 8] } else { vec![0x2000] };
            assert_eq!(sources(&next_branches(&rig, Ring::User)), expected, "{format:?}");
        }
    }
    let prying = EVENT.user_only().with_branches(Filter::ANY | Filter::KERNEL);
    assert_eq!(rig(machine("skylake")).refusal(prying), Refusal::NeedsPrivilege);
}

#[test]
fn a_second_user_with_another_filter_is_refused_or_if_a_task_brings_it_stranded() {
    let rig = rig(machine("skylake"));
    let [any, calls] = [Filter::ANY, Filter::ANY_CALL].map(|filter| EVENT.with_branches(filter));
    let mut task = Task::<1>::new(1);
    let of_task = rig.pmu.open_for(&mut task, &[calls]).unwrap().get(0);
    rig.open(any);
    rig.open(any);
    assert_eq!(rig.refusal(calls), Refusal::OtherBranchFilter);
    let refused = Err(Error::BranchesRefused(Refusal::OtherBranchFilter));
    assert_eq!(rig.pmu.record_branches(Some(Filter::RETURN)), refused);
    assert_eq!(rig.pmu.switch(None, Some(&mut task)).unwrap().stranded, of_task);
    jump(&rig, Ring::User, [0x2000]);
    assert_eq!(sources(&next_branches(&rig, Ring::User)), [0x2000]);
}

#[test]
fn no_task_sees_the_branches_of_the_one_before() {
    for (format, is_per_task) in FORMATS.into_iter().flat_map(|it| [(it, false), (it, true)]) {
        let rig = rig(with_lbr_format(format));
        let event = EVENT.user_only().with_branches(Filter::ANY);
        let [mut one, mut two] = [1, 2].map(Task::<1>::new);
        if is_per_task {
            for task in [&mut one, &mut two] {
                rig.pmu.open_for(task, &[event]).unwrap();
            }
        } else {
            rig.open(event);
        }
        rig.pmu.switch(None, Some(&mut one)).unwrap();
        jump(&rig, Ring::User, [0x1000]);
        rig.pmu.switch(Some(&mut one), Some(&mut two)).unwrap();
        jump(&rig, Ring::User, [0x2000]);
        assert_eq!(sources(&next_branches(&rig, Ring::User)), [0x2000], "{format:?}");
    }
}

#[test]
fn adaptive_records_carry_their_own_branches_and_so_may_wait() {
    for (preset, pmis) in [("icelake", 0), ("sapphirerapids", 0), ("skylake", 2)] {
        let rig = rig(machine(preset)).skid(5);
        rig.enable_pebs(64 << 10);
        rig.open(EVENT.user_only().precise(Precision::ExactIp).with_branches(Filter::ANY));
        jump(&rig, Ring::User, (1..=2 * PERIOD + 10).map(|n| n << 4));
        assert_eq!(rig.cpu.truth().pmis, pmis, "{preset}");
        let samples = rig.detailed();
        assert_eq!(samples.len(), 2);
        for (sample, details) in samples {
            let cause = sample.interrupted.unwrap().ip;
            assert!(details.branches().map(|it| it.from).eq((0..32).map(|age| cause - 16 * age)));
        }
    }
}

#[test]
fn what_an_earlier_kernel_or_a_sleep_left_is_not_shown_and_closing_leaves_no_trace() {
    let dirty = machine("skylake").with_boot_write(0x680, 0x7000).with_boot_write(0x1D9, 0x3);
    let rig = rig(dirty);
    assert_eq!(rig.msr(0x1D9), 1 << 14 | 0x2);
    let id = rig.open(EVENT.user_only().with_branches(Filter::ANY_CALL | Filter::JUMP));
    assert_eq!(next_branches(&rig, Ring::User), []);
    rig.pmu.suspend().unwrap();
    rig.cpu.power_cycle();
    rig.pmu.resume().unwrap();
    jump(&rig, Ring::User, [0x2000]);
    rig.branches(3);
    assert_eq!(sources(&next_branches(&rig, Ring::User)), [0x2000]);
    rig.pmu.close(id).unwrap();
    assert_eq!(rig.msr(0x1D9), 1 << 14 | 0x2);
}

#[test]
fn where_there_is_no_usable_lbr_the_driver_says_why() {
    assert_eq!(Rig::new("skylake").refusal(EVENT.with_branches(Filter::ANY)), Refusal::NeedsLbr);
    for (machine, why) in [
        (pmu_tests::with_version(4), NoLbr::UnknownModel),
        (machine("kvm-v2"), NoLbr::HiddenByHypervisor),
        (machine("skylake").with_lying_msr(0x680, MsrLie::ReadsZero), NoLbr::HiddenByHypervisor),
        (machine("skylake").with_lying_msr(0x680, MsrLie::Faults), NoLbr::HiddenByHypervisor),
        (machine("skylake").with_perf_capabilities(0x33C9), NoLbr::UnknownFormat(9)),
    ] {
        assert_eq!(Rig::on(machine).pmu.enable_lbr(), Err(Error::NoLbr(why)));
    }
}

#[test]
fn a_guest_does_not_freeze_the_lbr_of_a_core_whose_freeze_is_broken() {
    for (stepping, freeze) in [(2, 0), (10, 1 << 11)] {
        let rig = rig(as_guest(early_atom(stepping)));
        rig.open(EVENT.with_branches(Filter::ANY));
        assert_eq!(rig.msr(0x1D9) & 1 << 11, freeze, "stepping {stepping}");
    }
}

#[test]
fn code_is_read_only_for_kinds_that_are_asked_for_and_that_the_lbr_lacks() {
    let (of_lbr, of_code) = (Some(BranchKind::Jump), Some(BranchKind::Conditional));
    for (preset, filter, kind) in [
        ("skylake", Filter::ANY, None),
        ("skylake", Filter::ANY | Filter::WITH_KINDS, of_code),
        ("sapphirerapids", Filter::ANY, of_lbr),
        ("sapphirerapids", Filter::ANY | Filter::WITH_KINDS, of_lbr),
    ] {
        let rig = Rig::with(machine(preset), Rig::options().code_reader(&read_code));
        rig.pmu.record_branches(Some(filter)).unwrap();
        jump(&rig, Ring::User, [0x1000]);
        assert_eq!(rig.pmu.snapshot_branches().unwrap().entries()[0].kind, kind, "{preset}");
    }
}
