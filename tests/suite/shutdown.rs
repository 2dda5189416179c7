//! Giving things back: memory after a failure, and the PMU at a shutdown.

use pmu_core::{BranchFilter, CountingPmu, Error, Event, NoPebs, Options, PebsMemory, Pmi, Pmu};
use pmu_core::{PinnedMemory, Precision, Profiler, ProfilerConfig, Refusal, Ring, TraceConfig};
use pmu_core::{TraceMode, Vpmu};
use pmu_sim::Simulator;
use pmu_tests::{Rig, WORKING_PRESETS, machine};
use std::sync::Arc;

const PRECISE: Event = Event::BRANCHES.period(200).precise(Precision::Record);

/// Every register of the PMU but the LBR's entries, with the LVT entry and CR4.PCE.
fn registers(cpu: &Simulator) -> Vec<(u32, Option<u64>)> {
    let is_entry = |msr: &u32| matches!(msr, ..0xC1 | 0x1C9 | 0x680..=0x1300 | 0x1500..0x1900);
    let msrs = Vpmu::msrs().filter(|msr| !is_entry(msr)).chain([0x834]);
    let pce = (0, cpu.read_pmc(0, Ring::User).ok());
    msrs.map(|msr| (msr, cpu.read_msr(msr).ok())).chain([pce]).collect()
}

fn extent(memory: &PinnedMemory) -> (u64, usize) {
    // SAFETY: nothing is written.
    (memory.physical().0, size_of_val(unsafe { memory.words() }))
}

#[test]
fn a_shutdown_leaves_every_register_as_it_was_found() {
    for preset in WORKING_PRESETS {
        let cpu = Simulator::new(machine(preset).with_boot_write(0x187, 0x1_00C4));
        let pmu = Arc::new(Pmu::<_, 8, 64>::new());
        cpu.connect(&pmu, |pmu, interrupt| _ = pmu.handle_pmi(interrupt.state));
        let found = registers(&cpu);
        pmu.init(cpu.clone(), Options::new().pmi(Pmi::Nmi)).unwrap();
        for _ in 0..2 {
            let has_pebs = pmu.enable_pebs(cpu.pin(64 << 10)).is_ok();
            let config = TraceConfig::new(TraceMode::Ring).user_only();
            let trace = pmu.new_trace(config, cpu.pin(config.memory_for(1 << 14)));
            let has_trace = trace.is_ok_and(|trace| pmu.start_trace(trace).is_ok());
            _ = (pmu.record_branches(Some(BranchFilter::ANY)), pmu.request_freeze(true));
            _ = (
                pmu.open(PRECISE),
                pmu.open(Event::raw(0x01B7).config1(1)),
                pmu.allow_user_rdpmc(true),
            );
            let id = pmu.open(Event::INSTRUCTIONS.user_only().period(1000)).unwrap();
            cpu.run(2500, Ring::User);
            assert_ne!(registers(&cpu), found);

            let released = pmu.shut_down().unwrap();
            assert_eq!(
                (released.pebs_memory.is_some(), released.trace.is_some()),
                (has_pebs, has_trace)
            );
            let changed: Vec<_> =
                registers(&cpu).into_iter().zip(&found).filter(|(a, b)| a != *b).collect();
            // Firmware's own counters have gone on counting.
            assert!(
                changed.is_empty() || preset == "firmware-owned" && changed.len() <= 3,
                "{preset}: {changed:x?}"
            );
            assert_eq!(pmu.drain().filter(|sample| sample.event == id).count(), 2);
            assert_eq!(
                (pmu.open(Event::CYCLES), pmu.read(id)),
                (Err(Error::NotInitialised), Err(Error::NotOpen))
            );
            pmu.restart().unwrap();
        }
        assert_eq!((pmu.restart(), cpu.take_warnings()), (Err(Error::AlreadyInitialised), vec![]));
    }
}

#[test]
fn the_small_driver_leaves_every_register_as_it_was_found() {
    let cpu = Simulator::new(machine("icelake"));
    let found = registers(&cpu);
    let mut pmu = CountingPmu::new(cpu.clone(), &Options::new()).unwrap();
    pmu.measure([Event::CYCLES, Event::BRANCHES], || cpu.run(100, Ring::User)).unwrap();
    assert_ne!(registers(&cpu), found);
    assert_eq!(registers(&pmu.shut_down()), found);
}

#[test]
fn pebs_goes_off_once_its_events_are_closed_and_its_memory_serves_again() {
    let rig = Rig::new("icelake");
    let mut memory = rig.cpu.pin(64 << 10);
    let given = extent(&memory);
    for _ in 0..2 {
        rig.pmu.enable_pebs(memory).unwrap();
        let id = rig.open(PRECISE);
        rig.branches(450);
        assert_eq!(rig.pmu.disable_pebs().unwrap_err(), Error::NoPebs(NoPebs::EventsAreOpen));
        assert_eq!(rig.pmu.close(id).unwrap().samples.kept, 2);
        let Ok(PebsMemory::Pinned(returned)) = rig.pmu.disable_pebs() else { panic!("no memory") };
        assert_eq!(
            (extent(&returned), rig.msr(0x600), rig.refusal(PRECISE)),
            (given, 0, Refusal::NeedsPebs)
        );
        memory = returned;
    }
    assert_eq!(rig.pmu.disable_pebs().unwrap_err(), Error::NoPebs(NoPebs::NotOn));
}

#[test]
fn memory_comes_back_with_the_error() {
    let (rig, idle) = (Rig::new("kvm-v2"), Pmu::<Simulator>::new());
    let (memory, config) = (rig.cpu.pin(64 << 10), TraceConfig::new(TraceMode::Ring));
    let given = extent(&memory);
    let memory = rig.pmu.new_trace(config, memory).unwrap_err().value;
    let memory = idle.new_trace(config, memory).unwrap_err().value;
    let PebsMemory::Pinned(memory) = rig.pmu.enable_pebs(memory).unwrap_err().value else {
        panic!("no memory")
    };
    assert_eq!(extent(&memory), given);

    let rig = Rig::new("icelake");
    let new_trace = || rig.pmu.new_trace(config, rig.cpu.pin(64 << 10)).unwrap();
    rig.pmu.start_trace(new_trace()).unwrap();
    let refused = rig.pmu.start_trace(new_trace()).unwrap_err().value;
    assert_eq!(extent(&refused.into_memory(None).unwrap()).1, 64 << 10);
}

#[test]
fn the_profiler_gives_all_its_memory_back_whatever_became_of_it() {
    const REFUSED: &[Event] = &[PRECISE, Event::raw(1 << 60)];
    let cases = [
        ("icelake", &[PRECISE][..]),
        ("icelake", REFUSED),
        ("nehalem", &[PRECISE]),
        ("qemu-tcg", &[PRECISE]),
    ];
    for (preset, events) in cases {
        let (cpu, profiler) =
            (Simulator::new(machine(preset)), Arc::new(Profiler::<_, 1, 64>::new()));
        cpu.connect(&profiler, |profiler, interrupt| _ = profiler.handle_pmi(0, interrupt.state));
        let memory = cpu.pin(256 << 10);
        let given = extent(&memory);
        let config = ProfilerConfig::new().events(events).flight_recorder(true);
        assert_eq!(
            profiler.start(0, cpu.clone(), &config, Some(memory)).is_err(),
            events.len() == 2
        );
        assert_eq!(profiler.shut_down(0).unwrap().as_ref().map(extent), Some(given), "{preset}");
    }
}

#[test]
fn reclaimed_counters_come_back_stopped_and_all_else_as_it_was() {
    // A register, its value at the start, and at the end.
    let registers = [
        (0x187, 0x53_00C4, 0x13_00C4),
        (0x4C2, 0x12_3456_789A, 0x12_3456_789A),
        (0x30B, 0x98_7654_3210, 0x98_7654_3210),
        (0x38D, 0xB9A, 0x888),
        (0x1A7, 5, 5),
        (0x10F, 1, 1),
        (0x1C8, 0x55, 0x55),
        (0x1D9, 0x1802, 0x1802),
        (0x572, 0x5000, 0x5000),
        (0x583, 0x7000, 0x7000),
        (0x560, 0x9000, 0x9000),
        (0x570, 0x2008, 0x2008),
    ];
    let left = registers.iter().fold(machine("skylake"), |all, it| all.with_boot_write(it.0, it.1));
    let rig = Rig::with(left, Rig::options().reclaim_counters(true));
    let off_core = [1, 2].map(|filter| Event::raw(0x01B7).config1(filter));
    rig.pmu
        .open_group(&[off_core, [Event::BRANCHES; 2], [Event::REF_CYCLES, Event::CYCLES]].concat())
        .unwrap();
    let config = TraceConfig::new(TraceMode::Ring).cr3(0x1000).only_in(1..=2).only_in(3..=4);
    rig.pmu.start_trace(rig.pmu.new_trace(config, rig.cpu.pin(64 << 10)).unwrap()).unwrap();
    rig.pmu.stop_trace().unwrap();
    rig.pmu.record_branches(Some(BranchFilter::CALL)).unwrap();
    rig.pmu.shut_down().unwrap();
    assert_eq!(registers.map(|it| rig.msr(it.0)), registers.map(|it| it.2));
}
