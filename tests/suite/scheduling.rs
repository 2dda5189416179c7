use pmu_core::{CounterSet, Encoding, Error, Event, NamedEvent, Refusal, Ring, Signature, Variant};
use pmu_sim::Instruction;
use pmu_tests::{Rig, machine};

const LOADS: Event = Event::raw(0x81D0);
const STORES: Event = Event::raw(0x82D0);

fn multiplexing(preset: &str) -> Rig {
    Rig::with(machine(preset), Rig::options().multiplex(true))
}

/// In each of `ticks` ticks: 100 instructions, of which 10 branch and 20 load.
fn steady_loop(rig: &Rig, ticks: u64) {
    for _ in 0..ticks {
        rig.user(70);
        rig.branches(10);
        rig.cpu.repeat(Instruction::at(0x1000, Ring::User).load(), 20);
        rig.pmu.tick().unwrap();
    }
}

#[test]
fn an_event_that_needs_certain_counters_moves_others_out_of_them() {
    let rig = Rig::new("icelake");
    let anywhere = [Event::BRANCHES; 4].map(|event| rig.open(event));
    steady_loop(&rig, 1);
    let low_four = [LOADS; 4].map(|event| rig.open(event));
    steady_loop(&rig, 2);
    assert_eq!(
        (anywhere.map(|id| rig.exact(id)), low_four.map(|id| rig.exact(id))),
        ([30; 4], [40; 4])
    );
}

#[test]
fn a_refusal_names_just_the_events_that_conflict() {
    let rig = Rig::new("icelake");
    rig.pmu
        .open_group(&[Event::BRANCHES, LOADS, Event::CYCLES, STORES, LOADS, Event::raw(0x01D1)])
        .unwrap();
    let message = rig.pmu.open(Event::raw(0x20D1)).unwrap_err().to_string();
    assert!(message.starts_with("cannot open r20d1: every counter that it can use is needed by r81d0, r82d0, r81d0, r1d1;"), "{message}");

    let message =
        Rig::new("icelake").pmu.open_group(&[Event::INSTRUCTIONS; 10]).unwrap_err().to_string();
    assert!(message.contains("instructions, instructions and 3 more;"), "{message}");
}

#[test]
fn a_refused_group_leaves_nothing_behind() {
    let rig = Rig::new("skylake");
    assert!(matches!(rig.pmu.open_group(&[Event::BRANCHES; 5]), Err(Error::Conflict(_))));
    assert_eq!(
        rig.pmu.open_group(&[Event::BRANCHES; 17]),
        Err(Error::TooManyEvents { capacity: 16 })
    );
    assert!(rig.pmu.open_group(&[Event::BRANCHES; 4]).is_ok());
}

#[test]
fn extra_registers_are_shared_for_equal_values_only() {
    for (preset, code) in [("skylake", 0x01B7), ("sapphirerapids", 0x012A), ("goldmont", 0x01B7)] {
        let rig = Rig::new(preset);
        let off_core = |response| Event::raw(code).config1(response);
        let ids = [1, 2, 1].map(|response| rig.open(off_core(response)));
        let error = rig.pmu.open(off_core(4)).unwrap_err().to_string();
        assert!(error.contains("every extra register"), "{error}");
        let traffic = |response, times| {
            rig.cpu.repeat(
                Instruction::at(0x1000, Ring::User).causing(code as u16, 1, response),
                times,
            )
        };
        traffic(1, 10);
        traffic(2, 3);
        assert_eq!(ids.map(|id| rig.exact(id)), [10, 3, 10], "{preset}");

        rig.pmu.close(ids[1]).unwrap();
        let third_value = rig.open(off_core(4));
        traffic(4, 5);
        assert_eq!([ids[0], third_value].map(|id| rig.exact(id)), [10, 5]);
    }
}

#[test]
fn a_value_that_only_the_first_register_takes_moves_the_other_to_the_second() {
    let rig = Rig::new("goldmont");
    rig.open(Event::raw(0x01B7).config1(1));
    rig.open(Event::raw(0x01B7).config1(1 << 38));
    assert_eq!([0x1A6, 0x1A7].map(|address| rig.msr(address)), [1 << 38, 1]);
}

#[test]
fn extra_register_values_are_checked_against_the_model() {
    let rig = Rig::new("skylake");
    assert_eq!(
        rig.refusal(Event::raw(0x01B7).config1(1 << 12 | 1)),
        Refusal::ExtraRegisterBits(1 << 12)
    );
    assert_eq!(rig.refusal(Event::BRANCHES.config1(1)), Refusal::NoExtraRegister);
    rig.open(Event::raw(0x01CD).config1(32));
    rig.open(Event::raw(0x01C6).config1(0x11));
    assert_eq!([0x3F6, 0x3F7].map(|address| rig.msr(address)), [32, 0x11]);
}

#[test]
fn events_take_equal_turns_and_their_counts_are_estimates() {
    for events in [5, 7, 12] {
        let rig = multiplexing("skylake");
        let ids: Vec<_> = (0..events).map(|_| rig.open(Event::BRANCHES)).collect();
        assert_eq!(rig.pmu.read(ids[4]).unwrap().estimate(), None);
        steady_loop(&rig, 840);
        for id in ids {
            let count = rig.pmu.read(id).unwrap();
            assert_eq!(
                (count.exact(), count.estimate(), count.time_enabled()),
                (None, Some(8400), 84_000)
            );
            assert!(
                count.time_running().abs_diff(84_000 * 4 / events) <= 200,
                "{count:?} of {events}"
            );
            assert_eq!(count.to_string(), "about 8400");
        }
    }
}

#[test]
fn pinned_events_stay_and_groups_go_on_whole() {
    let rig = multiplexing("skylake");
    let groups = [(); 3].map(|()| rig.pmu.open_group(&[Event::BRANCHES, LOADS]).unwrap());
    let pinned = rig.open(LOADS.pinned());
    steady_loop(&rig, 30);
    assert_eq!(rig.exact(pinned), 600);
    for group in groups {
        let [branches, loads] =
            [0, 1].map(|index| rig.pmu.read(group.get(index).unwrap()).unwrap());
        assert_eq!(
            (branches.time_running(), loads.time_running(), loads.raw()),
            (1000, 1000, 2 * branches.raw())
        );
    }
    assert!(
        matches!(rig.pmu.open_group(&[LOADS; 4]), Err(Error::Conflict(_))),
        "it could never run"
    );
}

#[test]
fn a_sampled_event_keeps_its_period_over_its_turns() {
    let rig = multiplexing("goldmont");
    let ids = [Event::BRANCHES.period(7); 6].map(|event| rig.open(event));
    steady_loop(&rig, 30);
    for id in ids {
        let totals = rig.pmu.close(id).unwrap();
        assert_eq!((totals.count.raw(), totals.samples.kept), (200, 200 / 7));
    }
}

#[test]
fn a_tick_with_nobody_waiting_touches_no_register() {
    let rig = multiplexing("skylake");
    rig.open(Event::BRANCHES);
    assert_eq!(rig.accesses(|| steady_loop(&rig, 5)), 0);
}

#[test]
fn an_event_tied_to_one_register_shares_it_with_an_equal_one_that_is_not() {
    const TIED: Event = Event::named(&NamedEvent::new(
        "tied",
        &[Variant::new(Signature::new(6, 0x5C), Encoding::new(0x01B7).config1(1).only_msr(0x1A6))],
    ));
    let [equal, other] = [1, 2].map(|response| Event::raw(0x01B7).config1(response));
    for events in [[TIED, equal, other], [other, equal, TIED]] {
        let rig = Rig::new("goldmont");
        rig.pmu.open_group(&events).unwrap();
        assert_eq!([0x1A6, 0x1A7].map(|address| rig.msr(address)), [1, 2]);
    }
}

#[test]
fn an_event_that_gets_no_counter_holds_no_extra_register() {
    const ON_COUNTER_0: Event = Event::named(&NamedEvent::new(
        "on_counter_0",
        &[Variant::new(
            Signature::new(6, 0x5C),
            Encoding::new(0x01B7).config1(1).counters(CounterSet::new(1, 0)),
        )],
    ));
    const RIVAL: Event = Event::named(&NamedEvent::new(
        "rival",
        &[Variant::new(
            Signature::new(6, 0x5C),
            Encoding::new(0xC4).counters(CounterSet::new(1, 0)),
        )],
    ));
    let rig = multiplexing("goldmont");
    rig.open(RIVAL);
    let waiting = rig.open(ON_COUNTER_0);
    let others = [2, 4].map(|response| rig.open(Event::raw(0x01B7).config1(response)));
    rig.user(100);
    assert_eq!(rig.pmu.read(waiting).unwrap().time_running(), 0);
    assert_eq!(others.map(|id| rig.exact(id)), [0; 2]);
}

#[test]
fn a_threshold_an_inversion_or_an_edge_keeps_an_event_off_the_fixed_counters() {
    let rig = Rig::new("skylake");
    for modifier in [0, 1 << 24, 1 << 23, 1 << 18] {
        let id = rig.open(Event::raw(0xC0 | modifier));
        assert_eq!(rig.pmu.counter(id).unwrap().unwrap().is_fixed(), modifier == 0);
        rig.pmu.close(id).unwrap();
    }
}

#[test]
fn counters_show_their_kind_and_number() {
    let set = pmu_core::CounterSet::new(0b101, 0b10);
    assert_eq!(
        format!("{set} {set:?} {:?}", Vec::from_iter(set.iter())),
        "gp0,gp2,fixed1 gp0,gp2,fixed1 [gp0, gp2, fixed1]"
    );
}
