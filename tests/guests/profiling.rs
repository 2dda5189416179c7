//! The host's view of its guests.

use crate::vm::*;
use pmu_core::{Event, Progress, Ring, SampleFlags, Task};
use pmu_sim::vmx::Step;
use pmu_sim::{Hostility, Instruction};
use pmu_tests::{Rig, machine};

#[test]
fn each_sample_is_marked_host_or_guest() {
    for (rig, mode) in rigs() {
        let mut vm = Vm::new(&rig, mode);
        vm.write(SELECT0, INSTRUCTIONS);
        let id = rig.open(Event::INSTRUCTIONS.user_only().with_guests().period(1000));
        for _ in 0..2 {
            vm.user(3000);
            rig.user(1000);
        }
        let samples = rig.samples();
        let marks = samples.iter().map(|sample| sample.flags.contains(SampleFlags::GUEST));
        assert!(marks.eq([true, true, true, false].repeat(2)));
        for state in samples.iter().map(|sample| sample.interrupted.unwrap()) {
            assert_eq!(state.is_guest, state.ip >= GUEST_IP);
        }
        assert_eq!((rig.exact(id), vm.read(PMC0)), (8000, 6000));
    }
}

#[test]
fn a_sample_of_a_guest_never_has_the_hosts_address_or_stack() {
    let options = Rig::options().unwinder(&|_, frame| _ = frame(0x1234));
    let rig = Rig::with(machine("icelake"), options).skid(20);
    let mut vm = Vm::new(&rig, MODES[0]);
    rig.open(Event::INSTRUCTIONS.guests_only().period(1000).with_stack());
    vm.user(2005);
    rig.user(100);
    let [(inside, stack), (skidded, _)] = &rig.detailed()[..] else { panic!("not two samples") };
    assert_eq!(inside.flags, SampleFlags::GUEST | SampleFlags::STACK_CUT_SHORT);
    assert_eq!((stack.stack(), skidded.interrupted), (&[][..], None));
    assert_eq!(skidded.flags, SampleFlags::GUEST | SampleFlags::LATE);
}

#[test]
fn a_task_for_each_virtual_cpu_tells_guests_apart() {
    for (rig, mode) in rigs() {
        let mut vcpus = [1, 2].map(|id| {
            let mut task = Task::<1>::new(id);
            let group = rig.pmu.open_for(&mut task, &[Event::INSTRUCTIONS.guests_only()]).unwrap();
            (Vm::new(&rig, mode), task, group.get(0).unwrap())
        });
        for (work, (vm, task, _)) in [10, 200].into_iter().zip(&mut vcpus) {
            rig.pmu.switch(None, Some(&mut *task)).unwrap();
            vm.user(work);
            rig.kernel(1000);
            rig.pmu.switch(Some(task), None).unwrap();
        }
        let counts = vcpus.map(|(_, task, id)| task.totals(id).unwrap().count);
        assert_eq!(
            counts.map(|it| (it.exact(), it.time_enabled())),
            [(Some(10), 10), (Some(200), 200)]
        );
    }
}

#[test]
fn the_hosts_events_take_turns_on_the_counters_that_a_guest_leaves() {
    let rig = Rig::with(machine("skylake"), Rig::options().multiplex(true));
    let mut vm = Vm::new(&rig, MODES[0]);
    (0..3).for_each(|number| vm.write(SELECT0 + number, BRANCHES));
    let ids = [(); 2].map(|()| rig.open(Event::BRANCHES.guests_only()));
    for _ in 0..10 {
        vm.branches(GUEST_IP, 100);
        rig.pmu.tick().unwrap();
    }
    let counts = ids.map(|id| rig.pmu.read(id).unwrap());
    assert_eq!(counts.map(|count| (count.raw(), count.estimate())), [(500, Some(1000)); 2]);
    assert_eq!(vm.read(PMC0 + 2), 1000);
}

#[test]
fn a_guest_is_stopped_on_exactly_its_nth_instruction() {
    for (seed, (rig, mode)) in (0..5).flat_map(|_| rigs()).enumerate() {
        let mut random = fastrand::Rng::with_seed(seed as u64);
        rig.cpu.set_hostility(Hostility::seeded(seed as u64).skid(0..=30).access_cost(2));
        let mut vm = Vm::new(&rig, mode);
        vm.arm(INSTRUCTIONS, 777);
        let (target, event) =
            (random.u64(1000..3000), Event::INSTRUCTIONS.user_only().guests_only());
        let mut stop = rig.pmu.stop_after_with_margin(event, target, 64).unwrap();
        let plain = Instruction::at(GUEST_IP, Ring::User);
        let end = loop {
            let longest = match stop.poll(&rig.pmu).unwrap() {
                Progress::Run => 500,
                Progress::Step => 1,
                end => break end,
            };
            // What an interrupt cuts short is dropped, so that the test can go on by single steps.
            vm.vcpu.guest.skip_rest();
            let run = Step::Run(plain, random.u64(1..=longest));
            vm.vcpu.guest.push(if random.bool() { run } else { Step::Exiting(plain) });
            vm.vcpu.run_once(&rig.cpu, &rig.pmu).unwrap();
            rig.user(random.u64(0..5));
        };
        assert_eq!(
            (end, vm.vcpu.guest.truth(Ring::User).instructions),
            (Progress::Reached, target)
        );
    }
}

#[test]
fn an_event_that_takes_turns_in_a_guest_keeps_off_the_guests_extra_registers() {
    let rig = Rig::with(pmu_tests::machine("skylake"), Rig::options().multiplex(true));
    let mut vm = Vm::new(&rig, pmu_core::vpmu::Mode::Emulated);
    let hosts = rig.open(Event::raw(0x01B7).config1(4).with_guests());
    for (number, code) in [(0, 0xB7), (1, 0xBB)] {
        vm.write(0x1A6 + number, 1 << number);
        vm.write(SELECT0 + number, 0x41_0100 | code);
    }
    for (filter_bits, times) in [(1, 10), (2, 20), (4, 40)] {
        let request = pmu_sim::Instruction::at(GUEST_IP, pmu_core::Ring::User);
        vm.step(pmu_sim::vmx::Step::Run(request.causing(0x01B7, 1, filter_bits), times));
    }
    let count = rig.pmu.read(hosts).unwrap();
    assert_eq!((vm.read(PMC0), vm.read(PMC0 + 1), count.raw(), count.exact()), (10, 20, 0, None));
}
