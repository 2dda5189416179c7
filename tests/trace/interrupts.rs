//! A stream's PMI: beside others, under a freeze, and at each access of the driver.

use crate::bench::*;
use crate::program::Program;
use pmu_core::{CodeChange, Event, Options, Pmi, TraceConfig, TraceMode};
use pmu_sim::{Hostility, Moment, Surprise};
use pmu_tests::{Rig, machine};

const STREAM: TraceConfig = TraceConfig::new(TraceMode::Stream).user_only();

fn keep_up(rig: &Rig, program: &mut Program, stream: &mut Stream, instructions: usize) {
    for _ in 0..instructions / 500 {
        program.run(&rig.cpu, 500);
        stream.drain();
    }
}

#[test]
fn a_streams_pmi_thaws_the_counters_and_shares_its_entry_with_theirs() {
    for ((name, machine), pmi) in machines().zip([Pmi::Nmi, Pmi::Vector(0xF0)].into_iter().cycle())
    {
        for period in [None, Some(333)] {
            let (rig, mut program) =
                (Rig::with(machine.clone(), Options::new().pmi(pmi)), Program::user(1));
            _ = rig.pmu.request_freeze(true);
            let event = Event::INSTRUCTIONS.user_only();
            let id = rig.open(period.map_or(event, |period| event.period(period)));
            let mut stream = rig.start_stream(STREAM, 16 * KIB);
            keep_up(&rig, &mut program, &mut stream, 50_000);
            rig.stop();
            assert_exact(&stream.decode(&image_of(&[&program])), &program.ran, name);
            assert_eq!(rig.pmu.close(id).unwrap().count.raw(), 50_000, "{name}");
            assert_eq!(rig.samples().len() as u64, period.map_or(0, |period| 50_000 / period));
        }
    }
}

#[test]
fn a_region_that_fills_during_another_pmi_is_handed_over() {
    // In a trace of the kernel, the handler's own branches can fill one while the entry is masked.
    let serve = |replaces_a_ring, access| {
        let (rig, mut program) = (Rig::new("icelake"), Program::user(2));
        let mut trace = rig.try_trace(STREAM, 16 * KIB).unwrap();
        let stream = Stream::of(trace.take_reader());
        if replaces_a_ring {
            rig.start(TraceConfig::new(TraceMode::Ring), 16 * KIB);
            rig.pmu.with_trace(|ring| std::mem::swap(ring, &mut trace)).unwrap();
        } else {
            rig.pmu.start_trace(trace).unwrap();
        }
        program.run(&rig.cpu, 1000);
        rig.cpu.surprise(Surprise::SpuriousPmi, Moment::AfterInstructions(0));
        rig.cpu.surprise(Surprise::StatusBits(1 << 55), Moment::AfterAccesses(access));
        let before = stream.reader.waiting();
        (rig.accesses(|| rig.user(1)), stream.reader.waiting() - before)
    };
    for replaces_a_ring in [false, true] {
        let (accesses, waiting) = serve(replaces_a_ring, u64::MAX);
        assert_eq!(waiting, 0);
        for access in 0..accesses {
            assert!(serve(replaces_a_ring, access).1 > 0, "at access {access} of {accesses}");
        }
    }
}

#[test]
fn an_nmi_at_any_access_of_any_operation_loses_nothing() {
    type Operation = fn(&Rig, &Program);
    let operations: [Operation; 5] = [
        |rig, _| rig.pmu.with_trace(|_| ()).unwrap(),
        |rig, _| rig.pmu.start_trace(rig.stop()).unwrap(),
        |rig, _| rig.pmu.suspend().and_then(|()| rig.pmu.resume()).unwrap(),
        |rig, _| _ = rig.pmu.close(rig.open(Event::CYCLES)),
        |rig, Program { base, code, .. }| {
            rig.pmu.before_code_change(CodeChange::Load { address: *base, bytes: code }).unwrap()
        },
    ];
    let surprises = [Surprise::PmiArrives, Surprise::ForeignNmi, Surprise::SpuriousPmi];
    for (preset, freezes) in [("broadwell", false), ("icelake", true), ("goldmont", false)] {
        for (index, surprise) in (0..operations.len()).flat_map(|at| surprises.map(|it| (at, it))) {
            for access in 0.. {
                let (rig, mut program) =
                    (Rig::on(machine(preset)).skid(u32::MAX), Program::user(3));
                rig.pmu.request_freeze(freezes).unwrap();
                let mut stream = rig.start_stream(STREAM, 12 * KIB);
                while rig.msr(0x38E) >> 55 & 1 == 0 {
                    program.run(&rig.cpu, 20);
                }
                rig.cpu.set_hostility(Hostility::default());
                rig.cpu.surprise(surprise, Moment::AfterAccesses(access));
                let accesses = rig.accesses(|| operations[index](&rig, &program));
                rig.cpu.surprise(Surprise::PmiArrives, Moment::AfterInstructions(0));
                let before = stream.reader.waiting();
                keep_up(&rig, &mut program, &mut stream, 14_000);

                let case = (preset, index, surprise, access);
                assert!(stream.bytes.len() as u64 > before + 2000, "{case:?}: no more PMIs");
                rig.stop();
                assert_exact(&stream.decode(&image_of(&[&program])), &program.ran, case);
                assert!(
                    rig.interrupts().iter().all(|(it, handled)| handled.is_ours() || !it.from_pmu),
                    "{case:?}"
                );
                assert_eq!(rig.cpu.take_warnings(), [], "{case:?}");
                if access >= accesses {
                    break;
                }
            }
        }
    }
}

#[test]
fn a_stream_is_handed_over_by_quarters_or_with_one_entry_by_eighths() {
    let config = STREAM.branches(false).ptwrite(true);
    let write = pmu_sim::Instruction::at(0x1000, pmu_core::Ring::User).ptwrite(1);
    for (outputs, part) in [(0b111, 8), (0b001, 4)] {
        let rig = Rig::on(machine("alderlake-p").with_cpuid(0x14, 0, |leaf| leaf.ecx = outputs));
        let stream = rig.start_stream(config, 32 * KIB);
        assert_eq!(rig.pmu.with_trace(|trace| trace.take_reader().is_none()), Ok(true));
        for parts in 1..=3 {
            // Each packet has 10 bytes.
            rig.cpu.repeat(write, part * 1024 / 10 + 5);
            let found = (rig.answers(), stream.reader.waiting() / 1024);
            assert_eq!(found, (vec![pmu_core::Handled::Served(1)], parts * part));
        }
    }
}
