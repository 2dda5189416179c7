//! Random operations on precise events with branches, on hostile machines, against the truth.

use crate::accounts::assert_samples_add_up;
use pmu_core::{BranchFilter, Event, EventId, Precision, Ring, SampleFlags, Task};
use pmu_sim::{Branch, Hostility, Instruction, Simulator};
use pmu_tests::{Rig, WORKING_PRESETS, machine, with_pebs_format};
use proptest::prelude::*;

const LOAD_IP: u64 = 0x50_0000;
const BRANCH_IP: u64 = 0x60_0000;

struct Open {
    id: EventId,
    is_loads: bool,
    is_per_task: bool,
    is_enabled: bool,
    expected: u64,
    samples: u64,
}

fn event(random: &mut fastrand::Rng, is_loads: bool) -> Event {
    let loads = Event::named(pmu_core::builtin::find("L1-dcache-loads").unwrap());
    let event = if is_loads { loads } else { Event::BRANCHES };
    let mut event = event.user_only().period(random.u64(40..400));
    let options: [fn(Event) -> Event; 5] = [
        |event| event.precise(Precision::Record),
        Event::with_memory,
        Event::with_registers,
        Event::untimed,
        |event| event.with_branches(BranchFilter::ANY),
    ];
    for option in options.into_iter().filter(|_| random.bool()) {
        event = option(event);
    }
    event
}

fn check_samples(rig: &Rig, open: &mut [Open]) {
    for (sample, details) in rig.detailed() {
        let event = open.iter_mut().find(|event| event.id == sample.event).unwrap();
        event.samples += 1;
        if sample.flags.contains(SampleFlags::EXACT_IP) {
            let cause = if event.is_loads { LOAD_IP } else { BRANCH_IP };
            assert_eq!(sample.interrupted.unwrap().ip, cause);
        }
        assert!(sample.access.is_none_or(|it| event.is_loads && it.address == Some(0x7000)));
        assert!(details.branches().all(|entry| entry.from == BRANCH_IP));
    }
}

fn run(seed: u64) {
    let mut random = fastrand::Rng::with_seed(seed);
    let presets = WORKING_PRESETS.into_iter().filter(|it| *it != "kvm-v2").map(machine);
    let machines: Vec<_> = presets.chain([with_pebs_format(6)]).collect();
    let options = Rig::options().sibling_is_idle(true).throttle(u32::MAX, 1);
    let rig = Rig::with(random.choice(machines).unwrap(), options);
    rig.enable_pebs(4096 << random.u32(..4));
    rig.pmu.enable_lbr().unwrap();
    let hostility = Hostility::seeded(seed)
        .skid(0..=random.choice([0, 30, 3000]).unwrap())
        .access_cost(random.u32(..3))
        .access_branches(random.u32(..2))
        .surprises(random.choice([0, 10]).unwrap());
    rig.cpu.set_hostility(if random.bool() { hostility.late_records() } else { hostility });

    let (mut task, mut is_running, mut open) = (Task::<8>::new(1), false, Vec::<Open>::new());
    let close = |open: &mut Vec<Open>, index: usize| {
        let totals = rig.pmu.close(open[index].id).unwrap();
        check_samples(&rig, open);
        let event = open.remove(index);
        assert_samples_add_up(&totals, event.samples, event.id);
        let is_stranded = totals.count.time_running() != totals.count.time_enabled();
        if totals.samples.collisions == 0 && !is_stranded {
            assert_eq!(totals.count.raw(), event.expected);
        }
    };
    for _ in 0..40 {
        let here = |event: &Open| is_running || !event.is_per_task;
        let chosen = random.choice(0..open.len()).filter(|&index| here(&open[index]));
        match (random.u32(..10), chosen) {
            (0 | 1, _) => {
                let (is_loads, is_per_task) = (random.bool(), is_running && random.bool());
                let event = event(&mut random, is_loads);
                if let Ok(id) = rig.pmu.open(if is_per_task { event.per_task() } else { event }) {
                    open.push(Open {
                        id,
                        is_loads,
                        is_per_task,
                        is_enabled: true,
                        expected: 0,
                        samples: 0,
                    });
                }
            }
            (2, Some(index)) => close(&mut open, index),
            (3, Some(index)) => {
                let event = &mut open[index];
                event.is_enabled ^= true;
                if event.is_enabled { rig.pmu.enable(event.id) } else { rig.pmu.disable(event.id) }
                    .unwrap();
            }
            (4, _) => {
                let (from, to) =
                    if is_running { (Some(&mut task), None) } else { (None, Some(&mut task)) };
                rig.pmu.switch(from, to).unwrap();
                is_running ^= true;
            }
            (5, Some(index)) => _ = rig.pmu.read(open[index].id).unwrap(),
            (6, _) => check_samples(&rig, &mut open),
            _ => {
                let (is_loads, times) = (random.bool(), random.u64(1..1500));
                if is_loads {
                    let load = Instruction::at(LOAD_IP, Ring::User).load_from(0x7000);
                    (0..times).for_each(|_| rig.cpu.execute(load));
                } else {
                    let jump = Instruction::at(BRANCH_IP, Ring::User);
                    rig.cpu.repeat(jump.branch(Branch::Taken, Simulator::USER_IP), times);
                }
                let counting = open
                    .iter_mut()
                    .filter(|it| here(it) && it.is_enabled && it.is_loads == is_loads);
                counting.for_each(|event| event.expected += times);
            }
        }
    }
    if !is_running {
        rig.pmu.switch(None, Some(&mut task)).unwrap();
    }
    while !open.is_empty() {
        close(&mut open, 0);
    }
}

proptest! {
    #![proptest_config(crate::seeded(400))]

    #[test]
    fn no_count_is_lost_and_no_record_goes_to_another_event(seed: u64) {
        run(seed);
    }
}
