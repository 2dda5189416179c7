//! Output that the processor rejects, and processors that cannot trace in VMX operation.

use crate::bench::*;
use crate::program::Program;
use pmu_core::TraceMode::{Ring, Stream, UntilFull};
use pmu_core::vpmu::{Mode, Vpmu};
use pmu_core::{Error, NoTrace, PhysicalAddress, PinnedMemory, TraceConfig, TraceStatus};
use pmu_sim::{Moment, Surprise};
use pmu_tests::Rig;

const RTIT_CTL: u32 = 0x570;
const ERROR: u64 = 1 << 4;

#[test]
fn a_start_fails_with_the_status_if_the_processor_rejects_the_output() {
    for ((name, machine), mode) in machines().flat_map(|it| [(it.clone(), UntilFull), (it, Ring)]) {
        let rig = Rig::on(machine);
        let words = pmu_tests::contents(&rig.cpu.pin(64 * KIB));
        // SAFETY: the address is wrong on purpose. The simulator has no memory there to write.
        let memory = unsafe { PinnedMemory::new(words, PhysicalAddress(0xFEE0_0000)) };
        let trace = rig.pmu.new_trace(TraceConfig::new(mode), memory).unwrap();
        let failed = rig.pmu.start_trace(trace).unwrap_err();
        let why = cause(failed.error);
        assert!(matches!(why, NoTrace::OutputError { status } if status & ERROR != 0), "{name}");
        assert!(why.to_string().contains("physical address"));
        assert_eq!((rig.msr(RTIT_CTL) & 1, failed.value.failure()), (0, Some(why)));
        assert_eq!(rig.pmu.with_trace(|_| ()), Err(Error::NoTrace(NoTrace::NotOn)));
        assert_eq!(rig.pmu.start_trace(failed.value).unwrap_err(), Error::NoTrace(why));
        rig.cpu.take_warnings();

        let mut program = Program::user(1);
        rig.start(TraceConfig::new(UntilFull).user_only(), 16 * KIB);
        program.run(&rig.cpu, 500);
        assert_exact(&decode(&rig.stop(), &[&program]), &program.ran, name);
    }
}

#[test]
fn a_later_failure_keeps_its_status() {
    let rig = Rig::new("icelake");
    rig.start(TraceConfig::new(Ring), 16 * KIB);
    rig.cpu.surprise(Surprise::TraceError, Moment::AfterInstructions(20));
    rig.user(100);
    let failure = rig.stop().failure();
    assert!(matches!(failure, Some(NoTrace::OutputError { status }) if status & ERROR != 0));
}

#[test]
fn vmxon_ends_a_trace_on_broadwell_and_nothing_faults_afterwards() {
    let operations: [fn(&Rig); 3] = [
        |_| (),
        |rig| rig.pmu.suspend().unwrap(),
        |rig| {
            let mut vpmu = Vpmu::new(rig.pmu.guest_policy(Mode::Emulated).unwrap());
            for _ in 0..3 {
                _ = vpmu.enter(&rig.pmu).unwrap();
                vpmu.exit(&rig.pmu).unwrap();
            }
        },
    ];
    for operation in operations {
        let (rig, mut program) = (Rig::new("broadwell"), Program::user(2));
        rig.start(TraceConfig::new(UntilFull).user_only(), 16 * KIB);
        program.run(&rig.cpu, 500);
        let traced = program.ran.clone();
        rig.cpu.vmxon();
        program.run(&rig.cpu, 500);
        operation(&rig);
        let trace = rig.stop();
        assert_eq!((trace.status(), trace.losses()), (TraceStatus::InVmxOperation, 1));
        assert_exact(&decode(&trace, &[&program]), &traced, "before VMXON");
        assert_eq!(rig.cpu.truth().faults, 0);
    }
}

#[test]
fn a_stream_goes_on_after_vmxoff_and_shows_the_gap() {
    for (preset, losses) in [("broadwell", 1), ("skylake", 0)] {
        let (rig, mut program) = (Rig::new(preset), Program::user(3));
        let mut stream = rig.start_stream(TraceConfig::new(Stream).user_only(), 64 * KIB);
        program.run(&rig.cpu, 500);
        rig.cpu.vmxon();
        program.run(&rig.cpu, 500);
        assert_eq!(rig.pmu.with_trace(|trace| trace.losses()), Ok(losses));
        rig.cpu.vmxoff();
        rig.pmu.with_trace(|_| ()).unwrap();
        program.run(&rig.cpu, 500);
        assert_eq!(rig.stop().status(), TraceStatus::Live);
        stream.drain();
        assert_eq!(stream.losses.len() as u64, losses);
    }
}

#[test]
fn a_trace_goes_on_if_the_one_that_should_replace_it_is_rejected() {
    let (rig, mut program) = (Rig::new("icelake"), Program::user(4));
    rig.start(TraceConfig::new(UntilFull).user_only(), 16 * KIB);
    let words = pmu_tests::contents(&rig.cpu.pin(16 * KIB));
    // SAFETY: the address is wrong on purpose. The simulator has no memory there to write.
    let memory = unsafe { PinnedMemory::new(words, PhysicalAddress(0xFEE0_0000)) };
    let mut bad = rig.pmu.new_trace(TraceConfig::new(Ring), memory).ok();
    assert!(matches!(
        rig.pmu.swap_trace(&mut bad).map_err(cause),
        Err(NoTrace::OutputError { .. })
    ));
    rig.cpu.take_warnings();
    program.run(&rig.cpu, 200);
    assert_exact(&decode(&rig.stop(), &[&program]), &program.ran, "the one that stays");
}

#[test]
fn a_trace_starts_neither_in_broadwells_vmx_operation_nor_before_a_resume() {
    let rig = Rig::new("broadwell");
    let trace = rig.try_trace(TraceConfig::new(Ring), 4 * KIB).unwrap();
    rig.cpu.vmxon();
    let refused = rig.pmu.start_trace(trace).unwrap_err();
    assert_eq!((cause(refused.error), refused.value.positions()), (NoTrace::Rejected, 0..0));
    rig.cpu.vmxoff();
    rig.pmu.suspend().unwrap();
    rig.pmu.start_trace(refused.value).unwrap();
    assert_eq!(rig.msr(RTIT_CTL) & 1, 0);
    rig.pmu.resume().unwrap();
    assert_eq!(rig.msr(RTIT_CTL) & 1, 1);
}
