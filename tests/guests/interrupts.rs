//! PMIs, on whichever side they land.

use crate::vm::*;
use pmu_core::vpmu::GuestPmi;
use pmu_core::vpmu::Mode;
use pmu_core::{Event, SampleFlags};
use pmu_sim::{Moment, Surprise};
use pmu_tests::{Rig, machine};

#[test]
fn a_pmi_that_skids_past_the_exit_still_reaches_the_guest() {
    for (rig, mode) in rigs() {
        let rig = rig.skid(20);
        let host = rig.open(Event::INSTRUCTIONS.period(1_000_000));
        let mut vm = Vm::new(&rig, mode);
        vm.arm(INSTRUCTIONS, 100);
        vm.user(105);
        assert_eq!((&vm.pmis[..], rig.cpu.truth().pmis), (&[GuestPmi::Nmi][..], 0));
        rig.kernel(50);
        assert!(matches!(rig.answers()[..], [answer] if answer.is_ours()));
        assert_eq!((vm.read(STATUS), vm.read(LVT), vm.pmis.len()), (1, 0x1_0400, 1));
        assert_eq!((rig.exact(host), rig.samples().len()), (50, 0));
    }
}

#[test]
fn an_overflow_that_the_hosts_handler_clears_is_still_the_guests() {
    for (rig, mode) in rigs() {
        let mut vm = Vm::new(&rig, mode);
        vm.arm(INSTRUCTIONS, 100);
        vm.user(150);
        assert_eq!((rig.interrupts().len(), vm.pmis.len(), vm.read(STATUS)), (1, 1, 1));
    }
}

#[test]
fn a_hosts_pmi_that_skids_into_a_guest_stays_the_hosts() {
    for (rig, mode) in rigs() {
        let rig = rig.skid(20);
        rig.pmu.request_freeze(true).unwrap();
        let mut vm = Vm::new(&rig, mode);
        vm.arm(INSTRUCTIONS, 1_000_000);
        rig.open(Event::BRANCHES.period(100));
        rig.branches(100);
        vm.user(500);
        assert_eq!((vm.pmis.len(), vm.read(STATUS)), (0, 0));
        assert_eq!(vm.read(PMC0), (1 << 48) - 999_500);
        let [sample] = rig.samples()[..] else { panic!("there is not one sample") };
        assert_eq!((sample.interrupted, sample.flags), (None, SampleFlags::LATE));
    }
}

#[test]
fn the_freeze_is_that_of_the_guests_version() {
    for mode in MODES {
        let rig = Rig::new("icelake").skid(20);
        for (version, status, control) in [(3, 1, 0), (4, 1 << 59 | 1, 0xFF)] {
            let mut vm = Vm::with(&rig, rig.pmu.guest_policy(mode).unwrap().max_version(version));
            vm.write(DEBUGCTL, FREEZE);
            vm.arm(INSTRUCTIONS, 100);
            vm.user(500);
            assert_eq!([STATUS, CONTROL, PMC0].map(|msr| vm.read(msr)), [status, control, 0]);
            vm.write(STATUS_RESET, status);
            vm.write(CONTROL, 1);
            vm.user(3);
            assert_eq!(vm.read(PMC0), 3);
        }
    }
}

#[test]
fn a_guest_can_freeze_where_the_hosts_own_hypervisor_refuses_that() {
    for mode in MODES {
        let rig = Rig::new("kvm-v2");
        let mut vm = Vm::new(&rig, mode);
        vm.write(DEBUGCTL, FREEZE);
        vm.arm(INSTRUCTIONS, 100);
        vm.user(500);
        assert_eq!([STATUS, CONTROL, PMC0].map(|msr| vm.read(msr)), [1, 0, 0]);
    }
}

#[test]
fn a_guests_freeze_costs_no_exact_host_event_a_count() {
    for (rig, mode) in rigs() {
        let rig = rig.skid(20);
        let own = rig.open(Event::INSTRUCTIONS.exact());
        let mut vm = Vm::new(&rig, mode);
        let freeze = |vm: &mut Vm<'_>| {
            vm.write(DEBUGCTL, FREEZE);
            vm.arm(INSTRUCTIONS, 100);
            vm.user(105);
            rig.user(30);
        };
        freeze(&mut vm);
        let of_guests = rig.open(Event::INSTRUCTIONS.user_only().guests_only().exact());
        freeze(&mut Vm::new(&rig, mode));
        assert_eq!([own, of_guests].map(|id| rig.exact(id)), [60, 105]);
    }
}

#[test]
fn a_pmi_goes_through_the_guests_lvt_entry() {
    let rig = Rig::new("skylake");
    let mut vm = Vm::new(&rig, Mode::Emulated);
    for entry in [0x1_0400, 0x40, 0x400] {
        vm.arm(INSTRUCTIONS, 50);
        vm.write(LVT, entry);
        vm.user(50);
    }
    assert_eq!(vm.pmis, [GuestPmi::Vector(0x40), GuestPmi::Nmi]);
}

#[test]
fn a_guest_cannot_flood_the_host_with_pmis() {
    for mode in MODES {
        let rig = Rig::with(machine("icelake"), Rig::options().throttle(10, 100_000));
        let mut vm = Vm::new(&rig, mode);
        for _ in 0..500 {
            vm.arm(INSTRUCTIONS, 2);
            vm.user(2);
        }
        // Each overflow is still found, at the next exit.
        assert_eq!((rig.cpu.truth().pmis, vm.pmis.len()), (10, 500));
        rig.cpu.idle(100_000);
        vm.arm(INSTRUCTIONS, 2);
        vm.user(2);
        assert_eq!(rig.cpu.truth().pmis, 11);
    }
}

#[test]
fn an_nmi_at_any_access_of_an_entry_or_exit_loses_nothing() {
    for surprise in [Surprise::ForeignNmi, Surprise::SpuriousPmi, Surprise::PmiArrives] {
        for (access, preset) in (0..160).flat_map(|at| [(at, "haswell"), (at, "sapphirerapids")]) {
            let rig = Rig::new(preset).skid(1000);
            let mut vm = Vm::new(&rig, MODES[access as usize % 2]);
            vm.start_lbr();
            vm.arm(BRANCHES, 100);
            let host = rig.open(Event::BRANCHES.exact().period(64));
            rig.branches(70);
            rig.cpu.surprise(surprise, Moment::AfterAccesses(access / 2));
            vm.branches(GUEST_IP, 110);
            rig.branches(3);
            vm.user(2000);
            let seen = (vm.read(PMC0), vm.pmis.len(), rig.exact(host), rig.samples().len());
            assert_eq!(seen, (10, 1, 73, 1), "{surprise:?} at access {access} on {preset}");
            assert!(vm.last_branches().iter().all(|from| *from == GUEST_IP));
        }
    }
}

#[test]
fn a_guest_has_its_freeze_under_a_host_whose_own_hypervisor_refuses_the_bit() {
    let rig = Rig::new("kvm-v2");
    let mut vm = Vm::new(&rig, Mode::Emulated);
    vm.write(DEBUGCTL, FREEZE);
    vm.arm(INSTRUCTIONS, 100);
    vm.user(150);
    assert_eq!((vm.pmis.len(), vm.read(PMC0), vm.read(CONTROL)), (1, 0, 0));
}
