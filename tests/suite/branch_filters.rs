//! The filters for far branches and transactions, and the LBR by XSAVES.

use pmu_core::{BranchFilter as F, Error, Event, Interrupted, Refusal, Ring, Task};
use pmu_sim::{Branch, Instruction};
use pmu_tests::{Rig, machine};

const KERNEL: u64 = 0xFFFF_8000_0000_0000;

/// The code at the sources of the branches of `run`, which are told apart by their lowest byte.
fn read_code(address: u64, bytes: &mut [u8]) -> usize {
    let code: &[u8] = match address as u8 {
        1 => &[0xFF, 0xD0],
        2 => &[0x0F, 0x05],
        4 => &[0x48, 0xCF],
        5 => &[0x48, 0x0F, 0x07],
        6 => &[0xC3],
        7 => &[0xFF, 0xE0],
        _ => &[0x90],
    };
    bytes[..code.len()].copy_from_slice(code);
    code.len()
}

/// A call, a system call, an interrupt of the kernel, the returns from those, a jump in a transaction, and its abort.
fn run(rig: &Rig) {
    let (user, kernel) =
        (|ip| Instruction::at(ip, Ring::User), |ip| Instruction::at(KERNEL + ip, Ring::Kernel));
    rig.cpu.execute(user(0x101).branch(Branch::IndirectCall, 0x202));
    rig.cpu.execute(user(0x202).branch(Branch::Far, KERNEL + 0x303).entering(Ring::Kernel));
    rig.cpu.interrupt(
        32,
        Interrupted::at(KERNEL + 0x303, Ring::Kernel),
        Interrupted::at(KERNEL + 0x404, Ring::Kernel),
    );
    rig.cpu.execute(kernel(0x404).iret(KERNEL + 0x505, Ring::Kernel));
    rig.cpu.execute(kernel(0x505).branch(Branch::Far, 0x606).entering(Ring::User));
    rig.cpu.execute(user(0x606).branch(Branch::Return, 0x707));
    rig.cpu.execute(user(0x707).branch(Branch::IndirectJump, 0x808).in_transaction());
    rig.cpu.abort_transaction(0x808, 0x909, Ring::User);
}

#[test]
fn each_of_perfs_filters_keeps_just_its_branches() {
    for preset in ["skylake", "sapphirerapids"] {
        for (filter, expected) in [
            (F::ANY_CALL | F::FAR_ENTRY, &[1, 2, 3][..]),
            (F::RETURN | F::FAR_RETURN, &[4, 5, 6]),
            (F::FAR_RETURN, &[4, 5]),
            (F::ABORT, &[8]),
            (F::INDIRECT_JUMP | F::INDIRECT_CALL | F::IN_TRANSACTION, &[7]),
            (F::INDIRECT_JUMP | F::INDIRECT_CALL | F::NO_TRANSACTION, &[1]),
            (F::IN_TRANSACTION, &[7, 8]),
            (F::FAR | F::FAR_ENTRY, &[2, 3, 4, 5, 8]),
        ] {
            let rig = Rig::with(machine(preset), Rig::options().code_reader(&read_code));
            rig.pmu.record_branches(Some(filter)).unwrap();
            run(&rig);
            let snapshot = rig.pmu.snapshot_branches().unwrap();
            let found = Vec::from_iter(snapshot.entries().iter().rev().map(|it| it.from as u8));
            assert_eq!(found, expected, "{preset}, {filter:?}");
        }
        let rig = Rig::new(preset);
        for (filter, why) in [
            (F::FAR_ENTRY, Refusal::NeedsCodeReader),
            (F::IN_TRANSACTION | F::NO_TRANSACTION, Refusal::BadBranchFilter),
        ] {
            assert_eq!(rig.pmu.record_branches(Some(filter)), Err(Error::BranchesRefused(why)));
        }
    }
}

#[test]
fn xsaves_gives_the_same_branches_and_call_stacks_for_a_few_accesses() {
    for preset in ["sapphirerapids", "alderlake-e", "pantherlake-p"] {
        let [by_msrs, by_xsaves] =
            [machine(preset), machine(preset).with_lbr_xsaves()].map(|machine| {
                let rig = Rig::on(machine);
                rig.pmu.enable_lbr().unwrap();
                let mut tasks = [1, 2].map(Task::<1, 32>::new);
                let event =
                    Event::INSTRUCTIONS.user_only().period(100).with_branches(F::CALL_STACK);
                tasks.iter_mut().for_each(|task| _ = rig.pmu.open_for(task, &[event]).unwrap());
                let [one, other] = &mut tasks;
                let (mut running, mut waiting) = (one, other);
                rig.pmu.switch(None, Some(running)).unwrap();
                let accesses = rig.accesses(|| {
                    for turn in 1..=12 {
                        for call in 0..turn % 5 {
                            rig.cpu.execute(
                                Instruction::at(turn << 12 | call << 4, Ring::User)
                                    .branch(Branch::Call, turn << 16),
                            );
                        }
                        rig.user(100);
                        rig.pmu.switch(Some(running), Some(waiting)).unwrap();
                        std::mem::swap(&mut running, &mut waiting);
                    }
                });
                (
                    Vec::from_iter(
                        rig.detailed().iter().map(|(_, it)| Vec::from_iter(it.branches())),
                    ),
                    accesses,
                )
            });
        assert_eq!(by_msrs.0, by_xsaves.0, "{preset}");
        assert!(
            by_msrs.0.len() == 12 && by_msrs.0[11].len() == 12 && by_xsaves.1 * 2 < by_msrs.1,
            "{by_msrs:?} {by_xsaves:?}"
        );
    }
}

#[test]
fn with_no_code_reader_a_filter_is_taken_if_the_hardware_and_the_rings_can_apply_it() {
    for (preset, filter, refusal) in [
        ("skylake", F::FAR_ENTRY | F::USER, None),
        ("skylake", F::FAR | F::FAR_RETURN, None),
        ("skylake", F::ABORT, None),
        ("skylake", F::CALL | F::ABORT, Some(Refusal::NeedsCodeReader)),
        ("skylake", F::ANY | F::WITH_KINDS, Some(Refusal::NeedsCodeReader)),
        ("sapphirerapids", F::CALL | F::ABORT | F::WITH_KINDS, None),
        ("skylake", F::USER, Some(Refusal::BadBranchFilter)),
        ("ivybridge", F::CALL_STACK, Some(Refusal::NoCallStack)),
    ] {
        let result = Rig::new(preset).pmu.record_branches(Some(filter));
        assert_eq!(result.err(), refusal.map(Error::BranchesRefused), "{preset}, {filter:?}");
    }
}

#[test]
fn a_pmi_freezes_the_lbr_for_samples_and_for_ring_0_but_never_a_call_stack() {
    for (options, filter, is_sampled, freezes) in [
        (Rig::options(), F::ANY | F::USER, false, 0),
        (Rig::options(), F::ANY | F::USER, true, 1),
        (Rig::options(), F::CALL_STACK | F::KERNEL, true, 0),
        (pmu_core::Options::new(), F::ANY, false, 0),
    ] {
        let rig = Rig::with(machine("skylake"), options);
        rig.pmu.record_branches(Some(filter)).unwrap();
        rig.open(Event::CYCLES);
        is_sampled.then(|| rig.open(Event::CYCLES.period(1000).with_branches(filter)));
        assert_eq!(rig.msr(0x1D9) >> 11 & 1, freezes, "{filter:?}");
    }
}

#[test]
fn the_entries_are_cleared_only_for_a_new_reader_or_for_other_counted_events() {
    let (rig, filter) = (Rig::new("lunarlake-p"), F::ANY | F::USER);
    rig.pmu.record_branches(Some(filter)).unwrap();
    let sampled = Event::CYCLES.user_only().period(1000).with_branches(filter);
    let counted = sampled.in_branch_counters();
    for (event, is_kept) in [
        (Event::CYCLES, true),
        (sampled, false),
        (sampled, true),
        (counted, false),
        (counted, false),
    ] {
        rig.branches(1);
        rig.open(event);
        assert_eq!(
            rig.pmu.snapshot_branches().unwrap().entries().is_empty(),
            !is_kept,
            "{event:?}"
        );
    }
    for bits in [1 << 24, 1 << 23, 1 << 18] {
        let odd = Event::raw(0xC4 | bits).period(1000).with_branches(filter);
        assert_eq!(rig.refusal(odd.in_branch_counters()), Refusal::NoBranchCounter);
    }
}
