//! Traces that repeat themselves, which the decoder follows by chains of routes.

use crate::machine::{Recording, record_repeating};
use crate::stream::Stream;
use crate::{BASE, decode_split, seeds};
use pmu_pt::{Code, Decoder, Event, Image, Listing, Options, Run, Sink};

#[derive(Default)]
struct ByBlocks {
    listing: Listing,
    runs: usize,
}

impl Sink for ByBlocks {
    const READS_ADDRESSES: bool = false;

    fn run(&mut self, run: Run<'_>) {
        self.listing.run(run);
        self.runs += 1;
    }

    fn event(&mut self, event: &Event) {
        self.listing.event(event);
    }
}

/// It must be what the walk gives.
#[track_caller]
fn decode_by_blocks(image: &Image, trace: &[u8]) -> ByBlocks {
    let (options, mut sink) = (Options::default(), ByBlocks::default());
    Decoder::new(image, &options).decode(trace, &mut sink);
    assert!(sink.listing == decode_split(image, &options, trace, 1, 1));
    sink
}

#[test]
fn random_programs_that_repeat_themselves_decode_to_what_ran() {
    for seed in seeds(60) {
        let Recording { trace, image, truth } = record_repeating(seed, 60_000);
        assert!(decode_by_blocks(&image, &trace).listing.addresses == truth, "seed {seed}");
    }
}

const OTHER_CALLER: u64 = BASE + 7;
const LOOP: u64 = BASE + 0x11;
/// The distance to a second copy of the code, which a short TIP cannot reach.
const FAR: u64 = 0x1_0000;
const BACK: u64 = BASE + FAR + 0x14;

fn two_callers() -> Image {
    // 0: call f; jmp rax; 7: call f; nop; jmp rax; f: jmp rax; 11: jz 11; ret; 14: jmp to the first copy's 11
    let code =
        b"\xE8\x0A\0\0\0\xFF\xE0\xE8\x03\0\0\0\x90\xFF\xE0\xFF\xE0\x74\xFE\xC3\xE9\xF8\xFF\xFE\xFF";
    [BASE, BASE + FAR].map(|at| Code::new(at, *code)).into_iter().collect()
}

/// The last `turn` has the bytes of the earlier ones, at the same address, but has come there in another way. A
/// TSC makes a chain begin just there.
fn with_another_last_turn(arrive: fn(&mut Stream, bool), turn: fn(&mut Stream)) -> ByBlocks {
    let mut trace = Stream::default();
    for is_last in [false, false, false, false, true] {
        arrive(&mut trace, is_last);
        turn(trace.raw(&[0xFE, 0x19, 1, 0, 0, 0, 0, 0, 0, 0xFE]));
        trace.raw(&[0xFE; 40]).tnt("NT").raw(&[0; 40]);
    }
    decode_by_blocks(&two_callers(), &trace)
}

#[test]
fn the_same_bytes_return_to_another_caller() {
    let decoded = with_another_last_turn(
        |trace, is_last| {
            _ = trace.status(Some(if is_last { OTHER_CALLER } else { BASE })).tip(LOOP)
        },
        |trace| _ = trace.tnt("NT").tip(LOOP),
    );
    assert!(decoded.listing.addresses.contains(&(OTHER_CALLER + 5)));
}

#[test]
fn a_return_that_found_the_stack_empty_takes_an_address_from_one_that_is_not() {
    let decoded = with_another_last_turn(
        |trace, is_last| _ = trace.status(Some(if is_last { BASE } else { LOOP - 2 })).tip(LOOP),
        |trace| _ = trace.tnt("N").tip(LOOP),
    );
    // No call is left for the compressed return that ends each turn.
    assert_eq!(decoded.listing.failures().count(), 5);
}

#[test]
fn a_short_tip_leads_elsewhere_after_another_address() {
    let decoded = with_another_last_turn(
        |trace, is_last| _ = trace.status(Some(if is_last { BACK } else { LOOP })),
        |trace| _ = trace.tnt("N").raw(&[0x2D, 0x11, 0x10]),
    );
    assert!(decoded.listing.addresses.contains(&(LOOP + FAR)));
}

#[test]
fn a_loop_comes_in_far_fewer_runs_than_packets() {
    let runs = decode_by_blocks(&two_callers(), Stream::at(LOOP).raw(&[0xFE; 10_000])).runs;
    assert!(runs < 1000, "{runs}");
}
