//! Following branches.

use crate::machine::{Recording, record};
use crate::stream::Stream;
use crate::{BASE, decode, decode_split, decode_with, image, seeds, story};
use pmu_pt::{
    Batch, Code, Decoder, Event, Exit, Image, Options, Piece, Run, Sink, Tally, decode_pieces,
};
use std::sync::Mutex;
use std::thread::{self, ThreadId};

pub(crate) fn timed() -> Options {
    let mut options = Options::default();
    options.timing.tsc_to_crystal = (7, 2);
    options
}

#[test]
fn random_programs_decode_to_what_ran_however_the_trace_is_cut_and_on_any_threads() {
    for seed in seeds(60) {
        let Recording { trace, image, truth } = record(seed, 40_000);
        let mut options = timed();
        options.ticks = seed % 2 == 0;
        let whole = decode_with(&image, &options, &trace);
        assert_eq!(whole.failures().next(), None, "seed {seed}");
        assert!(whole.addresses == truth, "seed {seed}");
        for (size, threads) in [(1, 1), (77, 1), (1500, 2), (4000, 3)] {
            let split = decode_split(&image, &options, &trace, size, threads);
            assert!(split == whole, "seed {seed}, in pieces of {size} on {threads} threads");
        }
        let mut count = Tally::default();
        Decoder::new(&image, &options).decode(&trace, &mut count);
        assert_eq!(count.instructions, truth.len() as u64, "seed {seed}");
    }
}

/// Notes on which thread its instructions were decoded.
#[derive(Clone)]
struct Witness<'a>(&'a Mutex<Vec<(ThreadId, u64)>>);

impl Sink for Witness<'_> {
    fn run(&mut self, run: Run<'_>) {
        self.0.lock().unwrap().push((thread::current().id(), run.instruction_count()));
    }

    fn event(&mut self, _: &Event) {}
}

impl Batch for Witness<'_> {
    fn is_full(&self) -> bool {
        false
    }
}

#[test]
fn workers_decode_nearly_all_of_a_sound_trace() {
    for seed in 0..6 {
        let Recording { trace, image, truth } = record(seed, 500_000);
        let size = 24 << 10;
        let pieces = trace.chunks(size).enumerate();
        let pieces = pieces
            .map(|(index, bytes)| Ok::<_, ()>(Piece::new((index * size) as u64, bytes.into())));
        let (seen, two) = (Mutex::default(), 2.try_into().unwrap());
        decode_pieces(&image, &timed(), two, pieces, &Witness(&seen), |_| Ok(())).unwrap();
        let seen = seen.into_inner().unwrap();
        let here: u64 =
            seen.iter().filter(|it| it.0 == thread::current().id()).map(|it| it.1).sum();
        assert!(here < 100, "seed {seed}: {here} of {} on the calling thread", truth.len());
    }
}

#[test]
fn an_error_of_the_consumer_ends_all_threads() {
    let Recording { trace, image, .. } = record(1, 20_000);
    let length = trace.position();
    let endless = (0..).map(|index| Ok(Piece::new(index * length, trace.to_vec())));
    let four = 4.try_into().unwrap();
    let result = decode_pieces(&image, &timed(), four, endless, &Tally::default(), |_| Err("full"));
    assert_eq!(result, Err("full"));
}

#[derive(Default)]
struct Blocks(Vec<(u64, u64, Exit, u8)>);

impl Sink for Blocks {
    // Which must make no difference to what it is given.
    const READS_ADDRESSES: bool = false;

    fn run(&mut self, run: Run<'_>) {
        assert!(run.addresses().eq(run.blocks().flat_map(|block| block.addresses()).copied()));
        self.0.extend(
            run.blocks().map(|it| (it.start() - BASE, it.end() - BASE, it.exit(), run.bits())),
        );
    }

    fn event(&mut self, _: &Event) {}
}

#[test]
fn blocks_say_how_they_end() {
    // nop; call 8; syscall; 8: jz a; a: ret
    let image = image(&[0x90, 0xE8, 2, 0, 0, 0, 0x0F, 0x05, 0x74, 0, 0xC3]);
    let mut blocks = Blocks::default();
    let mut trace = Stream::at(BASE);
    Decoder::new(&image, &timed()).decode(trace.tnt("NT").disable().raw(&[0; 99]), &mut blocks);
    let expected = [
        (0, 6, Exit::Call),
        (8, 10, Exit::Conditional),
        (10, 11, Exit::Return),
        (6, 8, Exit::FarCall),
    ];
    assert_eq!(blocks.0, expected.map(|(start, end, exit)| (start, end, exit, 64)));
}

#[test]
fn the_same_bytes_decode_by_the_mode_of_their_moment() {
    // 64 bits: movabs. 32 bits: dec, mov and four nops. 16 bits: dec, mov and six. Then jmp far.
    let image = image(&[0x48, 0xB8, 0, 0, 0x90, 0x90, 0x90, 0x90, 0x90, 0x90, 0xFF, 0x28]);
    let mut trace = Stream::at(BASE);
    trace.mode(32).tip(BASE).mode(16).tip(BASE).mode(64).tip(BASE).disable();
    assert_eq!(
        story(&decode(&image, &trace)),
        "0 a exec_mode 0 1 6 7 8 9 a exec_mode 0 1 4 5 6 7 8 9 a exec_mode 0 a disabled"
    );
}

#[test]
fn a_branch_in_16_bit_code_keeps_the_base_of_its_segment() {
    // nop; jnz 0, with a displacement of 16 bits.
    let image = Image::from_iter([Code::new(0xF_FFF0, [0x90, 0x0F, 0x85, 0xFB, 0xFF])]);
    let mut trace = Stream::default();
    trace.status(None).mode(16).enable(0xF_FFF0).tnt("T").stop_at(0xF_FFF1);
    assert_eq!(decode(&image, &trace).addresses, [0xF_FFF0, 0xF_FFF1, 0xF_FFF0]);
}

#[test]
fn instructions_of_apx_have_their_lengths() {
    let code: [&[u8]; 6] = [
        &[0xD5, 0x58, 0x01, 0xC8],                         // add r16, r17
        &[0xD5, 0x18, 0xB8, 1, 2, 3, 4, 5, 6, 7, 8],       // mov r16, imm64
        &[0xD5, 0xD8, 0xAF, 0x41, 0x08],                   // imul r16, [r17 + 8]
        &[0x62, 0xF4, 0xFC, 0x18, 0x81, 0xC1, 1, 2, 3, 4], // add rax, rcx, imm32
        &[0x62, 0xF4, 0x7C, 0x18, 0xFF, 0xF1],             // push2 rax, rcx
        &[0xD5, 0x10, 0xFF, 0xE0],                         // jmp r16
    ];
    let listing = decode(&image(&code.concat()), Stream::at(BASE).tip(BASE).stop_at(BASE));
    assert_eq!(story(&listing), "0 4 f 14 1e 24 disabled");
}

#[test]
fn recursion_deeper_than_the_processor_remembers_returns_by_tips() {
    // 0: jz 7; call 0; 7: ret
    let image = image(&[0x74, 5, 0xE8, 0xF9, 0xFF, 0xFF, 0xFF, 0xC3]);
    let mut trace = Stream::at(BASE);
    (0..500).for_each(|_| _ = trace.tnt("NNNNNN"));
    trace.tnt("T").tnt(&"T".repeat(32)).tnt(&"T".repeat(32));
    (64..3000).for_each(|_| _ = trace.tip(BASE + 7));
    let listing = decode(&image, trace.stop_at(BASE + 7));
    assert_eq!((listing.addresses.len(), listing.failures().count()), (3 * 3000 + 1, 0));
    assert!(decode_split(&image, &Options::default(), &trace, 1, 1) == listing);
}

#[test]
fn more_code_than_the_cache_holds_is_decoded_all_the_same() {
    // Each block is a jnz to the next, and gets a route of its own.
    let (blocks, end) = (400_000, BASE + 800_000);
    let image = image(&[[0x75, 0].repeat(blocks), vec![0xFF, 0xE0]].concat());
    let mut trace = Stream::at(BASE);
    for _ in 0..2 {
        (0..blocks).for_each(|_| _ = trace.tnt("T"));
        trace.tip(BASE);
    }
    let listing = decode(&image, trace.stop_at(BASE));
    let lap = (BASE..=end).step_by(2);
    assert!(listing.addresses.into_iter().eq(lap.clone().chain(lap)));
}
