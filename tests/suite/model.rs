//! Real code through a pipeline: the quiet path against the exact one, and the model's verdicts.

use pmu_core::{
    BranchEntry, BranchFilter, Breakdown, Details, Event, MemoryAccess, Ring, TopDown, builtin,
    syntax,
};
use pmu_sim::internal::{Access, Block, Modelling, Pipeline, Run, Watcher};
use pmu_sim::{Branch, Instruction, Machine, Moment, Simulator, Stepper, Surprise, Truth};
use pmu_tests::{Rig, WORKING_PRESETS, machine, shared};
use proptest::prelude::*;
use std::convert::Infallible;

const NOP: &[u8] = &[0x90];
const LOAD: &[u8] = &[0x48, 0x8B, 0x03];
const STORE: &[u8] = &[0x48, 0x89, 0x03];
const ADD_TO_MEMORY: &[u8] = &[0x48, 0x01, 0x03];
const DIVIDE: &[u8] = &[0x48, 0xF7, 0xF1];
const LONG_MOVE: &[u8] = &[0x48, 0xB8, 1, 2, 3, 4, 5, 6, 7, 8];
const JNE: &[u8] = &[0x75, 0x10];
const JUMP: &[u8] = &[0xEB, 0x10];
const INDIRECT_JUMP: &[u8] = &[0xFF, 0xE0];
const CALL: &[u8] = &[0xE8, 0, 1, 0, 0];
const RETURN: &[u8] = &[0xC3];
const SYSCALL: &[u8] = &[0x0F, 0x05];
const REP_MOVSQ: &[u8] = &[0xF3, 0x48, 0xA5];

fn access(index: usize, address: u64, is_store: bool) -> Access {
    Access::from_bits(address | (index as u64) << 48 | u64::from(is_store) << 57 | 3 << 58)
}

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

fn singly(pipeline: &mut Pipeline, block: &Block, next_ip: u64, accesses: &[Access]) {
    for index in 0..block.len() {
        let own: Vec<_> = accesses.iter().copied().filter(|it| it.instruction() == index).collect();
        pipeline.retire(block.instruction(index, next_ip), &own);
    }
}

fn modelled(rig: &Rig) -> Pipeline {
    Pipeline::new(&rig.cpu, Modelling::Everything)
}

/// Counts the blocks that run quietly.
#[derive(Default)]
struct Quiet(usize);

impl Watcher for Quiet {
    type Error = Infallible;

    fn patience(&self) -> u64 {
        u64::MAX
    }

    fn quiet(&mut self, runs: &[Run<'_>], _: &[Access], _: u64) {
        self.0 += runs.len();
    }

    fn single(
        &mut self,
        _: &Instruction,
        _: u64,
        _: &[Access],
        retire: impl FnOnce(),
    ) -> Result<(), Infallible> {
        retire();
        Ok(())
    }
}

/// Returns how many blocks ran quietly.
fn run_all(pipeline: &mut Pipeline, runs: &[Run<'_>], accesses: &[Access]) -> usize {
    let mut quiet = Quiet::default();
    let Ok(()) = pipeline.run(runs, accesses, &mut quiet);
    quiet.0
}

/// Returns whether the block ran quietly.
fn run(pipeline: &mut Pipeline, block: &Block, next_ip: u64, accesses: &[Access]) -> bool {
    run_all(pipeline, &[Run::new(block, next_ip, accesses.len() as u32)], accesses) == 1
}

fn random_block(random: &mut fastrand::Rng) -> Block {
    let body = [NOP, NOP, LOAD, LOAD, STORE, ADD_TO_MEMORY, DIVIDE, LONG_MOVE];
    let ends = [JNE, JNE, JNE, JUMP, INDIRECT_JUMP, CALL, RETURN, SYSCALL, REP_MOVSQ, NOP];
    let mut code: Vec<_> = (0..random.usize(..12)).map(|_| body[random.usize(..8)]).collect();
    code.push(ends[random.usize(..10)]);
    Block::decode(random.u64(1..40) << 16 | random.u64(..200), &code.concat())
}

/// Runs a random program. Its code and data crowd a few sets, so that the order of misses matters.
fn random_program(seed: u64, pipeline: &mut Pipeline, quietly: bool) -> usize {
    let mut random = fastrand::Rng::with_seed(seed);
    let mut blocks: Vec<_> = (0..30).map(|_| random_block(&mut random)).collect();
    blocks.push(Block::decode(0x5000, CALL));
    let (mut quiet, mut runs, mut all_accesses) = (0, Vec::new(), Vec::new());
    for left in (0..1500).rev() {
        let block = &blocks[random.usize(..blocks.len())];
        let mut address = || match random.u8(..8) {
            0 => random.u64(..30) << 16 | random.u64(..200),
            _ => random.u64(..200),
        };
        let mut accesses = Vec::new();
        for index in 0..block.len() {
            let instruction = block.instruction(index, 0);
            let kinds = [(instruction.loads, false), (instruction.stores, true)];
            let made = kinds.into_iter().filter(|kind| kind.0);
            accesses.extend(made.map(|(_, is_store)| access(index, address(), is_store)));
        }
        let next_ip = block.end_ip() + 16 * u64::from(random.u8(..4) == 0);
        let ends_batch = random.u8(..60) == 0 || left == 0 || runs.len() + 1 == Pipeline::MOST_RUNS;
        if !quietly {
            singly(pipeline, block, next_ip, &accesses);
            continue;
        }
        all_accesses.extend(accesses);
        runs.push(Run::new(block, next_ip, all_accesses.len() as u32));
        if ends_batch {
            quiet +=
                run_all(pipeline, &std::mem::take(&mut runs), &std::mem::take(&mut all_accesses));
        }
    }
    quiet
}

/// Skylake's codes for each kind of signal.
const CODES: [u64; 28] = [
    0x00C0, 0x003C, 0x00C4, 0x01C4, 0x08C4, 0x20C4, 0x81D0, 0x82D0, 0x83D0, 0x019C, 0x02C2, 0x010E,
    0x010D, 0x4F2E, 0x412E, 0x0151, 0x0283, 0x3F24, 0x01D1, 0x02D1, 0x04D1, 0x08D1, 0x20D1, 0x0E08,
    0x0E49, 0x0E85, 0x00C5, 0x01C5,
];

const MODELLINGS: [Modelling; 4] =
    [Modelling::Nothing, Modelling::Branches, Modelling::Everything, Modelling::Everything];

proptest! {
    #![proptest_config(crate::seeded(150))]

    #[test]
    fn quiet_blocks_give_the_counts_and_samples_of_single_instructions(
        seed: u64,
        modelling in prop::sample::select(&MODELLINGS[..]),
        skid in 0..20u32,
        events in prop::collection::vec((prop::sample::select(&CODES[..]), 0..400u64), 1..4),
    ) {
        let outcome = |quietly| -> (Vec<_>, Vec<_>, Truth) {
            let rig = Rig::new("skylake").skid(skid);
            rig.cpu.surprise(Surprise::Smi(7), Moment::AfterInstructions(1234));
            let open = |&(code, period): &(u64, u64)| {
                let event = Event::raw(code).user_only();
                // Few blocks fit in a short period of cycles or slots.
                let scale = if matches!(code, 0x3C | 0x19C | 0x10D | 0x2C2 | 0x10E) { 100 } else { 1 };
                rig.pmu.open(if period < 20 { event } else { event.period(period * scale) })
            };
            let ids: Vec<_> = events.iter().map(|event| open(event).unwrap()).collect();
            let quiet = random_program(seed, &mut Pipeline::new(&rig.cpu, modelling), quietly);
            assert!(!quietly || quiet > 100, "only {quiet} blocks ran quietly");
            let counts = ids.iter().map(|id| rig.pmu.read(*id).unwrap()).collect();
            let samples = rig.pmu.drain().map(|it| (it.time, it.count, it.interrupted));
            (counts, samples.collect(), rig.cpu.truth())
        };
        prop_assert_eq!(outcome(true), outcome(false));
    }
}

/// A precise sample, and its branches.
type Detailed = (u64, Option<u64>, Option<MemoryAccess>, Vec<BranchEntry>);

#[test]
fn quiet_blocks_give_the_records_and_branches_of_single_instructions() {
    let events = [
        ("mem-loads:upp", 67),
        ("cpu/event=0xcd,umask=1,ldlat=12/upp", 23),
        ("mem-stores:upp", 67),
        ("cycles:u", 9001),
    ];
    let filters = [BranchFilter::ANY, BranchFilter::ANY_CALL, BranchFilter::CALL_STACK];
    for (seed, (name, period)) in (0..).zip(events.repeat(filters.len())) {
        let outcome = |quietly| -> Vec<Detailed> {
            let rig = Rig::new("icelake");
            rig.pmu.enable_pebs(rig.cpu.pin(1 << 16)).unwrap();
            rig.pmu.enable_lbr().unwrap();
            let event = syntax::parse_one(name, &builtin::find).unwrap().event.period(period);
            let event = if name == "cycles:u" { event } else { event.with_memory() };
            rig.pmu.open(event.with_branches(filters[seed as usize % filters.len()])).unwrap();
            let quiet = random_program(seed, &mut modelled(&rig), quietly);
            assert!(!quietly || quiet > 500, "{name}: only {quiet} blocks ran quietly");
            rig.pmu.flush().unwrap();
            let mut details = Details::new();
            let next = || {
                let it = rig.pmu.next_sample(&mut details)?;
                Some((
                    it.time,
                    it.interrupted.map(|at| at.ip),
                    it.access,
                    details.branches().collect(),
                ))
            };
            std::iter::from_fn(next).collect()
        };
        let (quiet, single) = (outcome(true), outcome(false));
        assert!(
            quiet.len() > 2 && quiet.iter().any(|sample| !sample.3.is_empty()),
            "{name}: {quiet:x?}"
        );
        assert_eq!(quiet, single, "{name}");
    }
}

#[test]
fn sampling_leaves_nearly_every_block_quiet() {
    let block = Block::decode(0x1000, &[LOAD, NOP, NOP, STORE, JNE].concat());
    for event in [Event::INSTRUCTIONS, Event::BRANCHES, Event::CYCLES] {
        let rig = Rig::new("icelake");
        rig.pmu.open(event.user_only().period(10_000)).unwrap();
        let mut pipeline = modelled(&rig);
        let accesses = [access(0, 0x8000, false), access(3, 0x9000, true)];
        let loud = (0..50_000).filter(|_| !run(&mut pipeline, &block, 0x1000, &accesses)).count();
        let samples = rig.pmu.drain().count();
        assert!(samples >= 5 && loud <= 2 * samples, "{loud} blocks for {samples} samples");
    }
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
        (0..100).for_each(|turn| pipeline.touch(&[Access::new(turn << 12, 8, false)]));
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
    assert!(misses(&|it| (0..900).for_each(|step| _ = run(it, &jump, step % 3 * 0x150, &[]))) < 10);
    let nest = |pipeline: &mut Pipeline| {
        let calls: Vec<_> = (1..=20).map(|depth| Block::decode(depth << 8, CALL)).collect();
        calls.iter().for_each(|call| _ = run(pipeline, call, 0, &[]));
        let back = Block::decode(0, RETURN);
        calls.iter().rev().for_each(|call| _ = run(pipeline, &back, call.end_ip(), &[]));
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
            (0..500).for_each(|line| _ = run(pipeline, &Block::decode(line << 6, NOP), 0, &[]));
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

fn stopped_at(ip: u64, code: &[u8]) -> Stepper {
    let mut stepper = Stepper::new();
    stepper.stop_at(ip, Ring::User, 1, |_, bytes| bytes[..code.len()].copy_from_slice(code));
    stepper
}

#[test]
fn a_block_has_the_instructions_that_single_steps_give() {
    let code = [LOAD, ADD_TO_MEMORY, DIVIDE, LONG_MOVE, JNE];
    let block = Block::decode(0x1000, &code.concat());
    for (index, bytes) in code.iter().enumerate() {
        let next_ip = if index == 4 { 0x1025 } else { block.ip_of(index + 1) };
        let stepped = stopped_at(block.ip_of(index), bytes).retired(next_ip);
        assert_eq!(Some(block.instruction(index, 0x1025)), stepped);
    }
    assert_eq!((block.len(), block.end_ip(), block.branch()), (5, 0x1015, Some(Branch::NotTaken)));
    let broken = Block::decode(0, &[0x90, 0x06, 0xC3, 0xC3]);
    assert_eq!((broken.len(), broken.branch(), broken.end_ip()), (2, None, 4));
}

#[test]
fn a_stepper_tells_the_accesses_to_come() {
    let general = core::array::from_fn(|number| (number as u64) << 12);
    for (code, expected) in [
        (ADD_TO_MEMORY, &[(0x3000, 8, false), (0x3000, 8, true)][..]),
        (CALL, &[(0x3FF8, 8, true)]),
        (REP_MOVSQ, &[(0x6000, 8, false), (0x7000, 8, true)]),
        (&[0x8B, 0x05, 0x10, 0, 0, 0], &[(0x116, 4, false)]), // mov eax, [rip + 0x10]
        (&[0x64, 0x42, 0x8A, 0x04, 0x49], &[(0x71_3000, 1, false)]), // mov al, fs:[rcx + 2 * r9]
        (&[0xC4, 0xE2, 0x6D, 0x90, 0x04, 0x08], &[]),         // vpgatherdd
    ] {
        let expected: Vec<_> =
            expected.iter().map(|&(at, size, is_store)| Access::new(at, size, is_store)).collect();
        assert_eq!(stopped_at(0x100, code).accesses(&general, 0x70_0000, 0), expected, "{code:x?}");
    }
    assert_eq!(stopped_at(0x100, REP_MOVSQ).accesses(&[0; 16], 0, 0), []);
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
