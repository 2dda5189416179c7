//! The verdicts of the model of caches, branches and cycles.

use crate::blocks::*;
use pmu_core::{Breakdown, Event, Ring, TopDown, builtin, syntax};
use pmu_sim::internal::{Access, Block, Pipeline, Run};
use pmu_sim::{Machine, Simulator};
use pmu_tests::{Rig, WORKING_PRESETS, machine, shared};

#[test]
fn a_vector_operand_that_comes_in_pieces_misses_once() {
    for (addresses, misses) in
        [([0x1030, 0x1038, 0x1040, 0x1048], 1), ([0x1000, 0x1040, 0x1080, 0x10C0], 4)]
    {
        let rig = Rig::new("icelake");
        let id = rig.open(Event::named(builtin::find("L1D.REPLACEMENT").unwrap()));
        let accesses = addresses.map(|address| access(0, address, false));
        run(&mut modelled(&rig), &Block::decode(0x40_0000, LOAD), 0x40_0003, &accesses);
        assert_eq!(rig.exact(id), misses);
    }
}

/// Runs one block.
fn run(pipeline: &mut Pipeline, block: &Block, next_ip: u64, accesses: &[Access]) {
    let runs = [Run::new(block, next_ip, accesses.len() as u32)];
    let Ok(()) = pipeline.run(&runs, accesses, &mut ());
}

/// The count of an event over some work on the model.
fn count(preset: &str, event: &str, work: impl Fn(&mut Pipeline)) -> u64 {
    let rig = Rig::new(preset);
    let id =
        rig.pmu.open(syntax::parse_one(event, &builtin::find).unwrap().event.user_only()).unwrap();
    work(&mut modelled(&rig));
    rig.pmu.read(id).unwrap().exact().unwrap()
}

/// Goes round `lines` lines, in an order that is no stream.
fn chase(pipeline: &mut Pipeline, lines: u64, loads: u64) {
    let block = Block::decode(0x1000, &[LOAD, NOP, JNE].concat());
    for step in 0..loads {
        run(pipeline, &block, 0x1000, &[access(0, 0x100_0000 + step * 101 % lines * 64, false)]);
    }
}

fn branch_on(pipeline: &mut Pipeline, mut is_taken: impl FnMut(u64) -> bool) {
    let block = Block::decode(0x1000, &[NOP, NOP, NOP, JNE].concat());
    for step in 0..20_000 {
        run(pipeline, &block, block.end_ip() + 16 * u64::from(is_taken(step)), &[]);
    }
}

fn random_bits(pipeline: &mut Pipeline) {
    let mut random = fastrand::Rng::with_seed(1);
    branch_on(pipeline, |_| random.bool());
}

#[test]
fn a_cache_holds_its_size_and_no_more() {
    for preset in &WORKING_PRESETS[..9] {
        let lines = machine(preset).caches().l1d.entries();
        let misses = |lines| count(preset, "L1-dcache-load-misses", |it| chase(it, lines, 5000));
        assert_eq!([misses(lines), misses(lines + 64)], [lines, 5000], "{preset}");
        assert_eq!(count(preset, "cache-misses", |it| chase(it, 2048, 5000)), 2049, "and the code");
    }
}

#[test]
fn an_access_across_two_lines_misses_once_and_brings_in_both() {
    let block = Block::decode(0x1000, LOAD);
    let misses = count("skylake", "L1D.REPLACEMENT", |pipeline| {
        for address in [0x803C, 0x8000, 0x8040, 0x807C] {
            run(pipeline, &block, 0x1000, &[access(0, address, false)]);
        }
    });
    assert_eq!(misses, 2);
}

#[test]
fn the_turns_of_a_repeat_are_counted_even_across_an_overflow() {
    let cycles = |period: Option<u64>| {
        let rig = Rig::new("skylake");
        let event = Event::CYCLES.user_only();
        let id = rig.pmu.open(period.map_or(event, |period| event.period(period))).unwrap();
        let (mut pipeline, block) = (modelled(&rig), Block::decode(0x40, REP_MOVSQ));
        (0..100).for_each(|turn| {
            pipeline.access_only(&[Access::new(turn << 12, 8, false)], Ring::User)
        });
        assert_eq!(rig.cpu.truth().pmis, 0);
        run(&mut pipeline, &block, block.end_ip(), &[]);
        (rig.pmu.read(id).unwrap().exact().unwrap(), rig.cpu.truth().last_overflow_ip)
    };
    let (counted, _) = cycles(None);
    assert!(counted > 100 * 160, "{counted}");
    assert_eq!(cycles(Some(10_000)), (counted, Some(0x40)));
}

#[test]
fn patterns_are_learnt_and_returns_follow_their_calls() {
    let misses = |work: &dyn Fn(&mut Pipeline)| count("skylake", "branch-misses", work);
    assert!(misses(&|pipeline| branch_on(pipeline, |step| step % 5 == 0)) < 30);
    assert!((9_500..10_500).contains(&misses(&random_bits)));
    let jump = Block::decode(0x1000, INDIRECT_JUMP);
    assert!(misses(&|it| (0..900).for_each(|step| run(it, &jump, step % 3 * 0x150, &[]))) < 10);
    let nest = |pipeline: &mut Pipeline| {
        let calls: Vec<_> = (1..=20).map(|depth| Block::decode(depth << 8, CALL)).collect();
        calls.iter().for_each(|call| run(pipeline, call, 0, &[]));
        let back = Block::decode(0, RETURN);
        calls.iter().rev().for_each(|call| run(pipeline, &back, call.end_ip(), &[]));
    };
    assert_eq!(misses(&nest), 4, "the stack holds 16");
}

#[test]
fn top_down_names_the_bottleneck_on_every_family() {
    for preset in &WORKING_PRESETS[1..9] {
        let analyse = |work: &dyn Fn(&mut Pipeline)| -> Breakdown {
            let rig = Rig::new(preset);
            let analysis = TopDown::open(&rig.pmu, Event::user_only).unwrap();
            work(&mut modelled(&rig));
            let found = analysis.close(&rig.pmu).unwrap().unwrap();
            let sum =
                found.retiring + found.bad_speculation + found.frontend_bound + found.backend_bound;
            assert!(sum.abs_diff(found.slots) < 8, "{preset}: {found:?}");
            found
        };
        let found = analyse(&|pipeline| chase(pipeline, 1 << 20, 20_000));
        let memory = found.level_2.map_or(found.backend_bound, |parts| parts.memory_bound);
        assert!(memory > found.slots * 9 / 10, "{preset}: {found:?}");
        let found = analyse(&random_bits);
        assert!(found.bad_speculation > found.slots * 2 / 3, "{preset}: {found:?}");
        let found = analyse(&|pipeline| {
            (0..500).for_each(|line| run(pipeline, &Block::decode(line << 6, NOP), 0, &[]));
        });
        assert!(found.frontend_bound > found.slots * 9 / 10, "{preset}: {found:?}");
    }
}

#[test]
fn a_threshold_counts_modelled_cycles() {
    let cycles = |event| count("skylake", event, |pipeline| chase(pipeline, 1 << 20, 100));
    let (issuing, stalled) = (cycles("r100010e"), cycles("r180010e"));
    assert_eq!(issuing + stalled, cycles("cycles"));
    assert!((100..=300).contains(&issuing), "{issuing}");
}

#[test]
fn only_what_the_model_feeds_needs_it() {
    let cpu = Simulator::new(machine("icelake"));
    assert!(
        [0x3C, 0x400, 0x8700, 0xC5, 0x412E]
            .into_iter()
            .all(|config| cpu.needs_model_for(config, 0))
    );
    assert!(![0xC0, 0xC4, 0x81D0, 0x0203].into_iter().any(|config| cpu.needs_model_for(config, 0)));
    let off_core = [0x1_0001, 0x1_0400].map(|config1| cpu.needs_model_for(0x01B7, config1));
    assert_eq!(off_core, [true, false]);
}

#[test]
#[ignore = "needs ../shared/cpus"]
fn each_preset_has_the_caches_of_the_real_processor() {
    for preset in &Machine::PRESETS[..9] {
        let dump = std::fs::read_to_string(shared(&format!("cpus/{preset}.cpuid"))).unwrap();
        let real = Machine::from_dump(&dump).unwrap().remove(0);
        assert_eq!(machine(preset).caches(), real.caches(), "{preset}");
    }
}
