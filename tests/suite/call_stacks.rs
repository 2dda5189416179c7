//! LBR in call-stack mode.

use crate::branch_sampling::{next_branches, sources};
use pmu_core::{BranchFilter as Filter, Error, Event, Refusal, Ring, SampleFlags, Task};
use pmu_sim::{Branch, Hostility, Instruction, Machine};
use pmu_tests::{Rig, machine, with_lbr_format};

const FORMATS: [Option<u8>; 5] = [Some(4), Some(5), Some(6), Some(7), None];
const EVENT: Event = Event::INSTRUCTIONS.period(1000).with_branches(Filter::CALL_STACK);

fn rig(machine: Machine) -> Rig {
    let rig = Rig::on(machine);
    rig.pmu.enable_lbr().unwrap();
    rig.cpu.set_hostility(Hostility::default().access_branches(1));
    rig
}

fn call(rig: &Rig, sites: impl IntoIterator<Item = u64>) {
    for site in sites {
        rig.cpu.execute(Instruction::at(site, Ring::User).branch(Branch::Call, site + 0x100));
    }
}

fn return_to(rig: &Rig, site: u64) {
    rig.cpu.execute(Instruction::at(0x9000, Ring::User).branch(Branch::Return, site + 4));
}

#[test]
fn a_sample_has_the_calls_that_have_not_returned() {
    for format in FORMATS {
        let rig = rig(with_lbr_format(format));
        rig.open(EVENT);
        call(&rig, [0x1000, 0x2000, 0x3000]);
        rig.branches(50);
        return_to(&rig, 0x3000);
        call(&rig, [0x4000]);
        for _ in 0..2 {
            let stack = sources(&next_branches(&rig, Ring::User));
            assert_eq!(stack, [0x4000, 0x2000, 0x1000], "{format:?}");
        }
    }
}

#[test]
fn a_full_stack_is_marked_as_perhaps_cut_short() {
    for (depth, is_marked) in [(31, false), (32, true), (40, true)] {
        let rig = rig(machine("skylake"));
        rig.open(EVENT.user_only());
        call(&rig, (1..=depth).map(|n| n << 12));
        rig.user(1000 - depth);
        let (sample, details) = rig.detailed().pop().unwrap();
        assert_eq!(sample.flags.contains(SampleFlags::STACK_CUT_SHORT), is_marked);
        assert!(details.branches().map(|it| it.from >> 12).eq((1..=depth).rev().take(32)));
    }
}

#[test]
fn each_tasks_stack_survives_switches_deep_idle_and_a_move_to_another_kind_of_lbr() {
    for (format, other) in FORMATS.into_iter().zip(FORMATS.into_iter().cycle().skip(1)) {
        let (here, there) = (rig(with_lbr_format(format)), rig(with_lbr_format(other)));
        let [mut one, mut two] = [1, 2].map(Task::<1, 32>::new);
        for task in [&mut one, &mut two] {
            here.pmu.open_for(task, &[EVENT]).unwrap();
        }
        here.pmu.switch(None, Some(&mut one)).unwrap();
        call(&here, [0x1000, 0x2000, 0x3000]);
        here.pmu.switch(Some(&mut one), Some(&mut two)).unwrap();
        call(&here, [0x7000]);
        here.pmu.switch(Some(&mut two), None).unwrap();
        here.cpu.deep_idle(100);

        here.pmu.switch(None, Some(&mut two)).unwrap();
        assert_eq!(sources(&next_branches(&here, Ring::User)), [0x7000], "{format:?}");
        there.pmu.switch(None, Some(&mut one)).unwrap();
        return_to(&there, 0x3000);
        call(&there, [0x4000]);
        let stack = next_branches(&there, Ring::User);
        assert_eq!(sources(&stack), [0x4000, 0x2000, 0x1000], "{format:?}");
        assert!(stack.iter().all(|entry| entry.to == entry.from + 0x100 && entry.kind.is_none()));
    }
}

#[test]
fn format_4_without_tsx_takes_back_a_stack_in_the_upper_half() {
    const HIGH: u64 = 0xFFFF_9000_0000_1000;
    let options = Rig::options().kernel_addresses(0xFFFF_FFFF_8000_0000..=u64::MAX);
    let rig = Rig::with(machine("haswell"), options);
    rig.pmu.enable_lbr().unwrap();
    let mut task = Task::<1, 16>::new(1);
    rig.pmu.open_for(&mut task, &[EVENT]).unwrap();
    rig.pmu.switch(None, Some(&mut task)).unwrap();
    call(&rig, [HIGH]);
    rig.pmu.switch(Some(&mut task), None).unwrap();
    rig.pmu.switch(None, Some(&mut task)).unwrap();
    assert_eq!(sources(&next_branches(&rig, Ring::User)), [HIGH]);
}

#[test]
fn the_stack_is_kept_up_while_its_event_waits_for_a_counter() {
    let rig = Rig::with(machine("goldmont"), Rig::options().multiplex(true));
    rig.pmu.enable_lbr().unwrap();
    let rivals = rig.pmu.open_group(&[Event::INSTRUCTIONS; 5]).unwrap();
    let id = rig.open(EVENT);
    assert_eq!(rig.pmu.counter(id), Ok(None));
    call(&rig, [0x1000, 0x2000]);
    rig.pmu.close(rivals.get(0).unwrap()).unwrap();
    assert_eq!(sources(&next_branches(&rig, Ring::User)), [0x2000, 0x1000]);
}

#[test]
fn only_the_one_legal_filter_is_taken_and_only_with_room_to_save_it() {
    let rig = rig(machine("skylake"));
    for filter in [Filter::CALL_STACK | Filter::JUMP, Filter::USER] {
        assert_eq!(rig.refusal(EVENT.with_branches(filter)), Refusal::BadBranchFilter);
    }
    let opened = rig.pmu.open_for(&mut Task::<1>::new(1), &[EVENT]);
    assert!(matches!(opened, Err(Error::Refused { reason: Refusal::NeedsCallRoom, .. })));
    assert_eq!(self::rig(machine("nehalem")).refusal(EVENT), Refusal::NoCallStack);
}

#[test]
fn in_ring_0_the_handlers_own_branches_leave_the_stack_as_it_was() {
    for format in FORMATS {
        let rig = rig(with_lbr_format(format));
        let event = EVENT.with_branches(Filter::CALL_STACK | Filter::KERNEL);
        let opened = rig.pmu.open_for(&mut Task::<1, 32>::new(1), &[event]);
        assert!(matches!(opened, Err(Error::Refused { reason: Refusal::NeedsCallRoom, .. })));
        rig.open(event);
        for site in [0x1000, 0x2000] {
            rig.cpu.execute(Instruction::at(site, Ring::Kernel).branch(Branch::Call, 0x9000));
        }
        for _ in 0..3 {
            assert_eq!(sources(&next_branches(&rig, Ring::Kernel)), [0x2000, 0x1000], "{format:?}");
        }
    }
}

#[test]
fn a_stack_that_is_kept_only_for_snapshots_is_each_tasks_own() {
    let rig = rig(machine("skylake"));
    rig.pmu.record_branches(Some(Filter::CALL_STACK)).unwrap();
    let stack = || sources(rig.pmu.snapshot_branches().unwrap().entries());
    let [mut one, mut two] = [1, 2].map(Task::<1, 32>::new);
    rig.pmu.switch(None, Some(&mut one)).unwrap();
    call(&rig, [0x1000]);
    rig.pmu.switch(Some(&mut one), Some(&mut two)).unwrap();
    call(&rig, [0x2000]);
    assert_eq!(stack(), [0x2000]);
    rig.pmu.switch(Some(&mut two), Some(&mut one)).unwrap();
    assert_eq!(stack(), [0x1000]);
}

#[test]
fn a_call_stack_is_stopped_before_the_next_filter_brings_the_freeze() {
    let rig = Rig::new("haswell");
    rig.pmu.record_branches(Some(Filter::CALL_STACK)).unwrap();
    rig.pmu.record_branches(Some(Filter::ANY)).unwrap();
    assert_eq!((rig.msr(0x1D9), rig.cpu.take_warnings()), (1 << 14 | 1 << 11 | 1, vec![]));
}
