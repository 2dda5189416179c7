//! Any mixture of operations on any machine: what is decoded ran, and all else is a marked gap.

use crate::bench::*;
use crate::program::Program;
use pmu_core::{CodeChange, Event, Trace, TraceConfig, TraceMode};
use pmu_sim::Hostility;
use pmu_tests::Rig;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

#[derive(Clone, Copy, Debug)]
enum Operation {
    Run(usize),
    Read(usize),
    Replace(u64),
    Snapshot,
    SwitchAway,
    Sleep,
    Tick,
}

fn operation() -> impl Strategy<Value = Operation> {
    use Operation::*;
    prop_oneof![
        3 => (1..6000usize).prop_map(Run),
        2 => (1..9000usize).prop_map(Read),
        1 => any::<u64>().prop_map(Replace),
        3 => prop::sample::select(&[Snapshot, SwitchAway, Sleep, Tick][..]),
    ]
}

fn hostility(seed: u64) -> Hostility {
    let rough = Hostility::seeded(seed).skid(0..=[0, 60, 9000][seed as usize % 3]).surprises(400);
    let costly = rough.access_cost(3).interrupt_cost(20);
    if seed.is_multiple_of(2) {
        costly
    } else {
        costly.deferred_tips().padding().long_ips().long_tnts()
    }
}

/// `PROPTEST_CASES` raises their number.
fn config() -> ProptestConfig {
    let cases = std::env::var("PROPTEST_CASES").map_or(150, |cases| cases.parse().unwrap());
    ProptestConfig {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    }
}

proptest! {
    #![proptest_config(config())]

    #[test]
    fn what_is_decoded_ran_and_the_rest_is_marked_as_lost(
        (name, machine) in prop::sample::select(Vec::from_iter(0..machines().count()))
            .prop_map(|index| machines().nth(index).unwrap()),
        mode in prop::sample::select(&[TraceMode::UntilFull, TraceMode::Ring, TraceMode::Stream][..]),
        pages in 2..7usize,
        seed in any::<u64>(),
        operations in prop::collection::vec(operation(), 1..50),
    ) {
        let (rig, mut program, mut ran) = (Rig::on(machine), Program::user(seed), Vec::new());
        let (pmu, file) = (&rig.pmu, program.clone());
        rig.cpu.set_hostility(hostility(seed));
        rig.open(Event::BRANCHES.user_only().period(777));
        let config = TraceConfig::new(mode).user_only().return_compression(seed % 5 != 0);
        let config = if seed % 7 < 2 && name != "broadwell" { config.mtc(3).cyc(2) } else { config };
        rig.start(config.code_log(64 * KIB), pages * 4 * KIB);
        let reader = pmu.with_trace(Trace::take_reader).unwrap();
        let mut stream = reader.is_some().then(|| Stream::of(reader));
        for operation in operations {
            match operation {
                Operation::Run(instructions) => program.run(&rig.cpu, instructions),
                Operation::Read(most) => _ = stream.as_mut().map(|stream| stream.read(most)),
                Operation::Replace(seed) => {
                    let (address, next) = (program.base, Program::user(seed));
                    pmu.before_code_change(CodeChange::Free { address, bytes: &program.code }).unwrap();
                    pmu.before_code_change(CodeChange::Load { address, bytes: &next.code }).unwrap();
                    program = next;
                }
                Operation::Snapshot => pmu.with_trace(|_| ()).unwrap(),
                Operation::SwitchAway => {
                    let trace = rig.stop();
                    rig.start(TraceConfig::new(TraceMode::Ring), 4 * KIB);
                    Program::user(0).run(&rig.cpu, 50);
                    pmu.swap_trace(&mut Some(trace)).unwrap();
                }
                Operation::Sleep => {
                    pmu.suspend().unwrap();
                    rig.cpu.power_cycle();
                    pmu.resume().unwrap();
                }
                Operation::Tick => pmu.tick().unwrap(),
            }
            ran.append(&mut program.ran);
        }

        let trace = rig.stop();
        let listing = decode_all(&trace, stream.as_mut(), &[&file]);
        assert_accounts_for(&listing, &trace, &ran, name);
    }
}
