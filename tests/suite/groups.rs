//! What the events of a group do together: counts in samples, auto counter reload and branch counters.

use pmu_core::{BranchFilter, Error, Event, Precision, Refusal, Ring, Task};
use pmu_sim::{Branch, Instruction, Slots};
use pmu_tests::{Rig, machine};

const LOADS: Event = Event::raw(0x81D0).user_only();
const BRANCHES: Event = Event::BRANCHES.user_only();
const INSTRUCTIONS: Event = Event::INSTRUCTIONS.user_only();

/// Each turn is two loads, a plain instruction and a jump.
fn turns(rig: &Rig, turns: u64) {
    for _ in 0..turns {
        rig.cpu.execute(Instruction::at(0x1000, Ring::User).load());
        rig.cpu.execute(Instruction::at(0x1004, Ring::User).load());
        rig.cpu.execute(Instruction::at(0x1008, Ring::User));
        rig.cpu.execute(Instruction::at(0x100C, Ring::User).branch(Branch::Jump, 0x1000));
    }
}

fn totals(rig: &Rig) -> Vec<Vec<u64>> {
    Vec::from_iter(rig.detailed().iter().map(|(_, it)| it.group_counts().map(|it| it.1).collect()))
}

fn refusal(rig: &Rig, group: &[Event]) -> Refusal {
    match rig.pmu.open_group(group) {
        Err(Error::Refused { reason, .. }) => reason,
        other => panic!("{other:?}"),
    }
}

#[test]
fn any_sample_has_its_groups_totals_at_its_interrupt() {
    for preset in ["nehalem", "skylake", "icelake", "goldmont", "pantherlake-e"] {
        let rig = Rig::new(preset).skid(2);
        let group =
            rig.pmu.open_group(&[INSTRUCTIONS, BRANCHES.period(200).with_group_counts()]).unwrap();
        turns(&rig, 601);
        let samples = rig.detailed();
        assert!(samples.iter().all(|(_, it)| it.group_counts().map(|it| it.0).eq(group.ids())));
        let found = samples.iter().map(|(_, it)| Vec::from_iter(it.group_counts().map(|it| it.1)));
        assert_eq!(Vec::from_iter(found), [[802, 200], [1602, 400], [2402, 600]], "{preset}");
        assert_eq!(rig.exact(group.get(0).unwrap()), 2404);
    }
}

#[test]
fn a_snapshot_has_the_totals_at_its_instruction_whatever_happens_before_the_drain() {
    for preset in
        ["lunarlake-p", "lunarlake-e", "pantherlake-p", "pantherlake-e", "clearwaterforest"]
    {
        let rig = Rig::new(preset).skid(3);
        rig.enable_pebs(64 << 10);
        let sampled = BRANCHES.period(200).precise(Precision::LeastSkid).with_group_counts();
        let mut task = Task::<4>::new(1);
        let group = rig.pmu.open_for(&mut task, &[sampled, LOADS, INSTRUCTIONS]).unwrap();
        rig.pmu.switch(None, Some(&mut task)).unwrap();
        turns(&rig, 450);
        // A read moves the member's total past the records, and a switch writes its counter.
        assert_eq!(rig.pmu.totals(group.get(1).unwrap()).unwrap().count.exact(), Some(900));
        turns(&rig, 200);
        rig.pmu.switch(Some(&mut task), None).unwrap();
        turns(&rig, 77);
        rig.pmu.switch(None, Some(&mut task)).unwrap();
        turns(&rig, 200);
        assert_eq!(rig.interrupts().len(), 0, "{preset}: the records wait");
        assert_eq!(totals(&rig), [1, 2, 3, 4].map(|n| [200 * n, 400 * n, 800 * n]), "{preset}");
    }
}

#[test]
fn without_snapshots_each_precise_sample_takes_an_interrupt_for_its_totals() {
    let rig = Rig::new("icelake");
    rig.enable_pebs(64 << 10);
    let sampled = INSTRUCTIONS.period(400).precise(Precision::LeastSkid).with_group_counts();
    rig.pmu.open_group(&[sampled, LOADS]).unwrap();
    turns(&rig, 301);
    assert_eq!(totals(&rig), [[400, 200], [800, 400], [1200, 600]]);
}

#[test]
fn top_down_is_in_a_sample_with_a_snapshot_and_without_one() {
    for (preset, width) in [("icelake", 5), ("lunarlake-p", 8), ("pantherlake-p", 8)] {
        for precision in [Precision::None, Precision::LeastSkid] {
            let rig = Rig::new(preset);
            rig.enable_pebs(64 << 10);
            let sampled = INSTRUCTIONS.period(1000).precise(precision).with_group_counts();
            let group = [Event::SLOTS.user_only(), Event::TOPDOWN_RETIRING.user_only(), sampled];
            let slots = rig.pmu.open_group(&group).unwrap().get(0).unwrap();
            let busy = Instruction::at(0x1000, Ring::User).slots(Slots::new(width, 0, 0));
            let all = u64::from(width);
            rig.cpu.repeat(busy, 1500);
            assert_eq!(rig.raw(slots), 1500 * all);
            rig.cpu.repeat(busy, 1500);
            assert_eq!(
                totals(&rig),
                [1000, 2000, 3000].map(|n| [n * all, n * all, n]),
                "{preset}, {precision:?}"
            );
        }
    }
}

#[test]
fn totals_that_cannot_be_read_at_a_sample_are_refused() {
    let rig = Rig::new("pantherlake-e");
    rig.enable_pebs(64 << 10);
    rig.pmu.enable_auto_reload().unwrap();
    let sampled = BRANCHES.period(200).with_group_counts();
    for other in [LOADS.period(200).precise(Precision::Record), LOADS.period(200).reloaded_by(1)] {
        assert_eq!(refusal(&rig, &[sampled, other]), Refusal::BadGroupForCounts);
    }
}

/// So many instructions at `ip`, of which each `every`th loads.
fn phase(rig: &Rig, ip: u64, instructions: u64, every: u64) {
    for n in 1..=instructions {
        let plain = Instruction::at(ip, Ring::User);
        rig.cpu.execute(if n % every == 0 { plain.load() } else { plain });
    }
}

#[test]
fn a_reloaded_event_is_sampled_only_where_its_ratio_is_bad() {
    for preset in ["lunarlake-e", "pantherlake-e", "clearwaterforest"] {
        for precision in [Precision::None, Precision::ExactIp] {
            let rig = Rig::new(preset);
            rig.enable_pebs(64 << 10);
            let group = [
                LOADS.period(200).precise(precision).reloaded_by(0b10),
                INSTRUCTIONS.period(1000).reloaded_by(0b11),
            ];
            assert_eq!(refusal(&rig, &group), Refusal::NeedsAutoReload);
            rig.pmu.enable_auto_reload().unwrap();
            let mut task = Task::<4>::new(1);
            let group = rig.pmu.open_for(&mut task, &group).unwrap();
            for _ in 0..2 {
                rig.pmu.switch(None, Some(&mut task)).unwrap();
                phase(&rig, 0x1000, 20_000, 6);
                phase(&rig, 0x2000, 4000, 2);
                rig.pmu.switch(Some(&mut task), None).unwrap();
            }
            let places = Vec::from_iter(
                rig.detailed().iter().map(|(it, _)| it.interrupted.unwrap().ip & !0xFFF),
            );
            assert_eq!(places, [0x2000; 20], "{preset}, {precision:?}");
            assert!(group.ids().all(|id| task.totals(id).unwrap().count.estimate().is_none()));

            // The next events on those counters are reloaded by nothing.
            let plain = rig.pmu.open_group(&[INSTRUCTIONS.period(500); 8]).unwrap();
            phase(&rig, 0x3000, 2200, 2);
            assert!(plain.ids().all(|id| rig.exact(id) == 2200) && rig.samples().len() == 32);
        }
    }
}

#[test]
fn a_reload_that_cannot_work_is_refused_and_an_inherited_one_is_ended() {
    assert_eq!(Rig::new("lunarlake-p").pmu.enable_auto_reload(), Err(Error::NoAutoReload));
    let rig = Rig::new("lunarlake-e");
    rig.pmu.enable_auto_reload().unwrap();
    let window = INSTRUCTIONS.period(1000).reloaded_by(0b11);
    for bad in [
        LOADS.period(9).reloaded_by(0b100),
        LOADS.reloaded_by(0b10),
        LOADS.period(1 << 31).reloaded_by(0b10),
    ] {
        assert_eq!(refusal(&rig, &[bad, window]), Refusal::BadReload, "{bad:?}");
    }
    for preset in ["lunarlake-e", "pantherlake-e"] {
        let cpu = pmu_sim::Simulator::new(machine(preset));
        [0x190A, 0x1982].into_iter().for_each(|cfg_b| cpu.write_msr(cfg_b, 0b100).unwrap());
        pmu_core::CountingPmu::new(cpu.clone(), &pmu_core::Options::new()).unwrap();
        assert_eq!([0x190A, 0x1982].map(|cfg_b| cpu.read_msr(cfg_b)), [Ok(0); 2]);
    }
}

#[test]
fn each_branch_counts_the_groups_events_in_their_order() {
    for preset in ["lunarlake-p", "lunarlake-e", "pantherlake-p", "pantherlake-e"] {
        for precision in [Precision::None, Precision::Record] {
            let rig = Rig::new(preset);
            rig.enable_pebs(64 << 10);
            assert_eq!(rig.pmu.enable_lbr().unwrap().branch_counters, 4);
            // This pushes the group's events off the counters that have their positions as numbers.
            rig.open(Event::raw(0x82D0));
            let sampled = BRANCHES.period(200).precise(precision).with_branches(BranchFilter::ANY);
            let group = [sampled, LOADS, INSTRUCTIONS].map(Event::in_branch_counters);
            rig.pmu.open_group(&group).unwrap();
            turns(&rig, 450);
            let samples = rig.detailed();
            let counts = Vec::from_iter(
                samples.iter().flat_map(|(_, it)| it.branches().map(|it| it.counts)),
            );
            assert_eq!(counts, [Some(0b11_10_01); 64], "{preset}, {precision:?}");
            assert!(
                rig.pmu.snapshot_branches().unwrap().entries().iter().all(|it| it.counts.is_none())
            );
        }
    }
}

#[test]
fn branch_counters_that_could_not_be_seen_are_refused() {
    let sampled = BRANCHES.period(200).with_branches(BranchFilter::ANY);
    let [older, rig] = ["sapphirerapids", "lunarlake-p"].map(Rig::new);
    assert_eq!(refusal(&rig, &[LOADS.in_branch_counters()]), Refusal::NeedsLbr);
    [&older, &rig].into_iter().for_each(|rig| _ = rig.pmu.enable_lbr().unwrap());
    assert_eq!(refusal(&older, &[sampled.in_branch_counters()]), Refusal::NoBranchCounter);
    assert_eq!(
        refusal(&rig, &[BRANCHES.period(200), LOADS.in_branch_counters()]),
        Refusal::CountersNeedBranches
    );
    let five = [sampled, LOADS, LOADS, LOADS, LOADS].map(Event::in_branch_counters);
    assert!(matches!(rig.pmu.open_group(&five), Err(Error::Conflict(_))));
}

#[test]
fn a_reload_and_its_cause_get_the_counters_that_cpuid_lists_for_each() {
    let with = |reloadable, causes| {
        let leaf = pmu_core::Cpuid { eax: reloadable, ebx: 0, ecx: causes, edx: 0 };
        Rig::on(machine("lunarlake-e").with_cpuid(0x23, 2, |it| *it = leaf))
    };
    for rig in [with(1 << 9, 0x20), with(0x08, 1 << 9)] {
        assert_eq!(rig.pmu.enable_auto_reload(), Err(Error::NoAutoReload));
    }
    let (rig, mut task) = (with(0x08, 0x20), Task::<4>::new(1));
    rig.pmu.enable_auto_reload().unwrap();
    let (reloaded, cause) = (LOADS.period(200).reloaded_by(0b10), BRANCHES.period(1000));
    assert_eq!(refusal(&rig, &[reloaded.with_guests(), cause]), Refusal::NotInGuests);
    assert_eq!(refusal(&rig, &[reloaded, BRANCHES]), Refusal::BadReload);
    let both = [reloaded.reloaded_by(0b11), cause];
    assert_eq!(refusal(&rig, &both), Refusal::NoCounter);

    let group = rig.pmu.open_for(&mut task, &[reloaded, cause, INSTRUCTIONS]).unwrap();
    rig.pmu.switch(None, Some(&mut task)).unwrap();
    for _ in 0..2 {
        assert_eq!([0x190E, 0x190F].map(|cfg| rig.msr(cfg)), [0x20, (1 << 32) - 200]);
        rig.pmu.suspend().unwrap();
        rig.cpu.power_cycle();
        rig.pmu.resume().unwrap();
    }
    // The others go on when the cause is closed.
    turns(&rig, 1);
    rig.pmu.switch(Some(&mut task), None).unwrap();
    task.close(group.get(1).unwrap()).unwrap();
    assert_eq!(rig.pmu.switch(None, Some(&mut task)).unwrap().stranded, None);
    assert_eq!(rig.msr(0x190E), 0);
}
