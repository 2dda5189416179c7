use pmu_core::{Event, Freeze, Handled, Progress, Ring, Stop, Task};
use pmu_sim::{Branch, Hostility, Instruction};
use pmu_tests::{Rig, WORKING_PRESETS};

/// A program of blocks of random length, each ending in a branch, that can stop at any instruction.
struct Program {
    random: fastrand::Rng,
    left_in_block: u64,
    instructions: u64,
    branches: u64,
    last_was_branch: bool,
}

impl Program {
    fn new(seed: u64) -> Self {
        Self {
            random: fastrand::Rng::with_seed(seed),
            left_in_block: 3,
            instructions: 0,
            branches: 0,
            last_was_branch: false,
        }
    }

    fn step(&mut self, rig: &Rig) {
        let plain = Instruction::at(0x1000 + 4 * self.instructions, Ring::User);
        self.last_was_branch = self.left_in_block == 0;
        self.left_in_block =
            self.left_in_block.checked_sub(1).unwrap_or_else(|| self.random.u64(0..6));
        self.instructions += 1;
        self.branches += u64::from(self.last_was_branch);
        rig.cpu.execute(if self.last_was_branch {
            plain.branch(Branch::NotTaken, plain.next_ip)
        } else {
            plain
        });
    }

    /// Plays the kernel, which gets control only by an interrupt or a single step.
    fn run_to(&mut self, rig: &Rig, stop: &mut Stop) -> (Progress, u64) {
        let mut steps = 0;
        loop {
            match stop.poll(&rig.pmu).unwrap() {
                Progress::Run => {
                    let limit = self.instructions + 100_000;
                    while rig.interrupts().is_empty() {
                        assert!(self.instructions < limit, "no interrupt came");
                        self.step(rig);
                    }
                }
                Progress::Step => {
                    steps += 1;
                    self.step(rig);
                }
                end => return (end, steps),
            }
        }
    }
}

#[test]
fn ten_thousand_stops_with_random_skid_all_land_on_their_instruction() {
    for seed in 0..10_000 {
        let mut random = fastrand::Rng::with_seed(seed);
        let rig = Rig::new(WORKING_PRESETS[random.usize(..WORKING_PRESETS.len())]);
        let margin = random.u64(1..200);
        let hostility =
            Hostility::seeded(seed).skid(0..=margin as u32 - 1).access_cost(2).interrupt_cost(9);
        rig.cpu.set_hostility(hostility.surprises(300));
        // Another event's freeze would cost this one counts.
        _ = rig.pmu.request_freeze(true);
        rig.open(Event::CYCLES.user_only().period(257));

        let (by_branches, n) = (random.bool(), random.u64(1..900));
        let event = if by_branches { Event::BRANCHES } else { Event::INSTRUCTIONS };
        let mut stop = rig.pmu.stop_after_with_margin(event.user_only(), n, margin).unwrap();
        let mut program = Program::new(seed);
        assert_eq!(program.run_to(&rig, &mut stop).0, Progress::Reached, "seed {seed}");
        let landed = if by_branches {
            (program.branches, program.last_was_branch)
        } else {
            (program.instructions, true)
        };
        assert_eq!(landed, (n, true), "seed {seed}");
    }
}

#[test]
fn only_the_margin_is_stepped_and_freeze_is_off_meanwhile() {
    let rig = Rig::new("icelake").skid(24);
    rig.pmu.request_freeze(true).unwrap();
    let mut stop = rig.pmu.stop_after(Event::INSTRUCTIONS.user_only(), 50_000).unwrap();
    assert_eq!(rig.pmu.freeze_state(), Ok(Freeze::HeldOffBy(stop.event())));
    assert_eq!(Program::new(1).run_to(&rig, &mut stop), (Progress::Reached, 1024 - 24));
    assert_eq!((rig.cpu.truth().pmis, rig.samples()), (1, vec![]));
    rig.pmu.close(stop.event()).unwrap();
    assert_eq!(rig.pmu.freeze_state(), Ok(Freeze::Streamlined));
}

#[test]
fn skid_past_the_margin_is_reported_and_never_passed_off_as_a_stop() {
    let mut outcomes = Vec::new();
    for skid in 0..120 {
        let rig = Rig::new("skylake").skid(skid);
        let mut stop =
            rig.pmu.stop_after_with_margin(Event::BRANCHES.user_only(), 500, 20).unwrap();
        let mut program = Program::new(2);
        let (end, _) = program.run_to(&rig, &mut stop);
        match end {
            Progress::Reached => {
                assert!(program.branches == 500 && program.last_was_branch, "skid {skid}")
            }
            _ => assert_eq!(end, Progress::Overshot { by: program.branches - 500 }),
        }
        outcomes.push(end);
    }
    for expected in [Progress::Reached, Progress::Overshot { by: 0 }, Progress::Overshot { by: 3 }]
    {
        assert!(outcomes.contains(&expected), "{expected:?} never happened");
    }
}

#[test]
fn a_stop_gets_its_interrupt_though_its_task_left_during_the_skid() {
    let (rig, mut task) = (Rig::new("icelake").skid(30), Task::<1>::new(1));
    rig.pmu.switch(None, Some(&mut task)).unwrap();
    let mut stop =
        rig.pmu.stop_after_with_margin(Event::INSTRUCTIONS.per_task(), 1100, 100).unwrap();
    rig.user(1010);
    rig.pmu.switch(Some(&mut task), None).unwrap();
    rig.kernel(100);
    rig.pmu.switch(None, Some(&mut task)).unwrap();
    rig.interrupts();
    rig.user(40);
    assert_eq!(
        (rig.answers(), stop.poll(&rig.pmu)),
        (vec![Handled::Served(1)], Ok(Progress::Step))
    );
}
