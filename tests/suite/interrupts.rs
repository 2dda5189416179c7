use pmu_core::{Error, Event, Handled, Pmi, Refusal, Ring, SampleFlags, Task};
use pmu_sim::{Hostility, Moment, Simulator, Surprise};
use pmu_tests::{Rig, WORKING_PRESETS, machine};
use std::sync::{Arc, Mutex};

const NOW: Moment = Moment::AfterInstructions(0);

#[test]
fn every_period_gives_a_sample_whenever_the_model_unmasks() {
    for preset in WORKING_PRESETS {
        for pmi in [Pmi::Nmi, Pmi::Vector(0xF0)] {
            let rig = Rig::with(machine(preset), Rig::options().pmi(pmi));
            let id = rig.open(Event::INSTRUCTIONS.period(100));
            rig.user(1050);
            let seen: Vec<_> = rig
                .samples()
                .iter()
                .map(|it| (it.event, it.period, it.time, it.interrupted.unwrap().ip))
                .collect();
            let expected: Vec<_> =
                (1..=10).map(|n| (id, 100, n * 100, Simulator::USER_IP + n * 400)).collect();
            assert_eq!(seen, expected, "{preset}");
            assert_eq!(rig.answers(), [Handled::Served(1); 10], "{preset}");
        }
    }
}

#[test]
fn a_pmi_with_no_overflow_is_ours_and_sampling_goes_on() {
    let rig = Rig::new("skylake");
    rig.open(Event::INSTRUCTIONS.period(100));
    rig.cpu.surprise(Surprise::SpuriousPmi, NOW);
    rig.user(100);
    assert_eq!(rig.answers(), [Handled::Served(0), Handled::Served(1)]);
}

#[test]
fn an_overflow_between_the_restart_and_a_late_unmask_is_served() {
    let mut dropped = 0;
    for period in 1000..1040 {
        let rig = Rig::new("icelake");
        rig.cpu.set_hostility(Hostility::default().access_cost(5));
        let ids = [1000, period].map(|period| rig.open(Event::INSTRUCTIONS.period(period)));
        rig.kernel(1500);
        dropped += rig.cpu.truth().dropped_pmis;
        assert_eq!(rig.samples().iter().map(|sample| sample.event).collect::<Vec<_>>(), ids);
    }
    assert!(dropped > 0, "no period put an overflow into the window");
}

#[test]
fn an_overflow_after_an_smi_in_the_handler_does_not_end_the_sampling() {
    // One for each moment of the unmask.
    for preset in ["icelake", "alderlake-e", "goldmont"] {
        for access in 0..12 {
            let rig = Rig::with(machine(preset), Rig::options().exclude_smm(true)).skid(0);
            let id = rig.open(Event::INSTRUCTIONS.period(1000));
            // The PMI is so late that the next is due as soon as the counter is armed.
            let late = Hostility::default().skid(990..=990).access_cost(4);
            rig.cpu.set_hostility(late);
            rig.cpu.surprise(Surprise::Smi(1), Moment::AfterAccesses(access));
            rig.kernel(1990);
            rig.cpu.set_hostility(Hostility::default());
            rig.kernel(5000);
            let totals = rig.pmu.totals(id).unwrap();
            let due = totals.count.raw() / 1000;
            assert_eq!(totals.samples.overflows, due, "{preset}, at access {access}");
        }
    }
}

#[test]
fn an_overflow_of_another_counter_after_an_smi_in_the_handler_is_served() {
    for (access, other_period) in (0..12).flat_map(|it| (1001..1040).map(move |later| (it, later)))
    {
        let rig = Rig::with(machine("icelake"), Rig::options().exclude_smm(true)).skid(0);
        let periods = [1000, other_period];
        let ids = periods.map(|period| rig.open(Event::INSTRUCTIONS.period(period)));
        rig.cpu.set_hostility(Hostility::default().access_cost(4));
        rig.cpu.surprise(Surprise::Smi(1), Moment::AfterAccesses(access));
        rig.kernel(1000);
        rig.cpu.set_hostility(Hostility::default());
        rig.kernel(1500);
        let overflows = ids.map(|id| rig.pmu.totals(id).unwrap().samples.overflows);
        assert_eq!(overflows, [2, 2], "at access {access}, with {periods:?}");
    }
}

#[test]
fn one_pmi_serves_every_counter_that_overflowed() {
    let rig = Rig::new("icelake").skid(10);
    let ids = [100, 100, 105].map(|period| rig.open(Event::INSTRUCTIONS.period(period)));
    rig.user(150);
    assert_eq!(rig.samples().iter().map(|sample| sample.event).collect::<Vec<_>>(), ids);
    // The third counter's own PMI finds nothing, and is still not left for the kernel to report.
    assert_eq!(rig.answers(), [Handled::Served(3), Handled::Served(0)]);
}

#[test]
fn stray_and_stuck_status_bits_give_no_sample_and_no_hang() {
    let rig = Rig::new("skylake");
    let [sampled, counted] = [Event::BRANCHES.period(100), Event::INSTRUCTIONS.period(1 << 20)]
        .map(|event| rig.open(event));
    rig.cpu.surprise(Surprise::StatusBits(1 << 63 | 1 << 2), NOW);
    rig.cpu.surprise(Surprise::StuckStatusBits(1 << 32), NOW);
    rig.branches(300);
    assert!(rig.samples().iter().map(|sample| sample.event).eq([sampled; 3]));
    assert_eq!((rig.exact(counted), rig.msr(0x38E)), (300, 1 << 32));

    rig.answers();
    rig.cpu.surprise(Surprise::ForeignNmi, NOW);
    rig.user(1);
    assert_eq!(rig.answers(), [Handled::NotOurs]);
}

#[test]
fn one_nmi_that_was_latched_behind_a_pmi_is_claimed_and_no_other() {
    let rig = Rig::new("skylake").skid(0);
    rig.open(Event::INSTRUCTIONS.user_only().period(100));
    let nmi_behind_pmi = |instructions_later| {
        rig.user(100);
        let state = rig.interrupts()[0].0.state;
        let state = pmu_core::Interrupted::at(state.ip + instructions_later, state.ring);
        [(); 2].map(|()| rig.pmu.handle_pmi(state))
    };
    assert_eq!(nmi_behind_pmi(0), [Handled::Served(0), Handled::NotOurs]);
    assert_eq!(nmi_behind_pmi(1), [Handled::NotOurs; 2]);

    rig.user(100);
    let state = rig.interrupts()[0].0.state;
    rig.cpu.idle(1 << 30);
    assert_eq!(rig.pmu.handle_pmi(state), Handled::NotOurs);
}

#[test]
fn status_bits_of_others_are_left_set() {
    let rig = Rig::new("firmware-owned");
    rig.open(Event::INSTRUCTIONS.period(100));
    rig.cpu.surprise(Surprise::StatusBits(1 << 55 | 1), NOW);
    rig.user(100);
    assert_eq!((rig.samples().len(), rig.msr(0x38E)), (1, 1 << 55 | 1));
}

#[test]
fn a_foreign_nmi_is_not_claimed_inside_the_driver_or_outside() {
    let rig = Rig::new("skylake");
    rig.open(Event::INSTRUCTIONS.period(100));
    rig.cpu.surprise(Surprise::ForeignNmi, Moment::AfterInstructions(10));
    rig.user(50);
    rig.cpu.surprise(Surprise::ForeignNmi, Moment::AfterAccesses(1));
    rig.open(Event::CYCLES);
    rig.pmu.suspend().unwrap();
    rig.cpu.surprise(Surprise::ForeignNmi, NOW);
    rig.user(1);
    assert_eq!(rig.answers(), [Handled::NotOurs; 3]);
}

#[test]
fn an_nmi_inside_the_driver_with_the_entry_unmasked_is_claimed_for_our_status_bits_alone() {
    for (bit, has_pebs, expected) in [
        (32, false, Handled::Deferred),
        (62, true, Handled::Deferred),
        (62, false, Handled::NotOurs),
        (55, true, Handled::NotOurs),
        (63, true, Handled::NotOurs),
    ] {
        let rig = Rig::new("skylake");
        if has_pebs {
            rig.enable_pebs(4096);
        }
        rig.open(Event::INSTRUCTIONS.period(100));
        rig.cpu.surprise(Surprise::StatusBits(1 << bit), NOW);
        rig.user(1);
        rig.cpu.surprise(Surprise::ForeignNmi, Moment::AfterAccesses(1));
        rig.open(Event::CYCLES);
        assert_eq!(rig.answers(), [expected], "bit {bit}");
    }
}

#[test]
fn a_pmi_inside_the_driver_is_served_on_the_way_out() {
    let rig = Rig::new("icelake").skid(1000);
    let sampled = rig.open(Event::INSTRUCTIONS.period(100));
    rig.user(120);
    rig.cpu.surprise(Surprise::PmiArrives, Moment::AfterAccesses(1));
    rig.open(Event::BRANCHES);
    assert_eq!(rig.answers(), [Handled::Deferred]);
    let [sample] = rig.samples()[..] else { panic!("expected one sample") };
    assert_eq!((sample.event, sample.interrupted.unwrap().ip), (sampled, Simulator::DRIVER_IP));
    assert_eq!(rig.msr(0x834), 0x400, "the entry is still masked");
}

#[test]
fn a_read_that_a_reload_interrupts_starts_again() {
    let rig = Rig::new("icelake").skid(1000);
    let id = rig.open(Event::INSTRUCTIONS.period(100));
    rig.user(120);
    rig.cpu.surprise(Surprise::PmiArrives, Moment::AfterAccesses(0));
    assert_eq!(rig.exact(id), 120);
    assert_eq!(rig.answers(), [Handled::Served(1)]);
}

#[test]
fn a_pmi_that_outlives_its_event_credits_nobody_else() {
    let rig = Rig::new("skylake").skid(50);
    let old = rig.open(Event::BRANCHES.period(100));
    rig.branches(110);
    let totals = rig.pmu.close(old).unwrap();
    assert_eq!(rig.msr(0x38E), 0);
    let new = rig.open(Event::BRANCHES.period(1000));
    rig.branches(100);

    assert_eq!(rig.answers(), [Handled::Served(0)]);
    assert_eq!(
        (totals.count.exact(), totals.samples.overflows, totals.samples.kept),
        (Some(110), 1, 1)
    );
    let [sample] = rig.samples()[..] else { panic!("expected one sample") };
    assert_eq!((sample.event, sample.flags, sample.interrupted), (old, SampleFlags::LATE, None));
    assert_eq!((rig.exact(new), rig.pmu.totals(new).unwrap().samples.overflows), (100, 0));
}

#[test]
fn a_storm_is_throttled_and_reported_and_ends_by_itself() {
    let rig = Rig::with(machine("skylake"), Rig::options().throttle(100, 1_000_000));
    assert_eq!(rig.refusal(Event::CYCLES.period(1)), Refusal::PeriodTooShort(2));
    // The way back from the handler alone is longer than the period.
    rig.cpu.set_hostility(Hostility::default().access_cost(3).interrupt_cost(40));
    let id = rig.open(Event::INSTRUCTIONS.period(10));
    rig.kernel(500_000);
    assert_eq!(rig.pmu.totals(id).unwrap().samples.throttled, 1);
    assert!(rig.cpu.truth().pmis <= 105);
    assert_eq!(rig.samples().len(), 100);

    rig.kernel(2_000_000);
    assert!(!rig.samples().is_empty(), "the throttle did not end");
    let totals = rig.pmu.close(id).unwrap();
    assert_eq!(totals.count.exact(), Some(rig.cpu.truth().counted(32)));
    assert_eq!(totals.samples.overflows, totals.count.raw() / 10);
    assert_eq!(totals.samples.overflows, totals.samples.kept + totals.samples.lost);
}

#[test]
fn a_tick_ends_a_throttle_whose_time_is_up() {
    let rig = Rig::with(machine("skylake"), Rig::options().throttle(10, 10_000));
    rig.open(Event::INSTRUCTIONS.period(10));
    rig.user(1000);
    assert_eq!((rig.samples().len(), rig.accesses(|| rig.pmu.tick())), (10, 0));
    rig.cpu.idle(10_000);
    rig.pmu.tick().unwrap();
    rig.user(50);
    assert_eq!(rig.samples().len(), 5);
}

#[test]
fn a_full_ring_counts_what_it_loses() {
    let rig = Rig::new("skylake");
    let id = rig.open(Event::INSTRUCTIONS.period(100));
    rig.user(30_000);
    assert_eq!(rig.samples().last().unwrap().count, 25_600);
    rig.user(500);
    let totals = rig.pmu.close(id).unwrap().samples;
    assert_eq!((totals.overflows, totals.kept, totals.lost), (305, 261, 44));
}

#[test]
fn a_callback_can_read_and_is_told_when_it_may_not_change_things() {
    let rig = Rig::new("skylake");
    let other = rig.open(Event::CYCLES);
    let (pmu, seen) = (Arc::downgrade(&rig.pmu), Arc::new(Mutex::new(Vec::new())));
    let log = seen.clone();
    rig.open(Event::INSTRUCTIONS.period(100).on_overflow(Box::leak(Box::new(
        move |sample: &pmu_core::Sample| {
            let pmu = pmu.upgrade().unwrap();
            let counts = [sample.event, other].map(|id| pmu.read(id).unwrap().raw());
            log.lock().unwrap().push((counts, pmu.close(other).err()));
        },
    ))));
    rig.cpu.run(250, Ring::User);
    assert_eq!(
        *seen.lock().unwrap(),
        [([100; 2], Some(Error::Busy)), ([200; 2], Some(Error::Busy))]
    );
}

#[test]
fn sampling_by_frequency_follows_the_rate_of_the_event() {
    const SECOND: u64 = 10_000_000;
    let rig = Rig::with(machine("skylake"), Rig::options().tsc_hz(SECOND));
    let id = rig.open(Event::BRANCHES.frequency(200));
    let mut weight = 0;
    for branches_in_1000 in [500, 2, 900] {
        for millisecond in 0..1000 {
            for _ in 0..10 {
                rig.branches(branches_in_1000);
                rig.user(1000 - branches_in_1000);
            }
            if millisecond % 4 == 0 {
                rig.pmu.tick().unwrap();
            }
        }
        let samples = rig.samples();
        assert!(
            samples.len().abs_diff(200) <= 10,
            "{} samples at {branches_in_1000}",
            samples.len()
        );
        weight += samples.iter().map(|sample| sample.period).sum::<u64>();
        assert_eq!(weight, samples.last().unwrap().count);
    }
    assert_eq!(rig.pmu.close(id).unwrap().samples.lost, 0);
    assert_eq!(rig.refusal(Event::CYCLES.frequency(501)), Refusal::FrequencyOutOfRange(500));
    assert_eq!(Rig::new("haswell").refusal(Event::CYCLES.frequency(100)), Refusal::UnknownTscRate);
}

#[test]
fn a_storm_of_slow_interrupts_is_throttled_too() {
    let rig = Rig::new("kvm-v2");
    rig.open(Event::INSTRUCTIONS.period(100));
    // Each access is a VM exit, so that 1,000 interrupts take longer than the throttle's window.
    rig.cpu.set_hostility(Hostility::default().access_cost(3000).interrupt_cost(3000));
    rig.user(1000);
    assert!(rig.cpu.truth().pmis < 300);
}

#[test]
fn a_throttle_ends_for_a_task_whose_turns_are_shorter_than_its_backoff() {
    let (rig, mut task) =
        (Rig::with(machine("skylake"), Rig::options().throttle(10, 10_000)), Task::<1>::new(1));
    rig.pmu.open_for(&mut task, &[Event::INSTRUCTIONS.period(100)]).unwrap();
    for _ in 0..3 {
        rig.pmu.switch(None, Some(&mut task)).unwrap();
        rig.user(5000);
        rig.pmu.switch(Some(&mut task), None).unwrap();
        rig.cpu.idle(10_000);
        assert_eq!(rig.samples().len(), 10);
    }
}

#[test]
fn a_read_from_an_nmi_inside_the_driver_is_right_or_busy() {
    let rig = Rig::new("icelake");
    let (id, seen) = (rig.open(Event::BRANCHES.user_only()), Arc::new(Mutex::new(Vec::new())));
    let log = seen.clone();
    rig.cpu
        .connect(&rig.pmu, move |pmu, _| log.lock().unwrap().push(pmu.read(id).map(|it| it.raw())));
    rig.branches(7);
    for access in 0..3 {
        rig.pmu.disable(id).unwrap();
        rig.cpu.surprise(Surprise::ForeignNmi, Moment::AfterAccesses(access));
        rig.pmu.enable(id).unwrap();
    }
    let seen = seen.lock().unwrap();
    assert!(seen.contains(&Ok(7)) && seen.contains(&Err(Error::Busy)), "{seen:?}");
}
