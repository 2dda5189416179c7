//! Blocks that a pipeline retires in bulk, against the same instructions one at a time.

use crate::blocks::*;
use pmu_core::{BranchEntry, BranchFilter, Details, Event, MemoryAccess, builtin, syntax};
use pmu_sim::internal::{Access, Block, Modelling, Pipeline, RetireObserver, Run};
use pmu_sim::{Instruction, Moment, Surprise, Truth};
use pmu_tests::Rig;
use proptest::prelude::*;
use std::convert::Infallible;

fn singly(pipeline: &mut Pipeline, block: &Block, next_ip: u64, accesses: &[Access]) {
    for index in 0..block.len() {
        let own: Vec<_> = accesses.iter().copied().filter(|it| it.instruction() == index).collect();
        pipeline.retire(block.instruction(index, next_ip), &own);
    }
}

/// Counts the blocks that run in bulk.
#[derive(Default)]
struct Quiet(usize);

impl RetireObserver for Quiet {
    type Error = Infallible;

    fn bulk_limit(&self) -> u64 {
        ().bulk_limit()
    }

    fn retired_in_bulk(&mut self, runs: &[Run<'_>], _: &[Access], _: u64) {
        self.0 += runs.len();
    }

    fn retire_instruction(
        &mut self,
        instruction: &Instruction,
        following_ip: u64,
        accesses: &[Access],
        retire: impl FnOnce(),
    ) -> Result<(), Infallible> {
        ().retire_instruction(instruction, following_ip, accesses, retire)
    }
}

/// Returns how many blocks ran in bulk.
fn run_all(pipeline: &mut Pipeline, runs: &[Run<'_>], accesses: &[Access]) -> usize {
    let mut quiet = Quiet::default();
    let Ok(()) = pipeline.run(runs, accesses, &mut quiet);
    quiet.0
}

/// Returns whether the block ran in bulk.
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
