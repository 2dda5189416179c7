//! PEBS and Intel PT write memory, and must not do so across the boundary.

use crate::vm::*;
use pmu_core::{Event, Precision, Refusal, TraceConfig, TraceMode};
use pmu_sim::Hostility;
use pmu_sim::vmx::Step;
use pmu_tests::Rig;

#[test]
fn a_late_record_of_the_hosts_is_written_before_the_entry() {
    for (rig, mode) in rigs() {
        rig.cpu.set_hostility(Hostility::default().late_records());
        rig.enable_pebs(64 << 10);
        let mut vm = Vm::new(&rig, mode);
        let id = rig.open(Event::BRANCHES.user_only().period(200).precise(Precision::Record));
        for _ in 0..5 {
            rig.branches(200);
            vm.branches(GUEST_IP, 1000);
        }
        assert_eq!(rig.cpu.take_warnings(), []);
        assert_eq!((rig.raw(id), rig.detailed().len()), (1000, 5));
    }
}

#[test]
fn the_hosts_trace_pauses_while_a_guest_runs() {
    for mode in MODES {
        let rig = Rig::new("icelake");
        let config = TraceConfig::new(TraceMode::UntilFull);
        let trace = rig.pmu.new_trace(config, rig.cpu.pin(config.memory_for(1 << 16))).unwrap();
        rig.pmu.start_trace(trace).unwrap();
        let written = || rig.pmu.with_trace(|trace| trace.positions().end).unwrap();
        Vm::new(&rig, mode).branches(GUEST_IP, 60_000);
        let after_guest = written();
        rig.branches(60_000);
        assert!(after_guest < 1000 && written() > 5000, "{after_guest}, then {}", written());
        assert_eq!(rig.cpu.take_warnings(), []);
    }
}

#[test]
fn a_guest_cannot_aim_a_recorder_at_the_hosts_memory() {
    for (rig, mode) in rigs() {
        let memory = rig.cpu.pin(4096);
        let (linear, physical) = (memory.linear(), memory.physical().0);
        let mut vm = Vm::new(&rig, mode);
        vm.write(SELECT0, BRANCHES);
        let store = [(0x600, linear), (0x3F1, 1), (DEBUGCTL, 0xC0)];
        for (msr, value) in store.into_iter().chain([(0x560, physical), (0x570, 0x200D)]) {
            assert!(vm.faults(Step::Wrmsr(msr, value)), "{msr:#x}");
        }
    }
}

#[test]
fn the_hosts_samples_of_a_guest_are_never_precise() {
    let rig = Rig::new("icelake");
    rig.enable_pebs(64 << 10);
    let event = Event::BRANCHES.with_guests().period(1000);
    assert_eq!(rig.refusal(event.precise(Precision::Record)), Refusal::NotInGuests);
    rig.open(event.precise(Precision::IfPossible));
    Vm::new(&rig, MODES[0]).branches(GUEST_IP, 3000);
    assert_eq!((rig.samples().len(), rig.cpu.truth().records), (3, 0));
}
