//! The packet layer by itself.

use crate::machine::record;
use crate::seeds;
use crate::stream::Stream;
use fastrand::Rng;
use pmu_pt::packet::{Packet, PacketCounter, Packets, Reader, Visitor};
use pmu_pt::{Errata, Error, Options};

fn lines(trace: &[u8]) -> Vec<String> {
    let line = |(_, packet): (usize, Result<Packet, Error>)| {
        packet.map_or_else(|error| error.name().into(), |it| it.to_string())
    };
    Packets::new(trace, &Options::default()).skip(1).map(line).collect()
}

#[test]
fn addresses_of_every_form_are_completed_from_the_last() {
    let addresses =
        [0x1234, 0x5_1234, 0xFFFF_8000_0000_0000, 0xFF11_0000_0000_0000, 0xFF11_7000_0000_0000];
    let mut trace = Stream::default();
    addresses
        .into_iter()
        .fold(trace.psb(), Stream::tip)
        .disable()
        .fup(0xFF11_7000_0000_0002)
        .psb()
        .tip(3);
    let found: Vec<_> = (Packets::new(&trace, &Options::default()))
        .filter_map(|(_, packet)| match packet.unwrap() {
            Packet::Tip(ip) | Packet::Fup(ip) => Some((ip.form(), ip.address().unwrap())),
            _ => None,
        })
        .collect();
    let expected =
        [1, 2, 3, 6, 4].into_iter().zip(addresses).chain([(1, 0xFF11_7000_0000_0002), (1, 3)]);
    assert_eq!(found, expected.collect::<Vec<_>>());
}

#[test]
fn the_same_byte_is_an_item_inside_a_block_and_a_tnt_outside() {
    let mut trace = Stream::default();
    trace
        .psb()
        .raw(&[0x02, 0x63, 0x84, 0x0C, 1, 0, 0, 0, 0x59, 9, 0x14, 2, 0, 0, 0, 0x02, 0x33, 0x0C]);
    let expected = [
        "bbp type=4 bytes=4",
        "bip id=1 payload=0x1",
        "mtc ctc=0x9",
        "bip id=2 payload=0x2",
        "bep ip_bit=0",
        "tnt8 bits=10",
    ];
    assert_eq!(lines(&trace), expected);
}

#[test]
fn a_psb_is_found_though_a_cut_packet_swallows_its_start() {
    let mut trace = Stream::default();
    trace.psb().raw(&[0x19, 1, 2, 3]).psb().tnt("T").raw(&[0x19, 1]);
    assert_eq!(lines(&trace)[1..], ["bad_packet", "psb", "tnt8 bits=1", "cut"]);
}

#[derive(Default)]
struct Kept(Vec<(usize, Result<Packet, Error>)>);

impl Visitor for Kept {
    fn packet(&mut self, position: u64, packet: Result<Packet, Error>) {
        self.0.push((position as usize, packet));
    }

    fn loss(&mut self, position: u64) {
        panic!("nothing was lost at {position}");
    }
}

#[test]
fn the_iterator_the_reader_and_the_counter_agree_on_any_bytes() {
    for seed in seeds(400) {
        let random = &mut Rng::with_seed(seed);
        let mut trace = record(seed, 3000).trace.bytes;
        for _ in 0..random.usize(..200) {
            let at = random.usize(..trace.len());
            let noise = match random.u8(..5) {
                0 => [0x02, 0x82].repeat(random.usize(1..40)),
                1 => vec![0x02, random.u8(..)],
                2 => vec![random.u8(..) | 7, 0x02, 0xF3],
                3 => vec![random.u8(..); random.usize(..40)],
                _ => [0x02, 0x82].repeat(8),
            };
            trace.splice(at..at, noise);
        }
        let mut options = Options::default();
        options.errata =
            Errata::of(random.choice(["6/15", "6/78", "6/85"]).unwrap().parse().unwrap());
        let expected: Vec<_> = Packets::new(&trace, &options).collect();

        let (mut reader, mut kept, mut counter) =
            (Reader::new(&options), Kept::default(), PacketCounter::new(&options));
        let (size, mut position) = (1 << random.u8(1..12), 0);
        while position < trace.len() {
            let piece = &trace[position..trace.len().min(position + random.usize(..size))];
            reader.feed(position as u64, piece, &mut kept);
            counter.feed(position as u64, piece);
            position += piece.len();
        }
        reader.finish(&mut kept);
        counter.finish();
        assert!(kept.0 == expected, "seed {seed}");
        let packets = expected.iter().filter(|(_, packet)| packet.is_ok()).count();
        let errors =
            expected.iter().filter(|(_, packet)| packet.is_err_and(|it| it != Error::Cut)).count();
        assert_eq!(
            (counter.packets(), counter.errors()),
            (packets as u64, errors as u64),
            "seed {seed}"
        );
    }
}
