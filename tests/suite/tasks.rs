use pmu_core::{
    Encoding, Error, Event, EventId, NamedEvent, Refusal, Ring, SampleFlags, Signature, Task,
    Variant,
};
use pmu_sim::{Hostility, Instruction, Simulator};
use pmu_tests::{Rig, WORKING_PRESETS};
use proptest::prelude::*;
use std::collections::HashMap;

const fn on_alder_lake(core_type: u8, config: u64) -> Variant {
    Variant::new(Signature::new(6, 0x97).core(core_type, 1), Encoding::new(config))
}

/// The two cores encode this differently.
const CONDITIONAL: Event = Event::named(&NamedEvent::new(
    "conditional",
    &[on_alder_lake(0x40, 0x11C4), on_alder_lake(0x20, 0x7EC4)],
));
const BIG_ONLY: Event = Event::named(&NamedEvent::new("big-only", &[on_alder_lake(0x40, 0x81D0)]));

fn open(rig: &Rig, task: &mut Task, event: Event) -> EventId {
    rig.pmu.open_for(task, &[event]).unwrap().get(0).unwrap()
}

fn visit(rig: &Rig, task: &mut Task, work: impl FnOnce(&Rig)) {
    rig.pmu.switch(None, Some(task)).unwrap();
    work(rig);
    rig.pmu.switch(Some(task), None).unwrap();
}

#[test]
fn an_advanced_period_ends_that_much_sooner_but_not_within_two_events() {
    for (advance, first) in [(0, 1000), (300, 700), (5000, 2)] {
        let (rig, mut task) = (Rig::new("skylake"), Task::new(7));
        open(&rig, &mut task, Event::BRANCHES);
        let id = open(&rig, &mut task, Event::INSTRUCTIONS.user_only().period(1000));
        task.advance_period(id, advance).unwrap();
        visit(&rig, &mut task, |rig| rig.user(first + 1001));
        let counts = Vec::from_iter(rig.samples().iter().map(|it| it.count));
        assert_eq!((task.id(), counts), (7, vec![first, first + 1000]));
        task.close(id).unwrap();
        assert_eq!(task.advance_period(id, 1), Err(Error::NotOpen));
    }
}

#[test]
fn a_task_keeps_its_count_and_its_period_beside_cpu_wide_events() {
    for preset in WORKING_PRESETS {
        let rig = Rig::new(preset);
        let whole_cpu = rig.open(Event::INSTRUCTIONS);
        let [mut a, mut b] = [Task::new(1), Task::new(2)];
        let ids = [
            open(&rig, &mut a, Event::INSTRUCTIONS.period(100)),
            open(&rig, &mut b, Event::INSTRUCTIONS),
        ];
        for _ in 0..10 {
            rig.pmu.switch(None, Some(&mut a)).unwrap();
            rig.user(33);
            rig.pmu.switch(Some(&mut a), Some(&mut b)).unwrap();
            rig.user(7);
            rig.pmu.switch(Some(&mut b), None).unwrap();
            rig.kernel(1);
        }
        let count = a.close(ids[0]).unwrap().count;
        assert_eq!((count.exact(), count.time_enabled()), (Some(330), 330));
        assert_eq!(
            (b.totals(ids[1]).unwrap().count.exact(), rig.exact(whole_cpu)),
            (Some(70), 410)
        );
        assert!(rig.samples().iter().map(|sample| sample.task).eq([Some(1); 3]));
        assert_eq!(a.totals(ids[0]), Err(Error::NotOpen));
    }
}

#[test]
fn a_named_event_is_encoded_anew_and_one_that_the_core_lacks_is_not_running() {
    let (big, small, mut task) = (Rig::new("alderlake-p"), Rig::new("alderlake-e"), Task::new(1));
    let [both, lacking] = [CONDITIONAL, BIG_ONLY].map(|event| open(&small, &mut task, event));
    // On the small core this number would count every taken conditional branch.
    let raw = open(&big, &mut task, Event::raw(0xFEC4));
    let work = |rig: &Rig| {
        rig.branches(10);
        rig.cpu.repeat(Instruction::at(0x1000, Ring::User).load(), 30);
    };
    visit(&small, &mut task, work);
    for id in [lacking, raw] {
        let count = task.totals(id).unwrap().count;
        assert_eq!((count.estimate(), count.to_string().as_str()), (None, "not running"));
    }
    visit(&big, &mut task, work);
    let [both, lacking] = [both, lacking].map(|id| task.totals(id).unwrap().count);
    assert_eq!(both.exact(), Some(20));
    assert_eq!(
        (lacking.exact(), lacking.raw(), lacking.time_running(), lacking.time_enabled()),
        (None, 30, 40, 80)
    );

    assert_eq!(small.refusal(BIG_ONLY), Refusal::NotOnThisCore);
    assert!(Rig::new("skylake").pmu.open_for(&mut Task::<1>::new(2), &[BIG_ONLY]).is_err());
}

#[test]
fn a_pmi_that_arrives_after_a_switch_goes_to_the_task_that_caused_it() {
    let rig = Rig::new("icelake").skid(50);
    let [mut a, mut b] = [Task::new(1), Task::new(2)];
    let [cause, bystander] =
        [&mut a, &mut b].map(|task| open(&rig, task, Event::INSTRUCTIONS.period(100)));
    rig.pmu.switch(None, Some(&mut a)).unwrap();
    rig.user(105);
    rig.pmu.switch(Some(&mut a), Some(&mut b)).unwrap();
    rig.user(90);

    assert_eq!(rig.cpu.truth().pmis, 1);
    let [sample] = rig.samples()[..] else { panic!("expected one sample") };
    assert_eq!((sample.event, sample.task, sample.flags), (cause, Some(1), SampleFlags::LATE));
    assert_eq!(rig.pmu.totals(bystander).unwrap().samples.overflows, 0);
}

#[test]
fn suspend_and_offline_keep_totals_periods_and_the_freeze() {
    for preset in WORKING_PRESETS {
        let (rig, mut task) = (Rig::new(preset), Task::new(1));
        let freeze = rig.pmu.request_freeze(true).ok();
        let ids =
            [rig.open(Event::BRANCHES.period(100)), open(&rig, &mut task, Event::INSTRUCTIONS)];
        rig.pmu.switch(None, Some(&mut task)).unwrap();
        rig.branches(60);
        rig.pmu.suspend().unwrap();
        rig.branches(1000);
        rig.cpu.power_cycle();
        assert_eq!(rig.accesses(|| ids.map(|id| rig.pmu.read(id).unwrap().raw())), 0);
        rig.pmu.resume().unwrap();
        rig.branches(60);

        for count in ids.map(|id| rig.pmu.read(id).unwrap()) {
            assert_eq!(
                (count.raw(), count.time_enabled(), count.time_running()),
                (120, 120, 120),
                "{preset}"
            );
        }
        assert!(rig.samples().iter().map(|sample| sample.count).eq([100]));
        assert_eq!(rig.msr(0x1D9) >> 12 & 1 == 1, freeze.is_some());
    }
}

#[test]
fn a_switch_that_makes_no_sense_is_refused_and_changes_nothing() {
    let (rig, elsewhere) = (Rig::new("icelake"), Rig::new("icelake"));
    let [mut a, mut b] = [Task::<2>::new(1), Task::new(2)];
    assert_eq!(rig.pmu.open(Event::CYCLES.per_task()), Err(Error::NoTask));
    assert_eq!(rig.pmu.switch(Some(&mut a), None), Err(Error::WrongTask));
    rig.pmu.switch(None, Some(&mut a)).unwrap();
    let id = rig.open(Event::CYCLES.per_task());
    assert_eq!(rig.pmu.switch(None, Some(&mut b)), Err(Error::WrongTask));
    assert_eq!(rig.pmu.switch(Some(&mut b), None), Err(Error::WrongTask));
    assert_eq!(elsewhere.pmu.switch(None, Some(&mut a)), Err(Error::WrongTask));
    assert_eq!(elsewhere.pmu.open_for(&mut a, &[Event::CYCLES]), Err(Error::WrongTask));
    assert_eq!(
        rig.pmu.open_for(&mut a, &[Event::BRANCHES; 2]),
        Err(Error::TooManyEvents { capacity: 2 })
    );
    let mixed = rig.pmu.open_group(&[Event::CYCLES, Event::BRANCHES.per_task()]);
    assert!(matches!(mixed, Err(Error::Refused { reason: Refusal::MixedGroup, .. })));
    rig.user(5);
    assert_eq!(rig.exact(id), 5);
}

#[test]
fn two_tasks_that_alternate_on_every_tick_both_rotate_their_events() {
    let rig = Rig::with(pmu_tests::machine("goldmont"), Rig::options().multiplex(true));
    let mut tasks = [Task::<8>::new(0), Task::new(1)];
    let ids = tasks.each_mut().map(|task| {
        [(); 8].map(|()| rig.pmu.open_for(task, &[Event::BRANCHES]).unwrap().get(0).unwrap())
    });
    for turn in 0..32 {
        rig.pmu.switch(None, Some(&mut tasks[turn % 2])).unwrap();
        rig.branches(100);
        rig.pmu.tick().unwrap();
        rig.pmu.switch(Some(&mut tasks[turn % 2]), None).unwrap();
    }
    for (task, ids) in tasks.iter().zip(ids) {
        assert_eq!(ids.map(|id| task.totals(id).unwrap().count.raw()), [800; 8]);
    }
}

#[test]
fn a_task_whose_events_find_no_room_or_no_counter_still_comes_in_and_is_told() {
    for (cpu_wide, crowd) in [(Event::CYCLES, 16), (Event::BRANCHES.pinned(), 4)] {
        let rig = Rig::with(pmu_tests::machine("skylake"), Rig::options().multiplex(true));
        let [mut a, mut b] = [Task::new(1), Task::new(2)];
        let id = open(&rig, &mut b, Event::BRANCHES.pinned());
        assert_eq!(rig.pmu.switch(None, Some(&mut b)).unwrap().stranded, None);
        rig.branches(10);
        rig.pmu.switch(Some(&mut b), Some(&mut a)).unwrap();
        (0..crowd).for_each(|_| _ = rig.open(cpu_wide));
        assert_eq!(rig.pmu.switch(Some(&mut a), Some(&mut b)).unwrap().stranded, Some(id));
        rig.branches(30);
        let meanwhile = b.totals(id).or_else(|_| rig.pmu.totals(id)).unwrap();
        assert_eq!(meanwhile.count.exact(), None);
        rig.pmu.switch(Some(&mut b), Some(&mut a)).unwrap();
        let count = b.totals(id).unwrap().count;
        assert_eq!((count.exact(), count.time_running(), count.time_enabled()), (None, 10, 40));
    }
}

#[test]
fn a_task_that_was_dropped_while_it_ran_can_be_discarded() {
    let rig = Rig::new("skylake");
    rig.pmu.switch(None, Some(&mut Task::<1>::new(1))).unwrap();
    let id = rig.open(Event::CYCLES.per_task());
    rig.pmu.discard_task().unwrap();
    assert_eq!(
        (rig.pmu.read(id), rig.pmu.discard_task()),
        (Err(Error::NotOpen), Err(Error::NoTask))
    );
    assert!(rig.pmu.switch(None, Some(&mut Task::<1>::new(2))).is_ok());
}

#[derive(Clone, Debug)]
enum Step {
    /// Puts a task on a CPU, after taking it off wherever it is.
    Move {
        cpu: usize,
        task: usize,
    },
    Work {
        cpu: usize,
        plain: u64,
        branches: u64,
        kernel: u64,
    },
    Sleep {
        cpu: usize,
    },
}

fn steps() -> impl Strategy<Value = Vec<Step>> {
    let step = prop_oneof![
        5 => (0..4usize, 0..8usize).prop_map(|(cpu, task)| Step::Move { cpu, task }),
        8 => (0..4usize, 0..700u64, 0..300u64, 0..40u64).prop_map(|(cpu, plain, branches, kernel)| Step::Work { cpu, plain, branches, kernel }),
        1 => (0..4usize).prop_map(|cpu| Step::Sleep { cpu }),
    ];
    prop::collection::vec(step, 50..300)
}

fn switch(rig: &Rig, running: &mut Option<usize>, tasks: &mut [Task; 8], next: Option<usize>) {
    let (from, to) = match (std::mem::replace(running, next), next) {
        (Some(from), Some(to)) => {
            tasks.get_disjoint_mut([from, to]).map(|[from, to]| (Some(from), Some(to))).unwrap()
        }
        (Some(from), None) => (Some(&mut tasks[from]), None),
        (None, to) => (None, to.map(|to| &mut tasks[to])),
    };
    rig.pmu.switch(from, to).unwrap();
}

proptest! {
    #![proptest_config(crate::seeded(300))]

    #[test]
    fn eight_tasks_moving_over_four_hybrid_cpus_each_get_their_exact_count(seed: u64, steps in steps()) {
        let rigs = ["alderlake-p", "alderlake-p", "alderlake-e", "alderlake-e"].map(Rig::new);
        for (cpu, rig) in (0..).zip(&rigs) {
            rig.cpu.idle(cpu * 1_000_003);
            rig.cpu.set_hostility(Hostility::seeded(seed ^ cpu).skid(0..=120).access_cost(3).interrupt_cost(10).surprises(8));
        }
        let whole_cpus = rigs.each_ref().map(|rig| rig.open(Event::INSTRUCTIONS.user_only().period(509)));
        let mut tasks: [Task; 8] = std::array::from_fn(|id| Task::new(id as u32));
        let periods = |task: usize| [131 + task as u64, 67];
        let ids: [[EventId; 2]; 8] = std::array::from_fn(|task| {
            let [first, second] = periods(task);
            [Event::INSTRUCTIONS.period(first), CONDITIONAL.period(second)].map(|event| open(&rigs[task % 4], &mut tasks[task], event.user_only()))
        });

        let (mut running, mut expected) = ([None; 4], [[0; 2]; 8]);
        let mut drained: HashMap<(EventId, Option<u32>), u64> = HashMap::new();
        let mut drain = || for sample in rigs.iter().flat_map(Rig::samples) {
            assert!(sample.interrupted.is_none_or(|state| state.ip < Simulator::DRIVER_IP));
            *drained.entry((sample.event, sample.task)).or_default() += 1;
        };
        for step in steps {
            match step {
                Step::Move { cpu, task } => {
                    if let Some(old) = running.iter().position(|there| *there == Some(task)) {
                        switch(&rigs[old], &mut running[old], &mut tasks, None);
                    }
                    switch(&rigs[cpu], &mut running[cpu], &mut tasks, Some(task));
                }
                Step::Work { cpu, plain, branches, kernel } => {
                    rigs[cpu].user(plain);
                    rigs[cpu].branches(branches);
                    rigs[cpu].kernel(kernel);
                    if let Some(task) = running[cpu] {
                        expected[task] = [expected[task][0] + plain + branches, expected[task][1] + branches];
                        prop_assert_eq!(ids[task].map(|id| rigs[cpu].exact(id)), expected[task]);
                    }
                }
                Step::Sleep { cpu } => {
                    rigs[cpu].pmu.suspend().unwrap();
                    rigs[cpu].cpu.power_cycle();
                    rigs[cpu].pmu.resume().unwrap();
                }
            }
            drain();
        }
        for (cpu, rig) in rigs.iter().enumerate() {
            switch(rig, &mut running[cpu], &mut tasks, None);
            prop_assert_eq!(rig.exact(whole_cpus[cpu]), rig.cpu.truth().user.instructions);
        }
        drain();
        for (task, event) in (0..8).flat_map(|task| [(task, 0), (task, 1)]) {
            let totals = tasks[task].totals(ids[task][event]).unwrap();
            prop_assert_eq!(totals.count.estimate().unwrap_or(0), expected[task][event]);
            prop_assert_eq!(totals.count.time_running(), totals.count.time_enabled());
            prop_assert_eq!(totals.samples.overflows, expected[task][event] / periods(task)[event]);
            prop_assert_eq!(totals.samples.overflows, totals.samples.kept + totals.samples.lost);
            prop_assert_eq!(drained.get(&(ids[task][event], Some(task as u32))).copied().unwrap_or(0), totals.samples.kept);
        }
    }
}

#[test]
fn with_rdpmc_user_disable_a_tasks_grant_does_not_reach_the_cpus_counters() {
    let rig =
        Rig::on(pmu_tests::machine("pantherlake-p").with_cpuid(0x23, 0, |leaf| leaf.ebx |= 4));
    let of_cpu = [Event::BRANCHES, Event::CYCLES].map(|it| rig.open(it.user_only()));
    let mut task = Task::<1>::new(1);
    let own =
        rig.pmu.open_for(&mut task, &[Event::INSTRUCTIONS.user_only()]).unwrap().get(0).unwrap();
    let shows = |id| {
        rig.cpu
            .read_pmc(rig.pmu.counter(id).unwrap().unwrap().rdpmc_index(), pmu_core::Ring::User)
            .unwrap()
            != 0
    };
    rig.pmu.switch(None, Some(&mut task)).unwrap();
    rig.pmu.allow_user_rdpmc(true).unwrap();
    rig.branches(10);
    assert_eq!((of_cpu.map(shows), shows(own)), ([false; 2], true));
    rig.pmu.switch(Some(&mut task), None).unwrap();
    rig.pmu.allow_user_rdpmc(true).unwrap();
    rig.branches(10);
    assert_eq!((of_cpu.map(shows), of_cpu.map(|id| rig.exact(id))), ([true; 2], [20; 2]));
}
