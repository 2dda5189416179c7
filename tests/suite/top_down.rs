use pmu_core::{Breakdown, Error, Event, Refusal, Ring, Task, TopDown};
use pmu_sim::{Instruction, Machine, Moment, Slots, Surprise};
use pmu_tests::{Rig, machine};

fn cycles(
    rig: &Rig,
    times: u64,
    [retiring, bad_speculation, frontend_bound]: [u8; 3],
    level_2: [u8; 4],
) {
    let mut slots = Slots::new(retiring, bad_speculation, frontend_bound);
    slots.level_2 = level_2;
    rig.cpu.repeat(Instruction::at(0x1000, Ring::User).slots(slots), times);
}

/// 10,000 cycles: 40% retire, 10% recover, 20% starve and 30% stall, each over the whole width.
fn workload(rig: &Rig, width: u8) {
    for _ in 0..100 {
        cycles(rig, 40, [width, 0, 0], [1, 0, 0, 0]);
        cycles(rig, 10, [0, width, 0], [0, 2, 0, 0]);
        cycles(rig, 20, [0, 0, width], [0, 0, 3, 0]);
        cycles(rig, 30, [0, 0, 0], [0, 0, 0, 4]);
        rig.pmu.tick().unwrap();
    }
}

fn percent(found: &Breakdown) -> [u64; 4] {
    [found.retiring, found.bad_speculation, found.frontend_bound, found.backend_bound]
        .map(|slots| (slots * 100 + found.slots / 2) / found.slots)
}

fn as_model(preset: &str, signature: u32, core: u32) -> Machine {
    machine(preset)
        .with_cpuid(1, 0, |leaf| leaf.eax = signature)
        .with_cpuid(0x1A, 0, |leaf| leaf.eax = core)
}

#[test]
fn level_1_is_right_on_every_family_that_has_the_events() {
    let skymont = as_model("graniterapids", 0xB06D1, 0x2000_0003)
        .with_cpuid(0x23, 1, |leaf| leaf.ebx = 0x77)
        .with_cpuid(0x23, 3, |leaf| leaf.eax = 0x1F7F);
    for (name, machine, width) in [
        ("sandy bridge", as_model("haswell", 0x206A7, 0), 4),
        ("haswell", machine("haswell"), 4),
        ("skylake", machine("skylake"), 4),
        ("ice lake", machine("icelake"), 5),
        ("ice lake without metrics", machine("icelake").with_perf_capabilities(1 << 13), 5),
        ("sapphire rapids", machine("sapphirerapids"), 6),
        ("granite rapids", machine("graniterapids"), 6),
        ("golden cove", machine("alderlake-p"), 6),
        ("lion cove", as_model("graniterapids", 0xB06D1, 0x4000_0003), 8),
        ("goldmont", machine("goldmont"), 3),
        ("tremont", as_model("goldmont", 0x90661, 0), 4),
        ("gracemont", machine("alderlake-e"), 5),
        ("crestmont", as_model("alderlake-e", 0xA06A4, 0x2000_0002), 6),
        ("skymont", skymont, 8),
    ] {
        let rig = Rig::on(machine);
        let analysis = TopDown::open(&rig.pmu, Event::user_only).unwrap();
        rig.kernel(5000);
        workload(&rig, width);
        let found = analysis.close(&rig.pmu).unwrap().unwrap();
        assert_eq!(
            (found.slots, percent(&found), found.is_estimate),
            (10_000 * u64::from(width), [40, 10, 20, 30], false),
            "{name}"
        );
    }
    assert_eq!(
        TopDown::open(&Rig::new("nehalem").pmu, |event| event).err(),
        Some(Error::NoTopDown)
    );
}

#[test]
fn what_was_issued_and_did_not_retire_is_bad_speculation() {
    let goldmont_plus = as_model("goldmont", 0x706A1, 0);
    for (machine, width) in [(machine("skylake"), 4), (machine("goldmont"), 3), (goldmont_plus, 4)]
    {
        let rig = Rig::on(machine);
        let analysis = TopDown::open(&rig.pmu, |event| event).unwrap();
        cycles(&rig, 1000, [1, 2, 0], [0; 4]);
        let found = analysis.read(&rig.pmu).unwrap().unwrap();
        assert_eq!((found.bad_speculation, found.backend_bound), (2000, (width - 3) * 1000));
    }
}

#[test]
fn with_two_counters_the_events_take_turns_if_they_may() {
    let silvermont =
        as_model("goldmont", 0x30678, 0).with_cpuid(0xA, 0, |leaf| leaf.eax = 0x0728_0203);
    let rig = Rig::on(silvermont.clone());
    assert!(matches!(TopDown::open(&rig.pmu, |event| event), Err(Error::Conflict(_))));
    assert!(
        rig.pmu.open_group(&[Event::BRANCHES; 2]).is_ok(),
        "the failed analysis left events open"
    );

    let rig = Rig::with(silvermont, Rig::options().multiplex(true));
    let analysis = TopDown::open(&rig.pmu, |event| event).unwrap();
    assert_eq!(analysis.read(&rig.pmu), Ok(None));
    workload(&rig, 2);
    let found = analysis.close(&rig.pmu).unwrap().unwrap();
    assert_eq!((percent(&found), found.is_estimate), ([40, 10, 20, 30], true));
}

#[test]
fn level_2_comes_from_the_upper_half_of_the_metrics() {
    for (preset, width, has_level_2) in
        [("icelake", 5, false), ("sapphirerapids", 6, true), ("alderlake-p", 6, true)]
    {
        let rig = Rig::new(preset);
        let analysis = TopDown::open(&rig.pmu, |event| event).unwrap();
        workload(&rig, width);
        let found = analysis.read(&rig.pmu).unwrap().unwrap();
        assert_eq!(found.level_2.is_some(), has_level_2);
        if let Some(parts) = found.level_2 {
            let parts = [
                parts.heavy_operations,
                parts.branch_mispredicts,
                parts.fetch_latency,
                parts.memory_bound,
            ];
            for (part, truth) in parts.into_iter().zip([4000, 2000, 6000, 12_000]) {
                assert!(part.abs_diff(truth) <= found.slots / 255, "{part} for {truth}");
            }
        }
    }
}

#[test]
fn metrics_are_turned_into_slots_at_each_read_so_that_a_short_phase_is_not_rounded_away() {
    let rig = Rig::new("icelake");
    let analysis = TopDown::open(&rig.pmu, |event| event).unwrap();
    cycles(&rig, 10_000_000, [5, 0, 0], [0; 4]);
    assert_eq!(analysis.read(&rig.pmu).unwrap().unwrap().retiring, 50_000_000);
    cycles(&rig, 100, [0, 0, 5], [0; 4]);
    let found = analysis.read(&rig.pmu).unwrap().unwrap();
    assert_eq!((found.slots, found.retiring, found.frontend_bound), (50_000_500, 50_000_000, 500));
}

#[test]
fn metrics_follow_their_task_and_survive_the_wrap_of_the_slots() {
    let rig = Rig::on(machine("icelake").with_counter_width(12));
    let mut tasks = [Task::<5>::new(0), Task::new(1)];
    let analyses = tasks.each_mut().map(|task| {
        rig.pmu.switch(None, Some(task)).unwrap();
        let analysis = TopDown::open(&rig.pmu, Event::per_task).unwrap();
        rig.pmu.switch(Some(task), None).unwrap();
        analysis
    });
    for turn in 0..6 {
        rig.pmu.switch(None, Some(&mut tasks[turn % 2])).unwrap();
        cycles(&rig, 2000, [[5, 0, 0], [0, 5, 0]][turn % 2], [0; 4]);
        rig.pmu.switch(Some(&mut tasks[turn % 2]), None).unwrap();
    }
    let [first, second] =
        [0, 1].map(|task| analyses[task].close_task(&mut tasks[task]).unwrap().unwrap());
    assert_eq!(analyses[0].read_task(&tasks[0]), Err(Error::NotOpen));
    assert_eq!(
        (first.slots, percent(&first), percent(&second)),
        (30_000, [100, 0, 0, 0], [0, 100, 0, 0])
    );
}

#[test]
fn metrics_need_slots_that_do_not_sample_to_lead_them() {
    let rig = Rig::new("icelake");
    assert_eq!(rig.refusal(Event::TOPDOWN_RETIRING), Refusal::MetricNeedsSlots);
    let sampled = rig.pmu.open_group(&[Event::SLOTS.period(1000), Event::TOPDOWN_RETIRING]);
    assert!(matches!(sampled, Err(Error::Refused { reason: Refusal::MetricNeedsSlots, .. })));

    let other_rings = rig.pmu.open_group(&[Event::SLOTS, Event::TOPDOWN_RETIRING.user_only()]);
    assert!(matches!(other_rings, Err(Error::Refused { reason: Refusal::MetricNeedsSlots, .. })));
}

#[test]
fn fractions_are_never_exact_and_only_they_stop_with_their_leader() {
    let rig = Rig::new("icelake");
    let events =
        [Event::SLOTS, Event::TOPDOWN_RETIRING, Event::TOPDOWN_BE_BOUND, Event::INSTRUCTIONS];
    let group = rig.pmu.open_group(&events).unwrap();
    let [slots, retiring, backend, instructions] =
        [0, 1, 2, 3].map(|index| group.get(index).unwrap());
    rig.user(100);
    assert_eq!(rig.pmu.close(retiring).unwrap().count.to_string(), "about 100");
    assert_eq!(rig.pmu.close(slots).unwrap().count.exact(), Some(500));
    rig.user(100);
    let orphan = rig.pmu.read(backend).unwrap();
    assert_eq!((orphan.raw(), orphan.time_running(), rig.exact(instructions)), (400, 100, 200));
}

#[test]
fn closing_one_groups_slots_leaves_the_fractions_of_another_group_alone() {
    let rig = Rig::with(machine("icelake"), Rig::options().multiplex(true));
    let events = [Event::SLOTS, Event::TOPDOWN_RETIRING];
    let (mut task, group) = (Task::<4>::new(1), |task: &mut _| rig.pmu.open_for(task, &events));
    let [closed, kept] = [group(&mut task).unwrap(), group(&mut task).unwrap()];
    task.close(closed.get(0).unwrap()).unwrap();
    rig.pmu.switch(None, Some(&mut task)).unwrap();
    rig.user(100);
    let counts = [closed, kept].map(|group| rig.raw(group.get(1).unwrap()));
    assert_eq!(counts, [0, 100]);
}

#[test]
fn an_overflow_of_the_metrics_alone_is_served() {
    let rig = Rig::new("icelake");
    let analysis = TopDown::open(&rig.pmu, |event| event).unwrap();
    for surprise in [Surprise::StatusBits(1 << 48), Surprise::SpuriousPmi] {
        rig.cpu.surprise(surprise, Moment::AfterInstructions(100));
    }
    rig.user(100);
    assert_eq!((rig.msr(0x38E), rig.msr(0x30C)), (0, 0));
    assert_eq!(analysis.close(&rig.pmu).unwrap().unwrap().slots, 500);
}

#[test]
fn before_ice_lake_a_busy_sibling_takes_its_share_of_the_slots() {
    for preset in ["ivybridge", "haswell", "skylake"] {
        let [with_turns, without] = [true, false].map(|multiplex| {
            let rig = Rig::with(machine(preset), Rig::options().multiplex(multiplex));
            let analysis = TopDown::open(&rig.pmu, Event::user_only).unwrap();
            for sibling in [Some(Instruction::at(0x9000, Ring::User)), None] {
                rig.cpu.set_sibling(sibling);
                (0..4).for_each(|_| workload(&rig, 4));
            }
            analysis.close(&rig.pmu).unwrap().unwrap()
        });
        let is_near = percent(&with_turns)
            .into_iter()
            .zip([40, 10, 20, 30])
            .all(|(found, right)| found.abs_diff(right) <= 2);
        assert!(
            is_near && with_turns.is_estimate && !with_turns.assumes_idle_sibling,
            "{preset}: {with_turns:?}"
        );
        assert!(without.assumes_idle_sibling && percent(&without)[0] < 30, "{preset}: {without:?}");
        for [mut sum, more] in [[with_turns, without], [without, with_turns]] {
            sum += more;
            assert!(sum.is_estimate && sum.assumes_idle_sibling, "{preset}: {sum:?}");
        }
    }
}

#[test]
fn a_read_that_clears_the_metrics_saves_two_writes_unless_user_code_can_read_them() {
    let rig = Rig::new("lunarlake-p");
    let slots = rig
        .pmu
        .open_group(&[Event::SLOTS, Event::TOPDOWN_RETIRING].map(Event::user_only))
        .unwrap()
        .get(0)
        .unwrap();
    let [clearing, writing] = [false, true].map(|user_rdpmc| {
        rig.pmu.allow_user_rdpmc(user_rdpmc).unwrap();
        rig.user(100);
        assert_eq!(rig.cpu.read_pmc(1 << 29, Ring::User).is_ok(), user_rdpmc);
        rig.accesses(|| rig.raw(slots))
    });
    assert_eq!((clearing + 2, rig.raw(slots)), (writing, 200 * 8));
}
