//! Until full, as a ring, and as a stream.

use crate::bench::*;
use crate::libipt::{Judge, assert_same_path};
use crate::program::Program;
use pmu_core::TraceMode::{Ring, Stream, UntilFull};
use pmu_core::{PhysicalAddress, PinnedMemory, TraceConfig, TraceStatus};
use pmu_pt::{EventKind, Gap};
use pmu_sim::{Hostility, Instruction, Moment, Simulator, Surprise};
use pmu_tests::Rig;

#[test]
fn a_stopped_trace_has_every_last_branch() {
    for ((name, machine), mode) in
        machines().flat_map(|it| [UntilFull, Ring, Stream].map(|mode| (it.clone(), mode)))
    {
        let (rig, mut program) = (Rig::on(machine), Program::user(1));
        rig.start(TraceConfig::new(mode), 64 * KIB);
        program.run(&rig.cpu, 3000);
        let trace = rig.stop();
        assert_exact(&decode(&trace, &[&program]), &program.ran, (name, mode));
        assert_eq!((trace.status(), trace.losses()), (TraceStatus::Live, 0));
    }
}

#[test]
fn a_copy_into_a_larger_buffer_ends_with_the_trace() {
    let rig = Rig::new("skylake");
    rig.start(TraceConfig::new(UntilFull), 64 * KIB);
    Program::user(1).run(&rig.cpu, 3000);
    let (trace, mut buffer) = (rig.stop(), vec![0xEE; 64 * KIB]);
    let length = trace.bytes().copy_to(&mut buffer);
    assert!(trace.bytes().eq(buffer[..length].iter().copied()));
    assert!(buffer[length..].iter().all(|&byte| byte == 0xEE));
}

#[test]
fn a_full_buffer_keeps_the_start_and_is_never_overwritten() {
    for (name, machine) in machines() {
        let (rig, mut program) = (Rig::on(machine), Program::user(2));
        rig.start(TraceConfig::new(UntilFull), 8 * KIB);
        for _ in 0..6 {
            program.run(&rig.cpu, 8000);
            rig.pmu.with_trace(|_| ()).unwrap();
        }
        let trace = rig.stop();
        assert_eq!(
            (trace.status(), trace.losses(), trace.positions()),
            (TraceStatus::Full, 1, 0..8192)
        );
        let listing = decode(&trace, &[&program]);
        assert!(listing.addresses.len() > 10_000);
        assert_exact(&listing, &program.ran[..listing.addresses.len()], name);
    }
}

#[test]
fn a_snapshot_of_a_ring_ends_with_the_last_instruction_after_any_number_of_laps() {
    for ((name, machine), size) in
        machines().flat_map(|it| [4, 12, 16].map(|size| (it.clone(), size * KIB)))
    {
        let (rig, mut program) = (Rig::on(machine), Program::user(3));
        rig.start(TraceConfig::new(Ring).user_only(), size);
        for instructions in [0, 100, 9000, 1, 25_000, 70_000, 3] {
            program.run(&rig.cpu, instructions);
            let listing = rig.pmu.with_trace(|trace| decode(trace, &[&program])).unwrap();
            assert_ends(&listing, &program.ran, size / 2, (name, size, instructions));
        }
        assert_eq!(rig.cpu.truth().pmis, 0);
    }
}

#[test]
fn a_ring_that_has_wrapped_before_its_first_pause_is_whole() {
    for (name, machine) in machines() {
        let (rig, mut program) = (Rig::on(machine), Program::user(3));
        rig.start(TraceConfig::new(Ring), 8 * KIB);
        program.run(&rig.cpu, 30_000);
        let trace = rig.stop();
        assert_eq!(trace.bytes().len(), 8 * KIB);
        assert_ends(&decode(&trace, &[&program]), &program.ran, 7000, name);
    }
}

#[test]
fn a_ring_that_stops_just_short_of_a_lap_keeps_its_last_bytes() {
    let config = TraceConfig::new(Ring).branches(false).ptwrite(true).tsc(false);
    let write = Instruction::at(Simulator::USER_IP, pmu_core::Ring::User);
    for (short, long) in (0..5).flat_map(|short| (400..410).map(move |long| (short, long))) {
        let rig = Rig::new("sapphirerapids");
        rig.start(config, 4 * KIB);
        rig.cpu.repeat(write.ptwrite(0), 100);
        rig.pmu.with_trace(|_| ()).unwrap();
        rig.cpu.repeat(write.ptwrite_32(0), short);
        rig.cpu.repeat(write.ptwrite(0), long);
        rig.cpu.execute(write.ptwrite(0xFF02_0000_0000_0000));
        let bytes = Vec::from_iter(rig.stop().bytes());
        assert!(bytes.ends_with(&[0x02, 0x32, 0, 0, 0, 0, 0, 0, 0x02, 0xFF]), "{short}, {long}");
    }
}

#[test]
fn a_ring_is_a_single_range_only_while_it_is_small_or_on_request() {
    let (rig, mut program) = (Rig::new("alderlake-p"), Program::user(4));
    let has_table = |config, size| rig.try_trace(config, size).unwrap().control() >> 8 & 1 == 1;
    assert_eq!([4, 8].map(|size| has_table(TraceConfig::new(Ring), size * KIB)), [false, true]);
    let page_and_a_half =
        rig.pmu.new_trace(TraceConfig::new(Ring).code_log(2 * KIB), rig.cpu.pin(12 * KIB));
    assert_eq!(page_and_a_half.unwrap().control() >> 8 & 1, 0);

    let rig = Rig::new("skylake");
    rig.start(TraceConfig::new(Ring).single_range(), 16 * KIB);
    program.run(&rig.cpu, 80_000);
    let trace = rig.stop();
    assert_eq!((trace.control() >> 8 & 1, trace.capacity()), (0, 16 << 10));
    assert_ends(&decode(&trace, &[&program]), &program.ran, 20_000, "one range");
}

#[test]
fn a_stream_whose_reader_keeps_up_loses_nothing_to_skid() {
    for ((name, machine), skid) in machines().flat_map(|it| [0, 200].map(|skid| (it.clone(), skid)))
    {
        let (rig, mut program) = (Rig::on(machine).skid(skid), Program::user(5));
        let mut stream = rig.start_stream(TraceConfig::new(Stream), 16 * KIB);
        for _ in 0..100 {
            program.run(&rig.cpu, 1000);
            stream.drain();
        }
        assert!(stream.bytes.len() > 32 * KIB, "{name}: the PMI hands over nothing");
        assert_eq!((rig.stop().losses(), &stream.losses[..]), (0, &[][..]), "{name}");
        assert_exact(&stream.decode(&image_of(&[&program])), &program.ran, name);
        assert!(rig.answers().iter().all(|handled| handled.is_ours()));
    }
}

#[test]
fn a_stream_waits_for_a_slow_reader_and_marks_each_loss() {
    for (name, machine) in machines() {
        let (rig, mut program) = (Rig::on(machine).skid(30), Program::user(6));
        let mut stream = rig.start_stream(TraceConfig::new(Stream), 16 * KIB);
        for most in [5000, 16 * KIB, 9000] {
            program.run(&rig.cpu, 60_000);
            stream.read(most);
            rig.pmu.tick().unwrap();
        }
        program.run(&rig.cpu, 1000);
        assert_eq!(rig.stop().losses(), 3, "{name}");
        let listing = stream.decode(&image_of(&[&program]));
        assert_eq!(assert_stretches(&listing, &program.ran, name), [Gap::Trace; 3], "{name}");
        assert!(listing.addresses.starts_with(&program.ran[..20_000]));
        assert!(listing.addresses.ends_with(&program.ran[180_000..]), "{name}");
        assert!(stream.losses.iter().all(|&at| stream.bytes[at..].starts_with(&[0x02, 0x82])));
    }
}

#[test]
fn a_pmi_that_is_later_than_the_buffer_is_long_costs_a_marked_loss() {
    for (name, machine) in machines() {
        let (rig, mut program) = (Rig::on(machine).skid(40_000), Program::user(7));
        let mut stream = rig.start_stream(TraceConfig::new(Stream), 8 * KIB);
        for _ in 0..150 {
            program.run(&rig.cpu, 1000);
            stream.drain();
            rig.pmu.tick().unwrap();
        }
        rig.stop();
        let gaps = assert_stretches(&stream.decode(&image_of(&[&program])), &program.ran, name);
        assert!(gaps.len() >= 2, "{name}: {gaps:?}");
    }
}

#[test]
fn memory_at_any_page_is_cut_into_aligned_regions() {
    for ((name, machine), pages) in
        machines().take(2).flat_map(|it| [1, 3, 6].map(|pages| (it.clone(), pages)))
    {
        let (rig, mut program) = (Rig::on(machine), Program::user(8));
        let all = dirty(rig.cpu.pin(3 << 20));
        let physical = PhysicalAddress(all.physical().0 + pages as u64 * 4096 + 64);
        // SAFETY: it is a part of pinned memory, of which nothing else is used.
        let memory = unsafe { PinnedMemory::new(&all.words()[pages * 512 + 8..], physical) };
        let trace = rig.pmu.new_trace(TraceConfig::new(UntilFull), memory).unwrap();
        assert!(trace.capacity() >= 1 << 20, "{name}: {}", trace.capacity());
        rig.pmu.start_trace(trace).unwrap();
        program.run(&rig.cpu, 60_000);
        assert_exact(&decode(&rig.stop(), &[&program]), &program.ran, (name, pages));
    }
}

#[test]
fn an_output_error_ends_the_trace_and_is_reported() {
    for mode in [UntilFull, Ring, Stream] {
        let (rig, mut program) = (Rig::new("skylake"), Program::user(9));
        rig.start(TraceConfig::new(mode), 64 * KIB);
        rig.cpu.surprise(Surprise::TraceError, Moment::AfterInstructions(2000));
        program.run(&rig.cpu, 3000);
        assert_eq!(rig.pmu.with_trace(|trace| trace.status()), Ok(TraceStatus::Failed));
        program.run(&rig.cpu, 3000);
        let listing = decode(&rig.stop(), &[&program]);
        assert!((1500..=2000).contains(&listing.addresses.len()));
        assert_exact(&listing, &program.ran[..listing.addresses.len()], mode);
    }
}

#[test]
fn odd_packets_and_an_overflow_pass_through_a_stream() {
    let (rig, mut program) = (Rig::new("goldmont"), Program::user(10));
    rig.cpu.set_hostility(Hostility::seeded(1).deferred_tips().padding().long_ips().long_tnts());
    let mut stream = rig.start_stream(TraceConfig::new(Stream), 16 * KIB);
    rig.cpu.surprise(Surprise::TraceOverflow(5000), Moment::AfterInstructions(20_000));
    for _ in 0..50 {
        program.run(&rig.cpu, 1000);
        stream.drain();
    }
    rig.stop();
    let listing = stream.decode(&image_of(&[&program]));
    assert_eq!(assert_stretches(&listing, &program.ran, "overflow"), []);
    let gap = listing.events.iter().find(|(_, event)| event.kind == EventKind::Overflow).unwrap().0;
    assert_same_path(&listing.addresses[gap..], &program.ran[25_000..], gap);
}

#[test]
#[ignore = "needs cc and libipt-dev"]
fn libipt_decodes_a_stream_and_a_ring_exactly() {
    for (name, machine) in machines() {
        let (rig, mut program) = (Rig::on(machine).skid(20), Program::user(11));
        let mut stream = rig.start_stream(TraceConfig::new(Stream).user_only(), 16 * KIB);
        for _ in 0..60 {
            program.run(&rig.cpu, 1000);
            stream.drain();
        }
        rig.stop();
        stream.drain();
        let judged = Judge::default().decode(&rig.cpu, &stream.bytes, &[&program]).ips;
        assert_same_path(&judged, &program.ran, name);

        rig.start(TraceConfig::new(Ring).user_only(), 8 * KIB);
        program.run(&rig.cpu, 40_000);
        let judged =
            Judge::default().decode(&rig.cpu, &Vec::from_iter(rig.stop().bytes()), &[&program]).ips;
        assert!(judged.len() > 8000 && program.ran.ends_with(&judged), "{name}");
    }
}
