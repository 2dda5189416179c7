//! Two guests write random values to every register of the PMU, beside a host with exact events.
//!
//! Each guest has a bare twin, which runs what it runs and nothing else. So whatever a guest can
//! read of the host or of the other guest shows as a difference between the two.

use crate::tenant::*;
use crate::vm::*;
use fastrand::Rng;
use pmu_core::vpmu::Mode;
use pmu_core::{BranchFilter, Event, EventId, Hardware, Precision, Ring, Totals};
use pmu_sim::{Hostility, Simulator};
use pmu_tests::{Rig, machine};

const PRESETS: [&str; 6] =
    ["broadwell", "skylake", "icelake", "sapphirerapids", "goldmont", "alderlake-e"];

/// The host's exact events, whether each counts instructions and is precise, and its true total.
struct Ledger(Vec<(EventId, bool, bool, u64)>);

impl Ledger {
    fn act(&mut self, rig: &Rig, random: &mut Rng) {
        let (first, times) = random_run(HOST_PAGE, random);
        rig.cpu.repeat(first, times);
        for (id, counts_all, is_precise, total) in &mut self.0 {
            *total += times
                * u64::from(first.ring == Ring::User && (*counts_all || first.branch.is_some()));
            // Before Skylake, a record that two precise events share leaves both counts in doubt.
            let Totals { count, samples, .. } = rig.pmu.totals(*id).unwrap();
            let has_collided = samples.collisions > 0;
            assert!(!has_collided || rig.cpu.cpuid(0xA, 0).eax & 0xFF < 4);
            assert!(has_collided || count.raw() == *total);
            // So does any record on a counter without PDist.
            assert!(count.exact().is_some() || *is_precise && samples.overflows > 0);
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
                self.0.extend(
                    rig.pmu
                        .open(event)
                        .map(|id| (id, counts_all, event.precision() != Precision::None, 0)),
                );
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
    let mut tenants = [0, 1].map(|index| {
        let (mode, ip) = (modes[index], GUEST_PAGES[index]);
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
    assert_only_guests_are_harmed(&rig);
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
