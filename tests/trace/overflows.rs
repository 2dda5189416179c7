//! Overflows on a processor with erratum SKD010, which drops the FUP that says where one ends.

use crate::bench::*;
use crate::libipt::{Judge, assert_same_path};
use crate::program::Program;
use pmu_core::{Ring, Trace, TraceConfig, TraceMode};
use pmu_pt::{Code, Decoder, EventKind, Gap, Image, Listing, Options};
use pmu_sim::{Branch, Hostility, Instruction, Moment, Simulator, Surprise};
use pmu_tests::Rig;

const CONFIG: TraceConfig = TraceConfig::new(TraceMode::UntilFull).user_only();
const DROPPED: usize = 200;

fn tracing() -> Rig {
    let rig = Rig::new("skylake");
    rig.cpu.set_hostility(Hostility::default().trace_errata());
    rig.start(CONFIG, 64 * KIB);
    rig
}

fn overflow_after(rig: &Rig, instructions: u64) {
    rig.cpu
        .surprise(Surprise::TraceOverflow(DROPPED as u32), Moment::AfterInstructions(instructions));
}

#[test]
fn a_loop_with_an_indirect_call_is_decoded_from_each_address_that_a_packet_gives() {
    const BASE: u64 = Simulator::USER_IP;
    // CALL RAX, NOP, JNZ to the call, SYSCALL; and the callee, with nine NOPs and a RET.
    let code = [&[0xFF, 0xD0, 0x90, 0x75, 0xFB, 0x0F, 0x05][..], &[0x90; 9], &[0xC3]].concat();
    let at = |offset, length| Instruction::at(BASE + offset, Ring::User).of_length(length);
    let mut round = vec![at(0, 2).branch(Branch::IndirectCall, BASE + 7)];
    round.extend((7..16).map(|offset| at(offset, 1)));
    round.extend([at(16, 1).branch(Branch::Return, BASE + 2), at(2, 1)]);
    round.push(at(3, 2).branch(Branch::Taken, BASE));

    let rig = tracing();
    let ran = round.repeat(1000);
    for (number, &instruction) in ran.iter().enumerate() {
        if number % 1700 == 1000 && number < 12_000 {
            overflow_after(&rig, 1);
        }
        rig.cpu.execute(instruction);
    }
    let trace = rig.stop();
    let (image, mut options) = (Image::from_iter([Code::new(BASE, &*code)]), Options::default());
    options.errata = errata_of(&trace);
    let mut listing = Listing::default();
    Decoder::new(&image, &options).decode(&Vec::from_iter(trace.bytes()), &mut listing);

    let gaps = assert_stretches(&listing, &Vec::from_iter(ran.iter().map(|it| it.ip)), "the loop");
    assert!(gaps.iter().all(|gap| *gap == Gap::Call), "{gaps:?}");
    // Each TIP gives the callee. No packet gives the three instructions of its caller.
    let lost = ran.len() - 7 * DROPPED - listing.addresses.len();
    assert!(lost <= 3 * gaps.len() + 7 * round.len(), "{lost} lost, at {} gaps", gaps.len());
}

fn random_trace(seed: u64) -> (Rig, Program, Trace) {
    let (rig, mut program) = (tracing(), Program::user(seed));
    overflow_after(&rig, 1000);
    program.run(&rig.cpu, 3000);
    let trace = rig.stop();
    (rig, program, trace)
}

#[test]
fn random_programs_are_decoded_to_their_ends_with_no_error_and_no_wrong_path() {
    for seed in 0..200 {
        let (_, program, trace) = random_trace(seed);
        let listing = decode(&trace, &[&program]);
        let gaps = assert_stretches(&listing, &program.ran, seed);
        assert!(gaps.iter().all(|gap| *gap == Gap::Call), "{seed}: {gaps:?}");
    }
}

#[test]
#[ignore = "needs cc and libipt-dev"]
fn libipt_goes_on_at_the_same_instruction() {
    let mut compared = 0;
    for seed in 0..300 {
        let (rig, program, trace) = random_trace(seed);
        let listing = decode(&trace, &[&program]);
        let bytes = Vec::from_iter(trace.bytes());
        let has_tip_first = bytes.windows(3).any(|it| it == [0x02, 0xF3, 0x6D]);
        // libipt 2.0 waits for a PSB after a TNT that follows the OVF, or a return with no call.
        if has_tip_first && listing.failures().next().is_none() {
            let judge = Judge { knows_errata: true, ..Judge::default() };
            let theirs = judge.decode(&rig.cpu, &bytes, &[&program]);
            let [gap] = theirs.overflows[..] else { panic!("{seed}: {:?}", theirs.overflows) };
            let overflow = listing.events.iter().find(|(_, it)| it.kind == EventKind::Overflow);
            assert_same_path(&listing.addresses[overflow.unwrap().0..], &theirs.ips[gap..], seed);
            compared += 1;
        }
    }
    assert!(compared >= 20, "{compared}");
}
