//! Two guests: one that samples its own branches, and one that writes anything anywhere.

use crate::coverage::Coverage;
use crate::tenant::{GUEST_PAGES, Tenant, assert_only_guests_are_harmed};
use crate::vm::*;
use fastrand::Rng;
use pmu_core::vpmu::Mode;
use pmu_core::{Ring, Vpmu};
use pmu_sim::{Retired, Warning};
use pmu_tests::Rig;

pub(crate) struct Guests<'a> {
    profiler: Vm<'a>,
    /// The branches to its next overflow, which are negative after that.
    left: i64,
    vandal: Tenant<'a>,
    /// Whether the profiler has started its counter.
    pub(crate) is_counting: bool,
}

impl<'a> Guests<'a> {
    pub(crate) fn new(rig: &'a Rig, random: &mut Rng) -> Self {
        let mut vm = || {
            let policy = rig.pmu.guest_policy(random.choice(MODES).unwrap());
            Vm::with(rig, policy.or_else(|_| rig.pmu.guest_policy(Mode::Emulated)).unwrap())
        };
        let vandal = Tenant { vm: vm(), ip: GUEST_PAGES[1], twin: None, compared: 0 };
        Self { profiler: vm(), left: 0, vandal, is_counting: false }
    }

    /// All that each has run in user code.
    pub(crate) fn truth(&self) -> [Retired; 2] {
        [&self.profiler, &self.vandal.vm].map(|vm| vm.vcpu.guest.truth(Ring::User))
    }

    pub(crate) fn act(&mut self, random: &mut Rng, coverage: &mut Coverage) {
        let rig = self.profiler.rig;
        match random.u32(..8) {
            _ if !self.is_counting => self.start(random),
            0..5 => self.profile(random, coverage),
            5 => self.migrate(),
            _ => {
                (0..random.u32(1..5)).for_each(|_| self.vandal.act(random));
                assert_only_guests_are_harmed(rig);
            }
        }
        // In pass-through a counter is loaded as it is, however close to its overflow.
        if self.profiler.vcpu.vpmu.policy().mode() == Mode::PassThrough {
            let is_excused =
                |warning: &Warning| matches!(warning, Warning::BadPeriod { counter: 0, .. });
            let warnings = rig.cpu.take_warnings();
            assert!(warnings.iter().all(is_excused), "{warnings:?}");
        }
        if random.bool() {
            self.unload();
        }
    }

    pub(crate) fn unload(&mut self) {
        for vm in [&mut self.profiler, &mut self.vandal.vm] {
            vm.vcpu.vpmu.unload(&vm.rig.pmu).unwrap();
        }
    }

    fn start(&mut self, random: &mut Rng) {
        if self.profiler.vcpu.vpmu.policy().has_lbr() && random.u32(..4) == 0 {
            self.profiler.start_lbr();
        }
        self.left = random.i64(128..400);
        self.profiler.arm(BRANCHES, self.left as u64);
        self.profiler.write(CONTROL, 1);
        self.is_counting = true;
    }

    /// Its counter must see each branch, and each overflow must give it one PMI.
    fn profile(&mut self, random: &mut Rng, coverage: &mut Coverage) {
        let (vm, times) = (&mut self.profiler, random.i64(1..300));
        let unbacked = vm.vcpu.vpmu.totals().time_unbacked;
        vm.branches(GUEST_PAGES[0], times as u64);
        let unused_bits = 64 - vm.rig.pmu.capabilities().unwrap().general_width;
        let value = (vm.vcpu.vpmu.read_pmc(0).unwrap() as i64) << unused_bits >> unused_bits;
        let counted = value + std::mem::replace(&mut self.left, -value);
        if vm.vcpu.vpmu.totals().time_unbacked == unbacked {
            assert_eq!(counted, times, "a guest's count");
            coverage.note("counts of a guest's own", true);
        }
        assert!((0..=times).contains(&counted), "a guest counted {counted} of {times}");
        assert_eq!(vm.pmis.drain(..).count(), usize::from(value >= 0), "a guest's PMIs");
        if value >= 0 {
            self.left = random.i64(128..400);
            vm.write(STATUS_RESET, 1);
            vm.arm(BRANCHES, self.left as u64);
            coverage.note("PMIs of a guest's own", true);
        }
    }

    fn migrate(&mut self) {
        let (vpmu, pmu) = (&mut self.profiler.vcpu.vpmu, &self.profiler.rig.pmu);
        let saved = vpmu.save(pmu).unwrap();
        *vpmu = Vpmu::restore(pmu, &saved).unwrap();
    }
}
