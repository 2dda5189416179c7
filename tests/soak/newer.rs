//! A second soak, for the features whose results depend on the exact stream of instructions.
//!
//! Two tasks each run a stream in which the address tells an instruction's number, so every sample can be checked against
//! what had run by then. Meanwhile the CPU's own events come and go, which moves the tasks' events among the counters.

use crate::accounts::assert_pmis_were_claimed;
use crate::host::Temper;
use fastrand::Rng;
use pmu_core::{
    BranchFilter, Error, Event, EventId, LargeDetails, Precision, Ring, Sample, SampleFlags, Task,
};
use pmu_core::{TraceConfig, TraceMode};
use pmu_sim::{Branch, Instruction};
use pmu_tests::{Rig, machine};
use std::collections::BTreeMap;

pub(crate) const PRESETS: [&str; 8] = [
    "lunarlake-p",
    "lunarlake-e",
    "pantherlake-p",
    "pantherlake-e",
    "clearwaterforest",
    "alderlake-n",
    "graniterapids",
    "haswell",
];
pub(crate) const FEATURES: [&str; 9] = [
    "snapshots",
    "totals at interrupts",
    "reloads",
    "retire latencies",
    "physical addresses",
    "branch counters",
    "stretches of trace",
    "records into a trace",
    "stored branches",
];
/// How often each of those was checked.
pub(crate) type Checked = BTreeMap<&'static str, u64>;

const LOADS: Event = Event::raw(0x81D0).user_only();
const BRANCHES: Event = Event::BRANCHES.user_only();
const INSTRUCTIONS: Event = Event::INSTRUCTIONS.user_only();
const PHYSICAL: u64 = 1 << 40;

/// Every fifth instruction jumps. Every third loads in each other 4,096, and otherwise every twelfth.
fn instruction(task: usize, number: u64) -> Instruction {
    let ip = (task as u64 + 1) << 32 | number << 4;
    let plain = Instruction::at(ip, Ring::User).retiring_after(number as u16);
    let plain = if is_load(number) { plain.load_from(ip) } else { plain };
    if number.is_multiple_of(5) { plain.branch(Branch::Jump, ip + 16) } else { plain }
}

fn is_load(number: u64) -> bool {
    number.is_multiple_of(if number >> 12 & 1 == 1 { 3 } else { 12 })
}

fn loads_in(numbers: std::ops::RangeInclusive<u64>) -> u64 {
    numbers.filter(|&number| is_load(number)).count() as u64
}

fn number_at(ip: u64) -> u64 {
    u64::from(ip as u32) >> 4
}

fn random_group(random: &mut Rng) -> Vec<Event> {
    let precision =
        random.choice([Precision::None, Precision::Record, Precision::LeastSkid]).unwrap();
    let sampled = BRANCHES.period(random.u64(128..200)).precise(precision);
    match random.u32(..7) {
        0 | 1 => vec![sampled.with_group_counts(), LOADS, INSTRUCTIONS],
        2 => vec![
            LOADS.period(130).precise(precision).reloaded_by(0b10),
            INSTRUCTIONS.period(600).reloaded_by(0b11),
        ],
        3 => vec![LOADS.period(130).with_retire_latency().with_physical_address().privileged()],
        4 => vec![sampled.with_branches(BranchFilter::ANY), LOADS.in_branch_counters()],
        5 => vec![sampled.with_trace(256)],
        _ => vec![sampled.into_trace(), LOADS.period(150).into_trace()],
    }
}

struct Kernel<'a> {
    rig: &'a Rig<1024>,
    tasks: [Task<4>; 2],
    groups: [Vec<Event>; 2],
    /// The number of each task's last instruction.
    ran: [u64; 2],
    running: usize,
    /// The branches that BTS must give next, if it is on.
    expected: Option<Vec<u64>>,
    checked: &'a mut Checked,
}

pub(crate) fn run(preset: &str, mut random: Rng, checked: &mut Checked) {
    let options = Rig::options().multiplex(true).exclude_smm(random.bool()).sibling_is_idle(true);
    let machine = if random.bool() { machine(preset).with_lbr_xsaves() } else { machine(preset) };
    let rig = Rig::sized(machine, options.physical_addresses(&|linear| Some(linear + PHYSICAL)));
    let temper = Temper::random(&mut random);
    rig.enable_pebs(16 << 10);
    rig.pmu.enable_lbr().unwrap();
    _ = rig.pmu.enable_auto_reload();
    let config = TraceConfig::new(TraceMode::Ring).user_only();
    let trace = rig
        .pmu
        .new_trace(config, rig.cpu.pin(config.memory_for(1 << 14)))
        .ok()
        .filter(|_| random.bool());
    let expected = match trace {
        Some(trace) => rig.pmu.start_trace(trace).map(|()| None).unwrap(),
        None => rig
            .pmu
            .start_bts(rig.cpu.pin(1 << 18), BranchFilter::USER)
            .map(|()| Some(Vec::new()))
            .unwrap(),
    };
    let mut tasks = [1, 2].map(Task::new);
    let groups = tasks.each_mut().map(|task| {
        let groups = std::iter::repeat_with(|| random_group(&mut random));
        let mut groups = groups.filter(|group| expected.is_none() || !group[0].is_into_trace());
        groups
            .find(|group| {
                rig.pmu.open_for(task, &Vec::from_iter(group.iter().map(|it| it.pinned()))).is_ok()
            })
            .unwrap()
    });
    rig.pmu.switch(None, Some(&mut tasks[0])).unwrap();
    let mut kernel =
        Kernel { rig: &rig, tasks, groups, ran: [0; 2], running: 0, expected, checked };
    let mut others: Vec<EventId> = Vec::new();
    for _ in 0..40 {
        rig.cpu.set_hostility(temper.hostility(&mut random, 64));
        match random.u32(..12) {
            0..5 => kernel.run_user(random.u64(1..1500)),
            5 | 6 => kernel.switch(),
            7 => others
                .extend(rig.pmu.open(random.choice([LOADS, BRANCHES, INSTRUCTIONS]).unwrap()).ok()),
            8 => others.pop().into_iter().for_each(|id| _ = rig.pmu.close(id).unwrap()),
            9 => rig.pmu.tick().unwrap(),
            10 => {
                rig.pmu.suspend().unwrap();
                rig.cpu.power_cycle();
                rig.pmu.resume().unwrap();
            }
            _ => kernel.drain(),
        }
        assert_eq!(rig.cpu.take_warnings(), [], "the simulator warned");
    }
    kernel.switch();
    kernel.drain();
    assert_pmis_were_claimed(&rig);
}

impl Kernel<'_> {
    fn note(&mut self, what: &'static str) {
        assert!(FEATURES.contains(&what));
        *self.checked.entry(what).or_default() += 1;
    }

    fn run_user(&mut self, instructions: u64) {
        for _ in 0..instructions {
            self.ran[self.running] += 1;
            let next = instruction(self.running, self.ran[self.running]);
            self.rig.cpu.execute(next);
            self.expected
                .iter_mut()
                .filter(|_| next.branch.is_some())
                .for_each(|it| it.push(next.ip));
        }
        if self.groups[self.running][0].is_into_trace() {
            self.note("records into a trace");
        }
        self.drain_bts();
    }

    fn switch(&mut self) {
        let [from, to] = self.tasks.get_disjoint_mut([self.running, 1 - self.running]).unwrap();
        assert_eq!(self.rig.pmu.switch(Some(from), Some(to)).unwrap().stranded, None);
        self.running = 1 - self.running;
    }

    fn drain_bts(&mut self) {
        let mut found = Vec::new();
        match self
            .rig
            .pmu
            .drain_bts(|it| found.extend((it.from != 0 && it.to != 0).then_some(it.from)))
        {
            Err(Error::NoBts(_)) => assert_eq!(self.expected, None),
            drained => {
                assert!(!drained.unwrap().has_lost);
                assert_eq!(Some(found), self.expected.replace(Vec::new()));
                self.note("stored branches");
            }
        }
    }

    fn drain(&mut self) {
        self.rig.pmu.flush().unwrap();
        let mut details = LargeDetails::with_room();
        while let Some(sample) = self.rig.pmu.next_sample(&mut details) {
            self.check(&sample, &details);
        }
    }

    fn check(&mut self, sample: &Sample, details: &LargeDetails) {
        let group = self.groups[sample.task.unwrap() as usize - 1].clone();
        let (event, case) = (group[0], (sample, &group));
        assert!(!event.is_into_trace(), "{case:?}");
        let cause = sample
            .interrupted
            .filter(|_| sample.flags.contains(SampleFlags::EXACT_IP))
            .map(|it| number_at(it.ip));
        if event.has_group_counts() {
            let totals = Vec::from_iter(details.group_counts().map(|it| it.1));
            let [branches, loads, instructions] = totals[..] else { panic!("{case:?}") };
            assert!(
                loads == loads_in(1..=instructions) && branches <= instructions / 5,
                "{totals:?}: {case:?}"
            );
            let has_snapshots = self.rig.pmu.capabilities().unwrap().cpuid.perfmon_version >= 6;
            if let Some(cause) = cause.filter(|_| has_snapshots) {
                assert_eq!(instructions, cause, "{case:?}");
                self.note("snapshots");
            } else {
                self.note("totals at interrupts");
            }
        }
        if let Some(cause) = cause.filter(|_| event.reload_mask() != 0) {
            // A counter that others reload has no PDist, so its record is of the load after the overflow.
            let previous = (0..cause).rfind(|&number| is_load(number)).unwrap();
            let is_dense = |last: u64| loads_in(last.saturating_sub(600)..=last) >= 130;
            assert!(is_dense(cause) || is_dense(previous), "{case:?}");
            self.note("reloads");
        }
        if let Some(cause) = cause.filter(|_| event.has_retire_latency()) {
            let address = sample.interrupted.map(|it| it.ip + PHYSICAL);
            assert_eq!(
                (details.retire_latency(), details.physical_address()),
                (Some(cause as u16), address),
                "{case:?}"
            );
            ["retire latencies", "physical addresses"].into_iter().for_each(|what| self.note(what));
        }
        // The oldest entry may have begun when the LBR was cleared, and an interrupt's return is an entry of its own.
        let branches = Vec::from_iter(details.branches());
        for entry in branches.iter().filter(|it| it.from >> 63 == 0) {
            let number = number_at(entry.from);
            assert!(
                u64::from(entry.counts.unwrap())
                    <= loads_in(number.saturating_sub(4).max(1)..=number),
                "{entry:?}: {case:?}"
            );
            (0..entry.counts.unwrap()).for_each(|_| self.note("branch counters"));
        }
        if let Some(bytes) = details.trace() {
            assert!((1..=256).contains(&bytes.count()) && self.expected.is_none(), "{case:?}");
            self.note("stretches of trace");
        }
    }
}
