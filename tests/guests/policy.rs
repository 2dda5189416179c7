//! A guest has what its CPUID says, and no more.

use crate::vm::*;
use pmu_core::Vpmu;
use pmu_core::vpmu::{GuestFault, Lack, Mode};
use pmu_core::vpmu::{Policy, VpmuError};
use pmu_core::{Capabilities, Cpuid, Enumeration, Hardware, Options};
use pmu_sim::vmx::Step;
use pmu_sim::{Machine, Simulator};
use pmu_tests::{Rig, WORKING_PRESETS, machine, with_version};

fn cpuid_of<'a>(vm: &'a Vm<'_>) -> impl Fn(u32, u32) -> Cpuid + 'a {
    |leaf, subleaf| vm.vcpu.vpmu.cpuid(leaf, subleaf, vm.rig.cpu.cpuid(leaf, subleaf))
}

/// A bare processor that says of itself what the guest is told.
pub(crate) fn as_advertised(vm: &mut Vm<'_>) -> Simulator {
    let capabilities = vm.read(0x345);
    let machine = Machine::from_cpuid(cpuid_of(vm)).with_perf_capabilities(capabilities);
    Simulator::new(machine.with_misc_enable(vm.vcpu.vpmu.misc_enable(0)))
}

#[test]
fn a_guests_registers_are_those_of_a_bare_processor_with_its_cpuid() {
    let narrowings: [fn(Policy) -> Policy; 5] = [
        |all| all,
        |all| all.max_fixed_counters(2),
        |all| all.max_general_counters(2),
        |all| all.max_version(4).max_general_counters(3),
        |all| all.max_version(2),
    ];
    for ((rig, mode), narrow) in narrowings.into_iter().flat_map(|it| rigs().zip([it; 8])) {
        let policy = narrow(rig.pmu.guest_policy(mode).unwrap());
        let mut vm = Vm::with(&rig, policy);
        let bare = as_advertised(&mut vm);
        let faults = rig.cpu.truth().faults;
        for msr in Vpmu::msrs() {
            let vpmu = &mut vm.vcpu.vpmu;
            let reset = vpmu.read_msr(&rig.pmu, msr).ok();
            assert_eq!(reset, bare.read_msr(msr).ok(), "reading {msr:#x} with {policy:?}");
            // BTS, the uncore's PMI, and enclaves are withheld.
            let withheld = |value: u64| match msr {
                DEBUGCTL => value & (0x27C0 | u64::from(!policy.has_lbr())) != 0,
                STATUS_RESET | 0x391 => value == 1 << 60,
                _ => false,
            };
            for value in (0..64).map(|bit| 1 << bit).filter(|value| !withheld(*value)).chain(reset)
            {
                let outcome = vpmu.write_msr(&rig.pmu, msr, value).ok();
                assert_eq!(
                    outcome,
                    bare.write_msr(msr, value).ok(),
                    "{value:#x} to {msr:#x}, {policy:?}"
                );
                // The simulator keeps the fractions as slots, of which there are none yet.
                if msr == METRICS {
                    continue;
                }
                assert_eq!(
                    vpmu.read_msr(&rig.pmu, msr).ok(),
                    bare.read_msr(msr).ok(),
                    "{value:#x} in {msr:#x}"
                );
            }
        }
        vm.write(SELECT0, INSTRUCTIONS);
        for index in (0..10).flat_map(|number| [number, 1 << 30 | number, 1 << 29 | number]) {
            let faults = bare.read_pmc(index, pmu_core::Ring::Kernel).is_err();
            assert_eq!(vm.faults(Step::Rdpmc(index)), faults, "RDPMC {index:#x} with {policy:?}");
        }
        assert_eq!(rig.cpu.truth().faults, faults);
    }
}

#[test]
fn a_guests_extra_registers_take_the_bits_that_the_processors_do() {
    let mut compared = 0;
    for preset in WORKING_PRESETS.into_iter().chain(["ivybridge", "lunarlake-p"]) {
        let (rig, bare) = (Rig::new(preset), Simulator::new(machine(preset)));
        let mut vpmu = Vpmu::new(rig.pmu.guest_policy(Mode::Emulated).unwrap());
        for msr in [0x1A6, 0x1A7, 0x3F6, 0x3F7] {
            if vpmu.write_msr(&rig.pmu, msr, 0).is_ok() {
                let bits = || (0..64).map(|bit| 1 << bit);
                let guests = bits().filter(|&bit| vpmu.write_msr(&rig.pmu, msr, bit).is_ok());
                let real = bits().filter(|&bit| bare.write_msr(msr, bit).is_ok());
                assert_eq!(guests.sum::<u64>(), real.sum(), "{msr:#x} on {preset}");
                compared += 1;
            }
        }
    }
    assert!(compared > 20, "{compared}");
}

#[test]
fn the_driver_finds_in_a_guests_cpuid_what_the_policy_says() {
    for preset in WORKING_PRESETS {
        let rig = Rig::new(preset);
        let policy = rig.pmu.guest_policy(Mode::Emulated).unwrap().max_general_counters(3);
        let vm = Vm::with(&rig, policy);
        let mut cpuid = Enumeration::read(&cpuid_of(&vm));
        cpuid.hypervisor = true;
        assert_eq!(Capabilities::expected(cpuid).unwrap().counters, policy.counters(), "{preset}");
        assert!(!cpuid.debug_store && !cpuid.processor_trace, "{preset}");
    }
}

#[test]
fn an_event_that_is_not_allowed_counts_nothing_and_is_not_advertised() {
    for (rig, mode) in rigs() {
        let policy = rig.pmu.guest_policy(mode).unwrap().only_events(&[0x00C4]).unwrap();
        let mut vm = Vm::with(&rig, policy);
        assert_eq!(Enumeration::read(&cpuid_of(&vm)).architectural_events, 1 << 5);
        vm.write(SELECT0, INSTRUCTIONS);
        vm.write(SELECT0 + 1, BRANCHES);
        vm.write(CONTROL, 3);
        vm.branches(GUEST_IP, 8);
        assert_eq!([PMC0, PMC0 + 1].map(|msr| vm.read(msr)), [0, 8]);
        let perfmon = cpuid_of(&vm)(0xA, 0);
        assert!(perfmon.ecx | perfmon.edx & 0x1F == 0 && vm.faults(Step::Rdmsr(FIXED0)));
        let all = rig.pmu.guest_policy(mode).unwrap();
        let fixed = |codes: &[u64]| all.only_events(codes).unwrap().counters().fixed();
        assert_eq!([fixed(&[0xC0, 0xC4]), fixed(&[0xC0, 0x3C, 0x300])], [1, 7]);
    }
}

#[test]
fn versions_3_and_4_take_any_thread_and_it_never_reaches_the_processor() {
    const ANY: u64 = 1 << 21;
    for (rig, mode) in rigs() {
        let all = rig.pmu.guest_policy(mode).unwrap();
        for version in 2..=rig.pmu.capabilities().unwrap().cpuid.perfmon_version.min(5) {
            let mut vm = Vm::with(&rig, all.max_version(version));
            if !matches!(version, 3 | 4) {
                assert!(
                    vm.faults(Step::Wrmsr(SELECT0, ANY)) && vm.faults(Step::Wrmsr(FIXED_CTRL, 4))
                );
                continue;
            }
            vm.write(SELECT0, INSTRUCTIONS | ANY);
            vm.write(FIXED_CTRL, 6);
            vm.write(CONTROL, 1 << 32 | 1);
            vm.user(50);
            assert_eq!(
                [PMC0, FIXED0, SELECT0].map(|msr| vm.read(msr)),
                [50, 50, INSTRUCTIONS | ANY]
            );
            let _entry = vm.vcpu.vpmu.enter(&rig.pmu).unwrap();
            assert_eq!((rig.msr(SELECT0) & ANY, rig.msr(FIXED_CTRL) & 0x444), (0, 0));
            vm.vcpu.vpmu.exit(&rig.pmu).unwrap();
        }
    }
}

#[test]
fn a_guest_of_version_1_counts_with_no_global_register() {
    for (rig, mode) in rigs() {
        let mut vm = Vm::with(&rig, rig.pmu.guest_policy(mode).unwrap().max_version(1));
        assert!(vm.faults(Step::Rdmsr(CONTROL)) && vm.faults(Step::Rdmsr(FIXED0)));
        vm.arm(INSTRUCTIONS, 100);
        vm.user(130);
        assert_eq!((vm.read(PMC0), vm.pmis.len()), (30, 1));
    }
}

#[test]
fn each_fault_has_its_reason() {
    let rig = Rig::new("skylake");
    let mut vpmu = Vm::new(&rig, Mode::PassThrough).vcpu.vpmu;
    for (msr, value, reason) in [
        (SELECT0, 1 << 40, GuestFault::Reserved(1 << 40)),
        (STATUS, 0, GuestFault::ReadOnly),
        (PMC0 + 4, 0, GuestFault::Absent),
        (0x680, 1 << 50, GuestFault::NotCanonical),
    ] {
        assert_eq!(vpmu.write_msr(&rig.pmu, msr, value), Err(reason));
    }
}

#[test]
fn a_host_that_cannot_have_guests_says_why() {
    let policy = |machine, options, mode| Rig::with(machine, options).pmu.guest_policy(mode);
    let no_pmi = policy(machine("icelake"), Options::new(), Mode::Emulated);
    assert_eq!(no_pmi, Err(VpmuError::NeedsPmi));
    let too_old = policy(with_version(1), Rig::options(), Mode::Emulated);
    assert_eq!(too_old, Err(VpmuError::NothingToOffer));
    let narrow_writes = policy(machine("nehalem"), Rig::options(), Mode::PassThrough);
    assert_eq!(narrow_writes, Err(VpmuError::Lacks(Lack::PassThrough)));
}
