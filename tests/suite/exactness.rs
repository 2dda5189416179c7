//! What spoils a count without stopping it: SMM, the reload after a record, wraps, errata and dead
//! counters. A count that is called exact must be the truth.

use pmu_core::{Counter, CountingPmu, Error, Event, Options, Pmi, Precision, Refusal, Ring};
use pmu_core::{SampleFlags, SelfTestError};
use pmu_sim::{Branch, Hostility, Instruction, Machine, Moment, Simulator, Surprise};
use pmu_tests::{Rig, WORKING_PRESETS, machine, with_pebs_format, with_version};

fn without_smm_freeze() -> Machine {
    machine("skylake").with_perf_capabilities(0x23C5)
}

fn run_with_smis(cpu: &Simulator, smi: Surprise) {
    for _ in 0..4 {
        cpu.run(250_000, Ring::User);
        if cpu.truth().smis < 3 {
            cpu.surprise(smi, Moment::AfterInstructions(1000));
        }
    }
}

#[test]
fn smm_is_left_out_by_default_in_whichever_ring_it_runs() {
    for smi in [Surprise::Smi(4000), Surprise::UserSmi(4000)] {
        for preset in &WORKING_PRESETS[..9] {
            let rig = Rig::new(preset);
            let ids = [Event::INSTRUCTIONS, Event::INSTRUCTIONS.user_only()].map(|it| rig.open(it));
            run_with_smis(&rig.cpu, smi);
            assert_eq!((rig.cpu.truth().smis, rig.pmu.excludes_smm()), (3, Ok(true)));
            assert_eq!(ids.map(|id| rig.exact(id)), [1_000_000; 2], "{preset}");
        }
    }
}

#[test]
fn without_the_freeze_a_count_that_an_smi_has_entered_is_not_exact() {
    let rig = Rig::on(without_smm_freeze());
    assert_eq!(rig.pmu.excludes_smm(), Ok(false));
    let [entered, disabled] = [Event::INSTRUCTIONS; 2].map(|event| rig.open(event));
    rig.user(10);
    rig.pmu.disable(disabled).unwrap();
    assert_eq!(rig.exact(entered), 10);
    run_with_smis(&rig.cpu, Surprise::Smi(4000));
    let counts = [rig.pmu.read(entered).unwrap(), rig.pmu.totals(entered).unwrap().count];
    assert_eq!(counts.map(|count| (count.exact(), count.raw())), [(None, 1_012_010); 2]);
    let later = rig.open(Event::INSTRUCTIONS);
    rig.user(7);
    assert_eq!((rig.exact(disabled), rig.exact(later)), (10, 7));
    assert_eq!(rig.pmu.close(entered).unwrap().count.exact(), None);

    let cpu = Simulator::new(without_smm_freeze());
    let mut small = CountingPmu::new(cpu.clone(), &Options::new()).unwrap();
    assert!(!small.excludes_smm());
    let mut count =
        |work: &dyn Fn()| small.measure([Event::INSTRUCTIONS], work).unwrap().1[0].exact();
    assert_eq!(count(&|| run_with_smis(&cpu, Surprise::UserSmi(4000))), None);
    assert_eq!(count(&|| cpu.run(5, Ring::User)), Some(5));
}

#[test]
fn smm_can_be_counted_on_purpose() {
    for machine in [machine("skylake"), without_smm_freeze()] {
        let rig = Rig::with(machine, Rig::options().exclude_smm(false));
        let id = rig.open(Event::INSTRUCTIONS);
        run_with_smis(&rig.cpu, Surprise::Smi(4000));
        assert_eq!((rig.exact(id), rig.pmu.excludes_smm()), (1_012_000, Ok(false)));
    }
}

#[test]
fn a_precise_total_is_exact_only_where_the_reload_loses_nothing() {
    let mut exact = Vec::new();
    let events = [Event::INSTRUCTIONS, Event::BRANCHES, Event::CYCLES];
    for (format, event) in (1..=6).flat_map(|format| events.map(|event| (format, event))) {
        let rig = Rig::on(with_pebs_format(format));
        rig.cpu.set_hostility(Hostility::seeded(1).pebs_shadow(1..=9));
        rig.enable_pebs(64 << 10);
        let id = rig.open(event.user_only().period(1024).precise(Precision::Record).exact());
        rig.branches(100_000);
        let count = rig.pmu.close(id).unwrap().count;
        match count.exact() {
            Some(total) => assert_eq!(total, 100_000, "{event} in format {format}"),
            None => assert!(count.raw() < 100_000, "{event} in format {format}"),
        }
        exact.extend(count.exact().map(|_| format!("{event} {format}")));
    }
    let expected = "instructions 2, instructions 3, instructions 4, instructions 5, branches 5, \
        instructions 6, branches 6";
    assert_eq!(exact.join(", "), expected);
}

#[test]
fn pdist_is_for_precise_events_and_from_lion_cove_on_two_counters_have_it() {
    let least_skid = |event: Event| event.period(1000).precise(Precision::LeastSkid);
    for (format, counters) in [(5, 1), (6, 2)] {
        let rig = Rig::on(with_pebs_format(format));
        rig.enable_pebs(64 << 10);
        assert_eq!(rig.refusal(least_skid(Event::CYCLES)), Refusal::NotPrecise);
        let opened = (0..4).filter(|_| rig.pmu.open(least_skid(Event::BRANCHES)).is_ok());
        assert_eq!(opened.count(), counters);
    }
}

#[test]
fn only_a_precise_event_has_an_exact_address() {
    for (config, is_exact) in [(0x00C4, true), (0x003C, true), (0x02C2, false)] {
        let rig = Rig::new("icelake");
        rig.enable_pebs(64 << 10);
        rig.open(Event::raw(config).period(200).precise(Precision::ExactIp));
        rig.branches(300);
        assert_eq!(rig.detailed()[0].0.flags.contains(SampleFlags::EXACT_IP), is_exact);
    }
}

#[test]
fn a_dead_counter_fails_the_self_test_and_gets_no_event() {
    let counters = Rig::new("kvm-v2").pmu.capabilities().unwrap().usable_counters();
    for dead in counters.iter() {
        let bit = u32::from(dead.number()) + if dead.is_fixed() { 32 } else { 0 };
        let rig = Rig::on(machine("kvm-v2").with_dead_counter(bit));
        let early = rig.open(Event::BRANCHES);
        assert_eq!(rig.pmu.self_test(), Err(Error::SelfTest(SelfTestError::BadCounter(dead))));
        assert_eq!(rig.pmu.close(early).unwrap().count.exact(), None);

        let events = [Event::INSTRUCTIONS, Event::CYCLES].into_iter().chain([Event::BRANCHES; 4]);
        let ids: Vec<_> = events.filter_map(|event| rig.pmu.open(event.user_only()).ok()).collect();
        rig.branches(1000);
        assert!(ids.len() >= 5 && ids.iter().all(|id| rig.exact(*id) == 1000), "{dead}");
        let is_dead = |counter: Option<Counter>| counter == Some(dead);
        assert!(!ids.iter().any(|id| is_dead(rig.pmu.counter(*id).unwrap())));
    }
}

#[test]
fn with_no_pmi_a_wrap_is_prevented_by_reads_or_ticks_and_otherwise_seen() {
    for machine in [machine("skylake"), with_version(2), with_version(6)] {
        let machine = machine.with_counter_width(20);
        let rig = Rig::with(machine.clone(), Options::new().pmi(Pmi::None));
        let ids = [Event::INSTRUCTIONS, Event::BRANCHES].map(|event| rig.open(event.user_only()));
        for round in 1..=20 {
            rig.branches(400_000);
            match round % 3 {
                0 => rig.pmu.tick().unwrap(),
                _ => assert_eq!(rig.exact(ids[0]), round * 400_000),
            }
        }
        assert_eq!(ids.map(|id| rig.exact(id)), [8_000_000; 2]);
        rig.branches(3 << 20);
        assert_eq!(rig.pmu.read(ids[0]).unwrap().exact(), None);
        assert_eq!(rig.pmu.close(ids[1]).unwrap().count.exact(), None);

        let cpu = Simulator::new(machine);
        let mut small = CountingPmu::new(cpu.clone(), &Options::new()).unwrap();
        let events = [Event::INSTRUCTIONS, Event::BRANCHES];
        let ((), counts) = small.measure(events, || cpu.run(2 << 20, Ring::User)).unwrap();
        assert_eq!(counts.map(|count| count.exact()), [None, Some(0)]);
    }
}

#[test]
fn an_erratum_that_miscounts_makes_the_count_inexact() {
    let sierra_forest = machine("alderlake-e").with_cpuid(1, 0, |leaf| leaf.eax = 0xA06F3);
    let rig = Rig::on(sierra_forest);
    let ids = [Event::INSTRUCTIONS, Event::INSTRUCTIONS.user_only()].map(|event| rig.open(event));
    rig.cpu.execute(Instruction::at(0x1000, Ring::Kernel).branch(Branch::Far, 0x2000));
    rig.user(5);
    let counts = ids.map(|id| rig.pmu.read(id).unwrap());
    assert_eq!(counts.map(|count| (count.raw(), count.exact())), [(7, None), (5, Some(5))]);

    let rig = Rig::new("nehalem");
    let ids = [Event::BRANCH_MISSES, Event::raw(0x7F89)].map(|event| rig.open(event));
    assert_eq!(ids.map(|id| rig.pmu.read(id).unwrap().exact()), [None, Some(0)]);
}

#[test]
fn events_of_transactions_are_refused_where_they_would_abort_them() {
    const IN_TX: u64 = 1 << 32;
    const IN_TX_CP: u64 = 1 << 33;
    let rig = Rig::new("skylake");
    rig.enable_pebs(64 << 10);
    let too_short = Refusal::PeriodTooShort(0x7FFF_FFFF);
    assert_eq!(rig.refusal(Event::raw(0x3C | IN_TX_CP).period(1_000_000)), too_short);
    assert_eq!(rig.refusal(Event::raw(0x3C | IN_TX_CP).frequency(100)), too_short);
    for bit in [IN_TX, IN_TX_CP] {
        let event = Event::raw(0x04C4 | bit).period(0x7FFF_FFFF);
        assert_eq!(rig.refusal(event.precise(Precision::Record)), Refusal::NotInTransactions);
        let with_sibling = Event::raw(0x20_003C | bit).privileged();
        assert_eq!(rig.refusal(with_sibling), Refusal::NotInTransactions);
        rig.open(event.precise(Precision::IfPossible));
    }
    assert_eq!(rig.msr(0x3F1), 0);
}

#[test]
fn sandy_bridges_prec_dist_runs_alone() {
    let sandy_bridge = machine("haswell").with_cpuid(1, 0, |leaf| leaf.eax = 0x206A7);
    let rig = Rig::on(sandy_bridge.clone());
    let (alone, cycles) = (rig.open(Event::raw(0x01C0)), rig.open(Event::CYCLES));
    assert!(matches!(rig.pmu.open(Event::BRANCHES), Err(Error::Conflict(_))));
    rig.user(50);
    assert_eq!([alone, cycles].map(|id| rig.exact(id)), [50, 50]);

    let rig = Rig::with(sandy_bridge, Rig::options().multiplex(true));
    let ids = [Event::BRANCHES, Event::raw(0x01C0)].map(|event| rig.open(event));
    for _ in 0..4 {
        rig.branches(100);
        rig.pmu.tick().unwrap();
    }
    assert_eq!(ids.map(|id| rig.raw(id)), [200, 200]);
}

#[test]
fn events_that_may_need_a_low_counter_get_one_on_new_and_unknown_cores() {
    for signature in [0xD0670, 0x40_0F10, 0xF06F0] {
        let machine = machine("sapphirerapids").with_cpuid(1, 0, |leaf| leaf.eax = signature);
        let rig = Rig::on(machine);
        let counters =
            |config| Event::raw(config).encoding(rig.pmu.capabilities().unwrap()).unwrap().counters;
        assert_eq!([0x81D0, 0xC4].map(|it| counters(it).general()), [0xF, 0xFF], "{signature:#x}");
    }
    let rig = Rig::new("sapphirerapids");
    let encoding = Event::raw(0x01CE).encoding(rig.pmu.capabilities().unwrap()).unwrap();
    assert_eq!(encoding.counters.general(), 1);
}

#[test]
fn a_guest_leaves_smis_and_the_reset_sequence_to_its_host() {
    let firmwares = machine("nehalem").with_boot_write(0x186, 0x43_003C);
    for (machine, smis) in [(without_smm_freeze(), 1), (firmwares, 0)] {
        let rig = Rig::on(crate::recorder_features::as_guest(machine));
        let id = rig.open(Event::BRANCHES);
        (0..smis).for_each(|_| rig.cpu.surprise(Surprise::Smi(9), Moment::AfterInstructions(1)));
        rig.branches(5);
        assert_eq!(rig.exact(id), 5);
    }
}

#[test]
fn with_no_pmi_ticks_alone_prevent_wraps_and_one_that_is_missed_is_added() {
    for (version, after_wrap) in [(4, 330_000), (1, 330_000 - 65_536)] {
        let rig = Rig::with(with_version(version).with_counter_width(16), Options::new());
        let id = rig.open(Event::BRANCHES);
        for _ in 0..65 {
            rig.branches(4000);
            rig.pmu.tick().unwrap();
        }
        assert_eq!((rig.accesses(|| rig.pmu.tick()), rig.exact(id)), (0, 260_000));
        rig.branches(70_000);
        let count = rig.pmu.read(id).unwrap();
        assert_eq!((count.exact(), count.raw()), (None, after_wrap));
    }
}

#[test]
fn the_small_driver_knows_of_errata_wraps_and_time_too() {
    let held = machine("nehalem").with_boot_write(0x186, 0x43_003C);
    for (machine, event, expected) in [
        (machine("nehalem"), Event::BRANCHES, "0"),
        (machine("nehalem"), Event::BRANCH_MISSES, "about 0"),
        (held, Event::BRANCHES, "about 0"),
        (machine("skylake").with_counter_width(12), Event::CYCLES, "about 5000"),
    ] {
        let cpu = Simulator::new(machine);
        let mut small = CountingPmu::new(cpu.clone(), &Options::new()).unwrap();
        let ((), [count]) = small.measure([event], || cpu.run(5000, Ring::User)).unwrap();
        assert_eq!((&*count.to_string(), count.time_enabled()), (expected, 5000));
        assert!(small.excludes_smm());
    }
}
