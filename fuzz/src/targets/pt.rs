//! The input is the decoder's options, some code, and a trace of it.

use super::log;
use crate::bytes::Bytes;
use crate::consumers::Contents;
use pmu_pt::packet::{Packet, PacketCounter, Packets, PebsRecords, Reader, Visitor};
use pmu_pt::{
    Code, Decoder, Errata, Error, Event, Image, Listing, Options, Piece, Run, Sink, Tally,
    decode_pieces,
};
use pmu_trace::{CodeBytes, What};
use std::convert::Infallible;

const BASE: u64 = 0x10_0000;

pub(super) fn check(mut input: Bytes<'_>) {
    let mut options = Options::default();
    let (is_filtered, is_rewritten, has_threads);
    [
        options.no_sync,
        options.resync,
        options.ticks,
        options.interrupt_flag,
        options.timing.relative,
        is_filtered,
        is_rewritten,
        has_threads,
    ] = input.flags();
    let cpu = input.choice(&["6/15", "6/61", "6/78", "6/85", "6/92", "6/106", "6/143"]);
    options.errata = Errata::of(cpu.parse().unwrap());
    options.filters[0] = is_filtered.then_some(BASE..=BASE + 16);
    let timing = &mut options.timing;
    (timing.mtc_frequency, timing.nominal_ratio) = (input.byte() % 16, input.byte());
    timing.tsc_to_crystal = (input.byte().into(), input.byte().into());
    let (piece, length) = (usize::from(input.byte()) + 1, input.byte());
    let code = input.take(length.into());
    let mut image = Image::from_iter([Code::new(BASE, code)]);
    if is_rewritten {
        image.add(Code::new(BASE, &code[code.len() / 2..]).during(40..80));
        image.add(Code::lost(BASE + 8, 4).during(100..120));
    }
    check_packets(input.0, &options, piece);
    check_flow(input.0, &image, &options, (piece, if has_threads { 2 } else { 1 }));
    options.no_tnt = true;
    check_flow(input.0, &image, &options, (piece, 1));

    // Each pair of bytes becomes a record of BTS, whose addresses are near the code or withheld.
    (options.no_tnt, options.is_bts) = (false, true);
    let address = |byte: u8| if byte == 0xFF { 0 } else { BASE + u64::from(byte) };
    let records = input
        .0
        .as_chunks()
        .0
        .iter()
        .take(100)
        .flat_map(|&[from, to]| [address(from), address(to), 0]);
    check_flow(&Vec::from_iter(records.flat_map(u64::to_le_bytes)), &image, &options, (piece, 1));
}

struct Found(Vec<(u64, Result<Packet, Error>)>);

impl Visitor for Found {
    fn packet(&mut self, position: u64, packet: Result<Packet, Error>) {
        self.0.push((position, packet));
    }

    fn loss(&mut self, position: u64) {
        panic!("nothing was lost at {position}");
    }
}

/// The iterator, the reader of pieces and the counter's automaton agree.
fn check_packets(trace: &[u8], options: &Options, piece: usize) {
    let whole: Vec<_> = Packets::new(trace, options).map(|(at, it)| (at as u64, it)).collect();
    let (mut reader, mut found) = (Reader::new(options), Found(Vec::new()));
    for (bytes, position) in trace.chunks(piece).zip((0..).step_by(piece)) {
        reader.feed(position, bytes, &mut found);
    }
    reader.finish(&mut found);
    assert_eq!(found.0, whole);

    let mut counter = PacketCounter::new(options);
    counter.feed(0, trace);
    counter.finish();
    let packets = whole.iter().filter_map(|(_, packet)| packet.as_ref().ok());
    let mut records = PebsRecords::default();
    for packet in packets.clone() {
        assert!(records.advance(packet).is_none_or(|record| record.branches().count() <= 30));
    }
    assert_eq!(counter.packets(), packets.map(Packet::to_string).count() as u64);
}

/// A sink that the decoder uses chains for.
#[derive(Default)]
struct ByBlocks(Listing, Tally);

impl Sink for ByBlocks {
    const READS_ADDRESSES: bool = false;

    fn run(&mut self, run: Run<'_>) {
        self.0.run(run);
        self.1.run(run);
    }

    fn event(&mut self, event: &Event) {
        self.0.event(event);
        self.1.event(event);
    }
}

/// Pieces of one byte never reach the fast path, and threads each start from a guess.
fn check_flow(trace: &[u8], image: &Image, options: &Options, split: (usize, usize)) {
    let (mut whole, mut decoder) = (Listing::default(), Decoder::new(image, options));
    decoder.decode(trace, &mut whole);
    // Chains are made the second time, and used the third.
    for _ in 0..3 {
        let mut sink = ByBlocks::default();
        decoder.decode(trace, &mut sink);
        let ByBlocks(listing, count) = sink;
        assert!(listing == whole, "chains decode otherwise");
        assert_eq!(count.instructions, whole.addresses.len() as u64);
        assert_eq!(count.failures, whole.failures().count() as u64);
    }
    whole.events.iter().for_each(|(_, event)| drop(event.to_string()));
    for (size, threads) in [(1, 1), split] {
        let pieces = trace.chunks(size).zip((0..).step_by(size));
        let pieces = pieces.map(|(bytes, position)| Ok(Piece::new(position, bytes.to_vec())));
        let (threads, mut listing) = (threads.try_into().unwrap(), Listing::default());
        let Ok(()) = decode_pieces(image, options, threads, pieces, &Listing::default(), |part| {
            listing.append(&part);
            Ok::<_, Infallible>(())
        });
        assert!(listing == whole, "pieces of {size} bytes on {threads} threads decode otherwise");
    }
}

pub(super) fn seeds() -> Vec<Vec<u8>> {
    let (mut looping, mut simulated) = (Vec::new(), Vec::new());
    for record in Contents::of(log::BINARY).records {
        match record.what {
            What::Trace(chunk) => simulated.extend(chunk.bytes),
            What::Code(version) => {
                if let CodeBytes::Kept(bytes) = version.bytes {
                    looping = bytes;
                }
            }
            _ => {}
        }
    }
    // nop; jnz 0; call 15; jmp rax; syscall; nop; ptwrite eax; mov cr3, rax; hlt; ret
    let code =
        b"\x90\x75\xFD\xE8\x05\0\0\0\xFF\xE0\x0F\x05\x90\xF3\x0F\xAE\xE0\x0F\x22\xD8\xF4\xC3";
    // PSB, TSC, TMA, CBR, MODE, FUP, PSBEND, and some branches.
    let status: &[u8] = b"\x19\x01\0\0\0\0\0\0\x02\x73\x01\0\0\0\0\x02\x03\x20\0\x99\x01\
        \x5D\0\0\x10\0\x02\x23\xFE";
    let others: [&[u8]; 12] = [
        b"\x02\xA3\xFF\xFF\xFF\x7F\0\0\x06\x2D\0\0\x59\x02\x0F\x02",
        b"\x04\x02\x92\x01\0\0\0\x3D\x0D\0\x02\x43\x10\0\0\0\0\0\x06",
        b"\x3D\x01\0\x01\x99\x02\x31\0\0\x1E\x02\x83",
        b"\x02\xF3\x5D\0\0\x10\0\x1E",
        b"\x99\x21\x3D\0\0\x0E\x99\x22\x3D\0\0\x2D\x03\0",
        b"\x02\xC8\x01\0\0\0\0\x02\xC3\x88\0\0\0\0\0\0\0\0",
        b"\x02\xC2\x20\0\0\0\x01\0\0\0\x02\x22\0\x10\x02\xE2\x3D\0\0\x02\xA2\0\x01\0\0\0",
        b"\x02\x63\x84\x0C\x01\0\0\0\x02\xB3\x3D\0\0",
        b"\x02\x53\0\x01\0\0\0\0\0\0\0\x02\x13\x81\x0E\x3D\0\0\x2D\x03\0",
        b"\xD9\xC0\x01\x02\0\x3D\0\0",
        b"\x04\x2D\x0A\0\x21\x0C\0\x31\x0C\0",
        &[0xFE; 100],
    ];
    let psb = [0x02, 0x82].repeat(8);
    let traces = others.map(|rest| (&code[..], [&psb, status, rest, &psb, status].concat()));
    let seed = |((code, trace), cpu): ((&[u8], Vec<u8>), u8)| {
        [&[0, cpu, 3, 20, 2, 100, 30, code.len() as u8], code, &trace].concat()
    };
    traces.into_iter().chain([(&looping[..], simulated)]).zip(0..).map(seed).collect()
}
