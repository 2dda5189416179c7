//! A guest's last branch records.

use crate::vm::*;
use pmu_core::vpmu::Mode;
use pmu_core::{BranchFilter, Event, Ring};
use pmu_sim::vmx::Step;
use pmu_sim::{Branch, Instruction, Moment, Simulator, Surprise};
use pmu_tests::Rig;

#[test]
fn nobody_sees_the_branches_of_another() {
    for host_records in [false, true] {
        for (rig, mode) in rigs() {
            rig.pmu.record_branches(Some(BranchFilter::ANY)).unwrap();
            rig.branches(40);
            rig.pmu.record_branches(host_records.then_some(BranchFilter::ANY)).unwrap();
            let mut vms = [0x1000, 0x2000].map(|ip| (Vm::new(&rig, mode), ip));
            for round in 1..=3 {
                for (vm, ip) in &mut vms {
                    vm.start_lbr();
                    vm.branches(*ip, 2);
                    rig.branches(5);
                    assert_eq!(vm.last_branches(), vec![*ip; 2 * round]);
                    vm.vcpu.vpmu.unload(&rig.pmu).unwrap();
                }
            }
            rig.branches(1);
            let hosts = rig.pmu.snapshot_branches().map(|it| it.entries().to_vec());
            let sources = hosts.map(|entries| Vec::from_iter(entries.iter().map(|it| it.from)));
            assert_eq!(sources, host_records.then(|| vec![Simulator::USER_IP]));
        }
    }
}

#[test]
fn a_pmi_freezes_a_guests_branches_before_the_skid() {
    for (rig, mode) in rigs() {
        let rig = rig.skid(5);
        let mut vm = Vm::new(&rig, mode);
        vm.start_lbr();
        vm.arm(BRANCHES, 100);
        let jump = Instruction::at(0x1000, Ring::User).branch(Branch::Jump, 0x1000);
        vm.vcpu.guest.push(Step::Run(jump, 100));
        vm.branches(0x2000, 100);
        assert!(matches!(vm.last_branches()[..], [0x1000, .., 0x1000]));
    }
}

#[test]
fn branches_that_somebody_else_has_overwritten_are_emptied_and_reported() {
    for (rig, mode) in rigs() {
        let mut vm = Vm::new(&rig, mode);
        vm.start_lbr();
        vm.branches(GUEST_IP, 3);
        vm.vcpu.vpmu.unload(&rig.pmu).unwrap();
        vm.branches(GUEST_IP, 3);
        rig.pmu.record_branches(Some(BranchFilter::ANY)).unwrap();
        rig.branches(40);
        rig.pmu.record_branches(None).unwrap();
        assert_eq!(vm.last_branches(), []);
        assert_eq!(vm.vcpu.vpmu.totals().lost_branch_records, 1);
    }
}

#[test]
fn a_kernel_address_in_format_4_is_written_back_without_a_fault() {
    let rig = Rig::new("haswell");
    let [mut vm, mut other] = [(); 2].map(|()| Vm::new(&rig, Mode::PassThrough));
    vm.start_lbr();
    vm.branches(Simulator::KERNEL_IP, 1);
    vm.vcpu.vpmu.unload(&rig.pmu).unwrap();
    other.start_lbr();
    let address = |from: &u64| from << 3;
    assert!(vm.last_branches().iter().map(address).eq([address(&Simulator::KERNEL_IP)]));
    assert_eq!(rig.cpu.truth().faults, 0);
}

#[test]
fn a_policy_without_lbr_has_none_of_its_registers() {
    for (rig, mode) in rigs() {
        let mut vm = Vm::with(&rig, rig.pmu.guest_policy(mode).unwrap().without_lbr());
        assert!([0x1C9, 0x680, LBR_CTL, 0x1500].iter().all(|msr| vm.faults(Step::Rdmsr(*msr))));
        vm.write(DEBUGCTL, 1);
        assert_eq!((vm.read(DEBUGCTL), vm.read(0x345) & 0x3F), (0, 0));
    }
}

#[test]
fn a_pmi_of_the_hosts_that_lands_in_an_entry_or_exit_shows_it_none_of_a_guests_branches() {
    let mut samples = 0;
    for access in 0..400 {
        let rig = Rig::new("icelake").skid(u32::MAX);
        let mut vm = Vm::new(&rig, Mode::Emulated);
        vm.start_lbr();
        vm.branches(GUEST_IP, 40);
        // Saved, they are loaded again at the next entry.
        vm.vcpu.vpmu.unload(&rig.pmu).unwrap();
        rig.open(Event::BRANCHES.period(100).with_branches(BranchFilter::ANY));
        rig.branches(100);
        rig.cpu.surprise(Surprise::PmiArrives, Moment::AfterAccesses(access));
        vm.branches(GUEST_IP, 40);
        for (_, details) in rig.detailed() {
            assert!(details.branches().all(|it| it.from != GUEST_IP), "at access {access}");
            samples += 1;
        }
    }
    assert!(samples > 100, "{samples}");
}
