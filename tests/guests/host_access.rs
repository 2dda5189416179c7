//! The hypervisor's own reads and writes of a guest's registers, and its own virtual APIC.

use crate::vm::*;
use fastrand::Rng;
use pmu_core::vpmu::{Emulated, GuestFault, GuestPmi, Mode, VpmuError};
use pmu_core::{Interrupted, Ring, Vpmu};
use pmu_tests::Rig;

#[test]
fn a_guest_is_copied_register_by_register_in_any_order() {
    let random = &mut Rng::with_seed(1);
    for (rig, mode) in rigs() {
        let mut vm = Vm::new(&rig, mode);
        vm.start_lbr();
        vm.write(FULL_PMC0 + 1, 0x12_8000_0000);
        vm.arm(BRANCHES, 100);
        vm.branches(GUEST_IP, 130);
        let from = &mut vm.vcpu.vpmu;
        let policy = *from.policy();
        let read = |msr| (msr, from.host_read_msr(&rig.pmu, msr).unwrap());
        let mut state = Vec::from_iter(policy.msrs().map(read));
        assert!(state.iter().any(|&(msr, value)| msr == STATUS && value & 1 == 1));
        for _ in 0..8 {
            let mut to = Vpmu::new(policy);
            random.shuffle(&mut state);
            state.iter().for_each(|&(msr, value)| to.host_write_msr(&rig.pmu, msr, value).unwrap());
            to.set_lvt(from.lvt());
            assert_eq!(to.save(&rig.pmu), from.save(&rig.pmu));
        }
    }
}

/// The registers are those that KVM lists for a guest of version 2, with values as it gives them.
#[test]
fn a_guest_goes_on_from_the_state_of_another_hypervisor() {
    let rig = Rig::new("icelake");
    let mut vm = Vm::with(&rig, rig.pmu.guest_policy(Mode::Emulated).unwrap().max_version(2));
    for (msr, value) in [
        (0x345, 1 << 13),
        (STATUS, 2),
        (STATUS_RESET, 2),
        (CONTROL, 0x7_0000_00FF),
        (PMC0, (1 << 48) - 50),
        (PMC0 + 1, 0x1_8000_0000),
        (SELECT0, INSTRUCTIONS | INTERRUPT),
        (0x3F1, 0),
        (0x600, 0),
    ] {
        vm.vcpu.vpmu.host_write_msr(&rig.pmu, msr, value).unwrap();
    }
    vm.write(LVT, 0x400);
    vm.user(60);
    assert_eq!([PMC0, PMC0 + 1, STATUS].map(|msr| vm.read(msr)), [10, 0x1_8000_0000, 3]);
    assert_eq!(vm.pmis, [GuestPmi::Nmi]);
}

#[test]
fn what_the_guest_could_not_have_is_refused_with_the_register() {
    let rig = Rig::new("skylake");
    let mut vpmu = Vm::new(&rig, Mode::Emulated).vcpu.vpmu;
    let before = vpmu.save(&rig.pmu);
    for (msr, value, fault) in [
        (0x3F1, 1, GuestFault::Absent),
        (0x10, 0, GuestFault::Absent),
        (STATUS, 1 << 20, GuestFault::Reserved(1 << 20)),
        (PMC0, 1 << 48, GuestFault::Reserved(1 << 48)),
        (0x345, 1 << 14 | 5, GuestFault::Reserved(1 << 14)),
        (0x345, 4, GuestFault::Reserved(4)),
        (DEBUGCTL, 1 << 7, GuestFault::Reserved(1 << 7)),
    ] {
        let refusal = Err(VpmuError::Register { msr, fault });
        assert_eq!(vpmu.host_write_msr(&rig.pmu, msr, value), refusal);
    }
    assert_eq!(vpmu.save(&rig.pmu), before);
    let _entry = vpmu.enter(&rig.pmu).unwrap();
    assert_eq!(vpmu.host_read_msr(&rig.pmu, PMC0), Err(VpmuError::Entered));
    assert_eq!(vpmu.host_write_msr(&rig.pmu, PMC0, 0), Err(VpmuError::Entered));
    vpmu.exit(&rig.pmu).unwrap();
}

#[test]
fn a_check_says_what_the_write_would() {
    for (rig, mode) in rigs() {
        let mut vpmu = Vm::new(&rig, mode).vcpu.vpmu;
        for (msr, bit) in Vpmu::msrs().flat_map(|msr| (0..64).map(move |bit| (msr, bit))) {
            let said = vpmu.policy().check_write(msr, 1 << bit);
            assert_eq!(vpmu.write_msr(&rig.pmu, msr, 1 << bit), said);
        }
    }
}

/// A guest whose counter overflows on its HLT, which the hypervisor has completed.
fn halted(rig: &Rig, lvt: u64) -> Vpmu {
    let mut vm = Vm::new(rig, Mode::Emulated);
    vm.write(PMC0, u64::MAX);
    vm.write(LVT, lvt);
    let mut vpmu = vm.vcpu.vpmu;
    vpmu.write_msr(&rig.pmu, SELECT0, INSTRUCTIONS | KERNEL | INTERRUPT).unwrap();
    assert!(vpmu.pending_pmi().is_none() && !vpmu.has_pmi_request());
    let at = Interrupted::at(GUEST_IP, Ring::Kernel);
    vpmu.count_emulated(&rig.pmu, at, Emulated::Instruction).unwrap();
    vpmu
}

#[test]
fn asking_for_a_pending_pmi_does_not_take_it() {
    let rig = Rig::new("icelake");
    let (nmi, vector) = (Some(GuestPmi::Nmi), Some(GuestPmi::Vector(0x40)));
    for (lvt, pmi) in [(0x400, nmi), (0x40, vector), (0x1_0400, None), (3, None)] {
        let mut vpmu = halted(&rig, lvt);
        assert_eq!([vpmu.pending_pmi(), vpmu.pending_pmi(), vpmu.take_pmi()], [pmi; 3]);
        assert_eq!((vpmu.pending_pmi(), vpmu.lvt() >> 16), (None, 1));
    }
}

#[test]
fn a_virtual_apic_of_the_hypervisors_gets_each_request_once_whatever_the_entry_here() {
    let rig = Rig::new("icelake");
    for lvt in [0x1_0000, 0x400] {
        let mut vpmu = Vpmu::restore(&rig.pmu, &halted(&rig, lvt).save(&rig.pmu).unwrap()).unwrap();
        let answers = [vpmu.has_pmi_request(), vpmu.take_pmi_request(), vpmu.take_pmi_request()];
        assert_eq!((answers, vpmu.lvt().into()), ([true, true, false], lvt));
    }
}

#[test]
fn a_write_of_a_register_that_holds_nothing_changes_nothing() {
    let rig = Rig::new("graniterapids");
    let mut vpmu = Vpmu::new(crate::ept::offer(&rig));
    vpmu.host_write_msr(&rig.pmu, 0x1500, GUEST_IP).unwrap();
    let (before, own) = (vpmu.save(&rig.pmu), vpmu.host_read_msr(&rig.pmu, 0x345).unwrap());
    for (msr, value) in [(0x391, 1), (0x392, 1), (0x14CF, 32), (STATUS, 1 << 63), (0x345, own)] {
        assert_eq!(vpmu.host_write_msr(&rig.pmu, msr, value), Ok(()), "{msr:#x}");
    }
    // The bits of PEBS format 4 are among those of format 5.
    let refusal = VpmuError::Register { msr: 0x345, fault: GuestFault::Reserved(0x400) };
    assert_eq!(vpmu.host_write_msr(&rig.pmu, 0x345, own & !0x100), Err(refusal));
    assert_eq!(vpmu.save(&rig.pmu), before);
    vpmu.set_lvt(u32::MAX);
    assert_eq!(vpmu.lvt(), 0x1_07FF);
}
