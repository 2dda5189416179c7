use pmu_core::{Event, Interrupted, Refusal, Ring, Sample, SampleFlags, SampleTotals, Skid, Task};
use pmu_sim::{Branch, Hostility, Instruction, Simulator};
use pmu_tests::{Rig, machine};
use std::sync::{Arc, Mutex};

#[test]
fn the_overshoot_is_counted_and_comes_off_the_next_period() {
    let rig = Rig::new("icelake");
    rig.cpu.set_hostility(Hostility::seeded(7).skid(1..=90));
    let id = rig.open(Event::INSTRUCTIONS.period(100));
    rig.user(20_095);
    assert_eq!(rig.exact(id), 20_095);
    let samples = rig.samples();
    assert!(
        samples
            .iter()
            .map(|sample| sample.count - u64::from(sample.overshoot))
            .eq((1..=200).map(|n| n * 100))
    );
    let (last, cause) = (samples[199], rig.cpu.truth().last_overflow_ip.unwrap());
    assert_eq!(
        last.interrupted.unwrap().ip,
        cause + Instruction::LENGTH * (1 + u64::from(last.overshoot))
    );
}

#[test]
fn periods_that_pass_within_one_skid_are_counted_as_lost() {
    let rig = Rig::new("icelake").skid(250);
    let id = rig.open(Event::INSTRUCTIONS.period(100));
    rig.user(350);
    let totals = rig.pmu.close(id).unwrap().samples;
    assert_eq!((totals.overflows, totals.kept, totals.lost), (3, 1, 2));
}

/// Overflows once in user code, and once just before a system call. Returns the totals, the ring's
/// samples, and the callback's.
fn skid_into_kernel(rig: &Rig, event: Event) -> (SampleTotals, Vec<Sample>, Vec<Sample>) {
    let called = Arc::new(Mutex::new(Vec::new()));
    let log = called.clone();
    let callback = Box::leak(Box::new(move |sample: &Sample| log.lock().unwrap().push(*sample)));
    let id = rig.open(event.period(100).on_overflow(callback));
    rig.user(202);
    let syscall = Instruction::at(0x1000, Ring::User).branch(Branch::Far, Simulator::KERNEL_IP);
    rig.cpu.execute(syscall.entering(Ring::Kernel));
    rig.kernel(50);
    let called = called.lock().unwrap().clone();
    (rig.pmu.close(id).unwrap().samples, rig.samples(), called)
}

#[test]
fn each_event_chooses_what_becomes_of_a_sample_that_lands_in_the_kernel() {
    let user = Event::INSTRUCTIONS.user_only();
    let scrubbed = SampleFlags::SKIDDED_INTO_KERNEL | SampleFlags::SCRUBBED;
    for (event, kept, flags, ring) in [
        (user, 2, scrubbed, None),
        (user.on_skid(Skid::Drop), 1, scrubbed, None),
        (
            user.on_skid(Skid::Keep).privileged(),
            2,
            SampleFlags::SKIDDED_INTO_KERNEL,
            Some(Ring::Kernel),
        ),
        (Event::INSTRUCTIONS.on_skid(Skid::Drop), 2, SampleFlags::empty(), Some(Ring::Kernel)),
    ] {
        let (totals, samples, called) = skid_into_kernel(&Rig::new("skylake").skid(10), event);
        assert_eq!(
            (totals.overflows, totals.kept, totals.dropped, totals.lost),
            (2, kept, 2 - kept, 0)
        );
        assert_eq!(samples, called[..kept as usize]);
        assert_eq!(
            (called[0].flags, called[0].interrupted.unwrap().ring),
            (SampleFlags::empty(), Ring::User)
        );
        assert_eq!((called[1].flags, called[1].interrupted.map(|state| state.ring)), (flags, ring));
    }
}

#[test]
fn one_events_privilege_does_not_open_the_kernel_to_another() {
    let rig = Rig::new("skylake").skid(10);
    let privileged =
        rig.open(Event::CYCLES.user_only().period(200).on_skid(Skid::Keep).privileged());
    let (_, samples, _) = skid_into_kernel(&rig, Event::INSTRUCTIONS.user_only());
    let in_kernel = samples
        .iter()
        .filter(|sample| sample.interrupted.is_some_and(|state| state.ring == Ring::Kernel));
    assert!(in_kernel.map(|sample| sample.event).eq([privileged]));
}

#[test]
fn seeing_other_code_is_a_privilege() {
    let rig = Rig::new("skylake");
    let any_thread = Event::raw(0x3C | 1 << 21);
    assert_eq!(rig.refusal(Event::CYCLES.period(100).on_skid(Skid::Keep)), Refusal::NeedsPrivilege);
    assert_eq!(rig.refusal(any_thread), Refusal::NeedsPrivilege);
    rig.open(any_thread.privileged());
    assert_eq!(rig.msr(0x38D) >> 4, 0xF);
}

#[test]
fn a_kernel_address_is_scrubbed_whatever_the_ring_and_wherever_the_kernel_lives() {
    for (state, leaks) in [
        (Interrupted::from_frame(0x80_0000, 3, 0x90_0000), false),
        (Interrupted::from_frame(0x10_0000, 3, 0x90_0000), true),
        (Interrupted::from_frame(0x80_0000, 3, 0x1F_FFFF), true),
        (Interrupted::from_frame(0x80_0000, 0, 0x90_0000), true),
    ] {
        let rig =
            Rig::with(machine("skylake"), Rig::options().kernel_addresses(0x10_0000..=0x1F_FFFF))
                .skid(1000);
        rig.open(Event::INSTRUCTIONS.user_only().period(100));
        rig.user(100);
        rig.pmu.handle_pmi(state);
        assert_eq!(rig.samples()[0].interrupted, Some(state).filter(|_| !leaks));
    }
}

#[test]
fn user_code_with_rdpmc_finds_nothing_of_other_tasks() {
    let rig = Rig::new("skylake");
    let [mut trusted, mut other] = [Task::<4>::new(1), Task::new(2)];
    let readable = || [0, 1, 2, 3, 1 << 30].map(|index| rig.cpu.read_pmc(index, Ring::User).ok());
    rig.pmu.open_for(&mut other, &[Event::BRANCHES, Event::BRANCHES, Event::INSTRUCTIONS]).unwrap();
    rig.pmu.switch(None, Some(&mut trusted)).unwrap();
    assert_eq!(readable(), [None; 5]);
    rig.pmu.allow_user_rdpmc(true).unwrap();

    rig.pmu.switch(Some(&mut trusted), Some(&mut other)).unwrap();
    rig.branches(77);
    assert_eq!(readable(), [None; 5]);
    rig.pmu.switch(Some(&mut other), Some(&mut trusted)).unwrap();
    assert_eq!(readable(), [Some(0); 5]);

    let own = rig.open(Event::BRANCHES.per_task());
    let read = || {
        rig.cpu.read_pmc(rig.pmu.counter(own).unwrap().unwrap().rdpmc_index(), Ring::User).unwrap()
    };
    let before = read();
    rig.branches(5);
    assert_eq!(read() - before, 5);
    rig.pmu.switch(Some(&mut trusted), None).unwrap();
    assert_eq!(readable(), [None; 5]);
}
