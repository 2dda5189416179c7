//! Mistakes that safe code can make, and what the driver answers.

use pmu_core::{DebugStore, Details, Error, Event, Interrupted, NoPebs, Options, Precision};
use pmu_core::{Profiler, ProfilerConfig, Refusal, Ring, SampleFlags, TraceConfig, TraceMode};
use pmu_sim::Simulator;
use pmu_tests::{Rig, machine};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

#[test]
fn a_debug_store_serves_only_the_first_cpu_that_is_given_it() {
    let (first, second) = (Rig::new("icelake"), Rig::new("icelake"));
    let memory = first.cpu.pin(1 << 16);
    pmu_tests::contents(&memory).iter().for_each(|word| word.store(u64::MAX, Relaxed));
    let store = DebugStore::from(memory);
    first.pmu.enable_pebs(store).unwrap();
    let id = first.open(Event::INSTRUCTIONS.user_only().period(1000).precise(Precision::Record));
    first.cpu.run(5500, Ring::User);
    assert_eq!(second.pmu.enable_pebs(store).unwrap_err(), Error::NoPebs(NoPebs::StoreInUse));
    assert_eq!(first.pmu.close(id).unwrap().samples.kept, 5);
}

#[test]
fn sampling_with_no_ring_is_refused_unless_a_callback_takes_the_samples() {
    static CALLS: AtomicU32 = AtomicU32::new(0);
    let rig = Rig::<0>::sized(machine("skylake"), Rig::options());
    let event = Event::INSTRUCTIONS.user_only().period(1000);
    assert_eq!(rig.refusal(event), Refusal::NeedsRing);
    rig.open(event.on_overflow(&|_| _ = CALLS.fetch_add(1, Relaxed)));
    rig.cpu.run(3500, Ring::User);
    assert_eq!((CALLS.load(Relaxed), rig.pmu.self_test()), (3, Ok(())));
}

#[test]
fn a_conflict_names_raw_rivals_by_their_whole_config() {
    let rig = Rig::new("skylake");
    let in_transactions = Event::raw(0x1_0000_00C4);
    rig.pmu.open_group(&[in_transactions; 4]).unwrap();
    let Err(Error::Conflict(conflict)) = rig.pmu.open(Event::BRANCHES) else { panic!() };
    assert_eq!(Vec::from_iter(conflict.rivals().map(|it| it.to_string())), ["r1000000c4"; 4]);
}

#[test]
fn a_profiler_can_be_started_again_after_its_events_were_refused() {
    const PRECISE: Event = Event::INSTRUCTIONS.user_only().period(1000).precise(Precision::Record);
    static REFUSED: [Event; 2] = [PRECISE, Event::SLOTS];
    let cpu = Simulator::new(machine("skylake"));
    let profiler = Arc::new(Profiler::<_, 1, 64>::new());
    cpu.connect(&profiler, |profiler, interrupt| _ = profiler.handle_pmi(0, interrupt.state));
    let start = |events| {
        let config = ProfilerConfig::new().events(events);
        profiler.start(0, cpu.clone(), &config, Some(cpu.pin(1 << 16)))
    };
    assert!(matches!(start(&REFUSED), Err(Error::Refused { .. })));
    assert_eq!(start(&REFUSED[..1]).unwrap().why_timer, None);
    assert_eq!(start(&REFUSED[..1]), Err(Error::AlreadyInitialised));
    cpu.run(3500, Ring::User);
    profiler.stop(0).unwrap();
    assert_eq!(profiler.driver(0).unwrap().drain().count(), 3);
}

#[test]
fn a_timer_sample_of_a_guest_is_marked_and_not_unwound() {
    let profiler = Profiler::<_, 1, 64>::new();
    let config = ProfilerConfig::new().stacks(&|_, frame| _ = frame(0x5678));
    profiler.start(0, Simulator::new(machine("no-pmu")), &config, None).unwrap();
    let sample_of = |state| {
        profiler.tick(0, state);
        let mut details = Details::new();
        let sample = profiler.driver(0).unwrap().next_sample(&mut details).unwrap();
        (sample.flags, details.stack().to_vec())
    };
    let state = Interrupted::at(0x1234, Ring::Kernel);
    assert_eq!(sample_of(state), (SampleFlags::empty(), vec![0x5678]));
    assert_eq!(
        sample_of(state.in_guest()),
        (SampleFlags::GUEST | SampleFlags::STACK_CUT_SHORT, vec![])
    );
}

#[test]
fn a_stream_that_is_slipped_in_does_not_run_without_a_pmi() {
    let rig = Rig::with(machine("icelake"), Options::new());
    let new = |mode| rig.pmu.new_trace(TraceConfig::new(mode), rig.cpu.pin(1 << 16)).unwrap();
    let mut stream = new(TraceMode::Stream);
    rig.pmu.start_trace(new(TraceMode::Ring)).unwrap();
    rig.pmu.with_trace(|trace| std::mem::swap(trace, &mut stream)).unwrap();
    rig.cpu.run(100, Ring::User);
    assert_eq!(rig.pmu.stop_trace().unwrap().positions(), 0..0);
}

#[test]
fn a_trace_gives_its_memory_back_once_nobody_can_read_it() {
    let rig = Rig::new("icelake");
    let new = |memory| rig.pmu.new_trace(TraceConfig::new(TraceMode::Stream), memory).unwrap();
    let memory = rig.cpu.pin(1 << 16);
    let place = memory.physical();
    let mut trace = new(new(memory).into_memory(None).unwrap());
    let reader = trace.take_reader();
    let memory = trace.into_memory(reader).unwrap();
    assert_eq!(memory.physical(), place);

    let (mut read, mut other) = (new(memory), new(rig.cpu.pin(1 << 16)));
    let readers = (read.take_reader(), other.take_reader());
    assert!(read.into_memory(readers.1).is_none() && other.into_memory(None).is_none());
}

#[test]
fn a_setting_that_is_turned_off_leaves_no_trace() {
    let plain = TraceConfig::new(TraceMode::Ring);
    assert_eq!(plain.ptwrite_ip(true).ptwrite(false), plain);
    assert_eq!(plain.ptwrite_ip(true).ptwrite_ip(false), plain.ptwrite(true));
    assert_ne!(plain.ptwrite_ip(true), plain.ptwrite(true));
}

#[test]
fn flags_show_their_names() {
    assert_eq!(format!("{:?}", pmu_core::BranchFilter::ANY_CALL), "{INDIRECT_CALL, CALL}");
}

#[test]
fn a_task_is_not_taken_for_the_one_that_runs_here() {
    let (rig, elsewhere) = (Rig::new("icelake"), Rig::new("icelake"));
    let [mut here, mut twin, mut there] = [1, 1, 2].map(pmu_core::Task::<4>::new);
    rig.pmu.switch(None, Some(&mut here)).unwrap();
    elsewhere.pmu.switch(None, Some(&mut there)).unwrap();
    assert_eq!(rig.pmu.switch(Some(&mut twin), None), Err(Error::WrongTask));
    assert_eq!(rig.pmu.switch(Some(&mut there), None), Err(Error::WrongTask));
    assert_eq!(rig.pmu.switch(Some(&mut here), Some(&mut there)), Err(Error::WrongTask));
    assert_eq!(rig.pmu.open_for(&mut there, &[Event::CYCLES]), Err(Error::WrongTask));
}

#[test]
fn calls_with_nothing_to_do_touch_no_register_and_samples_that_cannot_be_had_are_refused() {
    let rig = Rig::new("icelake");
    rig.open(Event::CYCLES);
    assert_eq!(
        rig.accesses(|| (rig.pmu.resume().unwrap(), rig.pmu.measure([], || ()).unwrap())),
        0
    );
    rig.pmu.new_trace(TraceConfig::new(TraceMode::Ring), rig.cpu.pin(1 << 16)).unwrap();
    let (event, most) = (Event::CYCLES.period(1000), pmu_core::Sample::MAX_TRACE_BYTES as u16);
    assert!(matches!(rig.refusal(event.frequency(0)), Refusal::FrequencyOutOfRange(_)));
    assert_eq!(rig.refusal(event.with_trace(8).with_guests()), Refusal::NotInGuests);
    assert_eq!(rig.refusal(event.with_trace(most + 1)), Refusal::NeedsTrace);
    rig.open(event.with_trace(most));
}
