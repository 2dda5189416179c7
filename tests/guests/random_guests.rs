//! Two guests write random values to every register of the PMU, beside a host with exact events.
//!
//! Each guest has a bare twin, which runs what it runs and nothing else. So whatever a guest can
//! read of the host or of the other guest shows as a difference between the two.

use crate::vm::*;
use fastrand::Rng;
use pmu_core::vpmu::Mode;
use pmu_core::{BranchFilter, Event, EventId, Precision, Ring, Vpmu};
use pmu_sim::vmx::Step;
use pmu_sim::{Branch, Hostility, Instruction, Simulator, Warning};
use pmu_tests::{Rig, machine};

const PRESETS: [&str; 6] =
    ["broadwell", "skylake", "icelake", "sapphirerapids", "goldmont", "alderlake-e"];
const EDGE: u64 = 1 << 18;

fn random_msr(random: &mut Rng) -> u32 {
    let number = random.u32(..4);
    match random.u32(..12) {
        0..3 => Vpmu::msrs().nth(random.usize(..Vpmu::msrs().count())).unwrap(),
        3 | 4 => SELECT0 + random.u32(..8),
        5 | 6 => [PMC0, FULL_PMC0, FIXED0][random.usize(..3)] + number,
        7 | 8 => FIXED_CTRL + random.u32(..6),
        9 => [DEBUGCTL, DEBUGCTL, LBR_CTL, 0x1C8][number as usize],
        10 => [0x680, 0x6C0, 0x1500, 0xDC0][number as usize] + random.u32(..4),
        _ => [0x1A6, 0x3F1, 0x600, 0x570, METRICS, 0x1C9, 0x14CF][random.usize(..7)],
    }
}

/// Wholly random values nearly always fault, so most are kept to the bits that a register may take.
fn random_value(msr: u32, random: &mut Rng) -> u64 {
    let bits = random.u64(..);
    match (random.u32(..8), msr) {
        (0, _) => bits,
        (1, _) => bits >> random.u32(..64),
        (2, _) => 1 << random.u32(..64),
        (_, 0x186..=0x18F) => {
            0x40_0000 | bits & 0x13_0000 | [0xC0, 0xC4, 0x3C, 0x81D0][random.usize(..4)]
        }
        (_, 0xC1..=0xCA | 0x309..=0x30F | 0x4C1..=0x4CA) => (1 << 48) - random.u64(1..300),
        (_, FIXED_CTRL) => bits & [0xBBB, 0xBBBB][random.usize(..2)],
        (_, CONTROL) => {
            (bits | random.u64(..)) & [0x7_0000_000F, 0x1_000F_0000_00FF][random.usize(..2)]
        }
        (_, STATUS_RESET) => bits & 0xF | 0x7_0000_0000 | random.u64(..4) << 58,
        (_, DEBUGCTL) => bits & 0x1801,
        (_, LBR_CTL) => bits & 0x7F_000F | 1,
        _ => bits & 0x1F,
    }
}

fn random_run(ip: u64, random: &mut Rng) -> (Instruction, u64) {
    let plain =
        Instruction::at(ip + 4 * random.u64(..64), [Ring::User, Ring::Kernel][random.usize(..2)]);
    let kinds =
        [plain, plain.load(), plain.branch(Branch::Taken, ip), plain.branch(Branch::Call, ip)];
    (kinds[random.usize(..4)], random.u64(1..100))
}

struct Tenant<'a> {
    vm: Vm<'a>,
    ip: u64,
    /// `None` on an unkind host, where the guest's counts depend on skid.
    twin: Option<Simulator>,
    compared: u64,
}

impl Tenant<'_> {
    fn act(&mut self, random: &mut Rng) {
        let msr = random_msr(random);
        self.vm.vcpu.vpmu.set_lvt(0x400);
        match random.u32(..8) {
            0 | 1 => {
                let (first, times) = random_run(self.ip, random);
                self.vm.step(Step::Run(first, times));
                self.twin.iter().for_each(|twin| twin.repeat(first, times));
            }
            2..5 => {
                let value = random_value(msr, random);
                self.access(msr, Some(self.comparable(msr, value)));
            }
            _ => self.access(msr, None),
        }
    }

    /// No register holds the state of an edge detector, so a switch loses it. No policy allows event number 0.
    fn comparable(&self, msr: u32, value: u64) -> u64 {
        match msr {
            0x186..=0x18F if self.twin.is_some() => value & !EDGE | u64::from(value as u8 == 0),
            _ => value,
        }
    }

    fn access(&mut self, msr: u32, value: Option<u64>) {
        // An entry brings the intercepts up to date.
        self.vm.user(0);
        let (vpmu, pmu) = (&mut self.vm.vcpu.vpmu, &self.vm.rig.pmu);
        let intercepts = vpmu.intercepts(msr);
        let exits = if value.is_some() { intercepts.write } else { intercepts.read };
        // One that exits has no cycle, so both the guest and its twin leave it uncounted.
        let answer = match value {
            None if exits => vpmu.read_msr(pmu, msr).ok(),
            Some(value) if exits => vpmu.write_msr(pmu, msr, value).ok().map(|()| 0),
            _ => self
                .vm
                .step(value.map_or(Step::Rdmsr(msr), |it| Step::Wrmsr(msr, it)))
                .unwrap()
                .ok(),
        };
        let Some(answer) = answer else { return };
        if matches!(msr, 0x680..=0x6DF | 0x1500..=0x163F) {
            let owner = answer & 0xFFFF_FFFF_F000;
            assert!(
                owner == self.ip || ![0xA_5000, 0xB_5000, 0xC_5000].contains(&owner),
                "{answer:#x}"
            );
        }
        let Some(twin) = &self.twin else { return };
        let bare =
            value.map_or_else(|| twin.read_msr(msr), |it| twin.write_msr(msr, it).map(|()| 0));
        let differs_by_right = match msr {
            // The policy, rounded fractions, and the cycles between two branches.
            0x345 | METRICS => u64::MAX,
            0xDC0..=0xDDF | 0x1200..=0x123F => 1 << 60 | 0xFFFF,
            0x6C0..=0x6DF => 0xFFFF << 48,
            _ => 0,
        };
        assert_eq!(
            bare.map(|bare| (bare ^ answer) & !differs_by_right),
            Ok(0),
            "{msr:#x} is {answer:#x}"
        );
        self.compared += 1;
        twin.repeat(Step::Rdmsr(msr).instruction(), (!exits).into());
    }
}

/// The host's exact events, and what each should have counted.
struct Ledger(Vec<(EventId, bool, u64)>);

impl Ledger {
    fn act(&mut self, rig: &Rig, random: &mut Rng) {
        let (first, times) = random_run(0xC_5000, random);
        rig.cpu.repeat(first, times);
        for (id, counts_all, total) in &mut self.0 {
            *total += times
                * u64::from(first.ring == Ring::User && (*counts_all || first.branch.is_some()));
            assert_eq!(rig.exact(*id), *total);
        }
        rig.samples();
        match random.u32(..6) {
            0 if !self.0.is_empty() => _ = rig.pmu.close(self.0.remove(0).0).unwrap(),
            1 if self.0.len() < 3 => {
                let counts_all = random.bool();
                let event = if counts_all { Event::INSTRUCTIONS } else { Event::BRANCHES }
                    .user_only()
                    .exact();
                let sampled = event.period(random.u64(128..300));
                let event =
                    [event, sampled, sampled.precise(Precision::IfPossible)][random.usize(..3)];
                self.0.extend(rig.pmu.open(event).map(|id| (id, counts_all, 0)));
            }
            2 => rig.pmu.record_branches(random.bool().then_some(BranchFilter::ANY)).unwrap(),
            3 => _ = rig.pmu.request_freeze(random.bool()),
            _ => {}
        }
    }
}

/// Returns the accesses that were held against a twin, and the PMIs that were injected.
fn run(seed: u64, modes: [Mode; 2], is_unkind: bool) -> (u64, usize) {
    let random = &mut Rng::with_seed(seed);
    let preset = PRESETS[seed as usize % PRESETS.len()];
    let rig = Rig::with(
        machine(preset),
        Rig::options().sibling_is_idle(true).throttle(u32::MAX, u64::MAX),
    );
    rig.enable_pebs(64 << 10);
    let mut tenants = [(modes[0], 0xA_5000), (modes[1], 0xB_5000)].map(|(mode, ip)| {
        let twin = (!is_unkind).then(|| Simulator::new(machine(preset)));
        Tenant { vm: Vm::new(&rig, mode), ip, twin, compared: 0 }
    });
    let watcher = is_unkind.then(|| {
        let hostility = Hostility::seeded(seed).skid(0..=40).access_cost(1).surprises(100);
        rig.cpu.set_hostility(hostility.late_records());
        random.bool().then(|| rig.open(Event::BRANCHES.user_only().guests_only().exact()))
    });
    let (faults, mut ledger) = (rig.cpu.truth().faults, Ledger(Vec::new()));
    for _ in 0..150 {
        let tenant = &mut tenants[random.usize(..2)];
        (0..random.u32(1..8)).for_each(|_| tenant.act(random));
        if !is_unkind || random.bool() {
            tenant.vm.vcpu.vpmu.unload(&rig.pmu).unwrap();
        }
        ledger.act(&rig, random);
    }
    if let Some(id) = watcher.flatten() {
        let branches = tenants.iter().map(|it| it.vm.vcpu.guest.truth(Ring::User).branches);
        assert_eq!(rig.exact(id), branches.sum());
    }
    assert_eq!(rig.cpu.truth().faults, faults, "the host faulted");
    for warning in rig.cpu.take_warnings() {
        use Warning::*;
        let harms_only_the_guest = matches!(
            warning,
            SignExtended { .. }
                | BadPeriod { .. }
                | MetricsOutOfStep
                | CallStackFilter
                | CallStackFreezes
        );
        assert!(harms_only_the_guest, "{warning}");
    }
    tenants.iter().fold((0, 0), |sum, it| (sum.0 + it.compared, sum.1 + it.vm.pmis.len()))
}

fn run_all(is_unkind: bool) -> (u64, usize) {
    let seeds = std::env::var("PROPTEST_CASES").map_or(96, |cases| cases.parse().unwrap());
    (0..seeds).fold((0, 0), |sum, seed: u64| {
        let modes = [seed / 6 % 2, seed / 12 % 2].map(|index| MODES[index as usize]);
        let result = std::panic::catch_unwind(|| run(seed, modes, is_unkind));
        let (compared, pmis) = result.unwrap_or_else(|_| panic!("with seed {seed} and {modes:?}"));
        (sum.0 + compared, sum.1 + pmis)
    })
}

#[test]
fn random_guests_see_what_they_would_on_a_bare_processor() {
    let (compared, pmis) = run_all(false);
    assert!(compared > 10_000 && pmis > 100, "{compared} accesses and {pmis} PMIs");
}

#[test]
fn random_guests_cost_an_unkind_host_no_fault_and_no_count() {
    let (_, pmis) = run_all(true);
    assert!(pmis > 100, "{pmis} PMIs");
}
