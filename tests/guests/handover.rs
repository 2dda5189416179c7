//! What one side leaves in the processor, and what it costs the other.

use crate::entries::entry_after;
use crate::ept::*;
use crate::vm::*;
use pmu_core::vpmu::Mode;
use pmu_core::{BranchFilter, Event, Ring, TraceConfig, TraceMode};
use pmu_sim::vmx::Step;
use pmu_sim::{Branch, Instruction};
use pmu_tests::{Rig, machine};

const STATUS_SET: u32 = 0x391;

#[test]
fn no_status_bit_that_the_host_has_left_is_taken_for_a_guests() {
    for (preset, of_pebs) in [("graniterapids", 1 << 62), ("pantherlake-p", 1 << 54)] {
        let (rig, config) = (Rig::new(preset), TraceConfig::new(TraceMode::Ring));
        rig.enable_pebs(16 << 10);
        let trace = rig.pmu.new_trace(config, rig.cpu.pin(config.memory_for(16 << 10))).unwrap();
        rig.pmu.start_trace(trace).unwrap();
        rig.pmu.request_freeze(true).unwrap();
        let mut guest = EptVm::new(&rig, Mode::PassThrough);
        guest.start_pebs(0x2000, false);
        guest.start_trace();
        guest.write(SELECT0, BRANCHES);
        guest.vm.vcpu.vpmu.write_msr(&rig.pmu, LBR_CTL, 0x7F_0005).unwrap();
        rig.pmu.measure([Event::BRANCHES], || ()).unwrap();
        rig.cpu.write_msr(STATUS_SET, of_pebs | 3 << 58 | 1 << 55 | 1).unwrap();
        guest.vm.branches(GUEST_IP, 2);
        assert_eq!((guest.read(STATUS), guest.read(PMC0)), (0, 2), "{preset}");
        assert_eq!(guest.vm.last_branches(), [GUEST_IP; 2]);
    }
}

#[test]
fn an_exit_takes_the_guests_status_bits_and_leaves_the_others() {
    let rig = Rig::new("icelake");
    let (metrics, frozen_lbr, uncore) = (1 << 48, 1 << 58, 1 << 61);
    for (writes, taken, shown) in [
        (&[(SELECT0 + 1, BRANCHES)][..], 0, 0),
        (&[(DEBUGCTL, 1)], frozen_lbr, 0),
        (&[(FIXED_CTRL, 2 << 12), (CONTROL, 1 << 35)], 0, 0),
        (&[(FIXED_CTRL, 2 << 12), (CONTROL, 1 << 35 | metrics)], metrics, metrics),
    ] {
        let mut vm = Vm::new(&rig, Mode::Emulated);
        _ = entry_after(&mut vm, writes);
        _ = vm.vcpu.vpmu.enter(&rig.pmu).unwrap();
        let others = metrics | frozen_lbr | uncore | 1;
        rig.cpu.write_msr(STATUS_SET, others | 1 << 59).unwrap();
        vm.vcpu.vpmu.exit(&rig.pmu).unwrap();
        assert_eq!((rig.msr(STATUS) << 1 >> 1, vm.read(STATUS)), (others - taken, shown));
    }
}

#[test]
fn without_the_freeze_in_smm_the_hosts_events_stay_on_the_counters_that_a_guest_leaves() {
    let rig = Rig::with(machine("skylake"), Rig::options().exclude_smm(false));
    // Closing the first leaves the host with the second extra register.
    let [first, hosts] = [8, 4].map(|bits| rig.open(Event::raw(0x01B7).config1(bits).exact()));
    rig.pmu.close(first).unwrap();
    let mut vm = Vm::new(&rig, Mode::Emulated);
    let request = |kind| Instruction::at(GUEST_IP, Ring::User).causing(0x01B7, 1, kind);
    // The manual has 1 + 1 for the host's events. An exit also reads each counter and the status.
    for (writes, cost) in [(&[][..], 2), (&[(0x1A7, 2), (SELECT0, 0x41_01BB)], 4)] {
        _ = entry_after(&mut vm, writes);
        assert_eq!([(); 3].map(|()| rig.accesses(|| entry_after(&mut vm, &[]))), [cost; 3]);
    }
    // Now the guest needs the host's extra register too.
    _ = entry_after(&mut vm, &[(0x1A6, 1), (SELECT0 + 1, 0x41_01B7)]);
    for (kind, times) in [(1, 10), (2, 20), (4, 40)] {
        vm.step(Step::Run(request(kind), times));
        rig.cpu.execute(request(kind));
    }
    assert_eq!([vm.read(PMC0), vm.read(PMC0 + 1), rig.exact(hosts)], [20, 10, 1]);
}

#[test]
fn the_hosts_metrics_and_its_freeze_of_the_lbr_go_on_after_an_exit() {
    let rig = Rig::with(machine("icelake"), Rig::options().exclude_smm(false));
    rig.pmu.enable_lbr().unwrap();
    rig.open(Event::BRANCHES.period(1000).with_branches(BranchFilter::ANY));
    for group in [&[Event::CYCLES][..], &[Event::SLOTS, Event::TOPDOWN_RETIRING]] {
        rig.pmu.open_group(group).unwrap();
        let before = [CONTROL, DEBUGCTL].map(|msr| rig.msr(msr));
        Vm::new(&rig, Mode::Emulated).user(5);
        assert_eq!([CONTROL, DEBUGCTL].map(|msr| rig.msr(msr)), before);
    }
}

#[test]
fn a_legacy_freeze_for_the_hosts_pmi_is_not_taken_for_a_debug_exception() {
    for (preset, debugctl, branches, has_exception, left) in [
        ("haswell", FREEZE_LBRS | 3, 150, false, FREEZE_LBRS | 3),
        ("haswell", FREEZE_LBRS | 1, 50, true, FREEZE_LBRS),
        ("haswell", 1, 100, true, 0),
        ("skylake", FREEZE_LBRS | 1, 100, true, FREEZE_LBRS),
    ] {
        let rig = Rig::new(preset).skid(if has_exception { 1000 } else { 0 });
        let mut vm = Vm::new(&rig, Mode::Emulated);
        vm.write(DEBUGCTL, debugctl);
        if has_exception {
            _ = entry_after(&mut vm, &[(PMC0, 100u64.wrapping_neg()), (SELECT0, BRANCHES)]);
        } else {
            rig.open(Event::INSTRUCTIONS.user_only().guests_only().period(100));
        }
        let jump = Instruction::at(GUEST_IP, Ring::User).branch(Branch::Taken, GUEST_IP);
        vm.vcpu.guest.push(Step::Run(jump, branches));
        vm.step(if has_exception { Step::DebugException } else { Step::Run(jump, 0) });
        assert_eq!(vm.read(DEBUGCTL), left, "{preset}, {debugctl:#x}");
    }
}
