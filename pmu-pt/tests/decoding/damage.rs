//! Traces and images that are wrong.

use crate::flow::timed;
use crate::machine::{Recording, record};
use crate::stream::Stream;
use crate::{BASE, decode, decode_split, decode_with, image, seeds, story};
use fastrand::Rng;
use pmu_pt::{Code, Errata, Error, EventKind, Image};

#[test]
fn a_loop_without_packets_is_an_error_and_the_next_psb_is_a_fresh_start() {
    // 0: jmp 0; 2: jmp 4; 4: jmp 2; 6: call 6; b: nop
    let image = image(&[0xEB, 0xFE, 0xEB, 0, 0xEB, 0xFC, 0xE8, 0xFB, 0xFF, 0xFF, 0xFF, 0x90]);
    for start in [0, 2, 6] {
        let at = || Stream::at(BASE + start);
        let ptwrite = [0x02, 0x12, 0, 0, 0, 0];
        for mut trace in [
            at().tnt("T"),
            at().tip(BASE),
            at().disable(),
            at().stop_at(9),
            at().raw(&ptwrite),
            &mut at(),
        ]
        .map(|it| it.clone())
        {
            trace.raw(&[0; 99]).status(Some(BASE + 11)).stop_at(BASE + 12);
            let story = story(&decode(&image, &trace));
            assert!(story.ends_with(" endless_loop b disabled") && story.len() < 40, "{story}");
        }
    }
}

#[test]
fn an_interrupt_ends_a_jump_to_itself_without_an_error() {
    let listing = decode(&image(&[0x90, 0xEB, 0xFE]), Stream::at(BASE).stop_at(BASE + 1));
    assert_eq!(story(&listing), "0 disabled");
}

#[test]
fn damage_is_reported_at_its_offset() {
    let mut trace = Stream::at(BASE);
    let offset = trace.tnt("T").position();
    trace.raw(&[0x02, 0xFF]).tnt("T").status(Some(BASE)).tnt("N");
    let listing = decode(&image(&[0x75, 0xFE]), &trace);
    assert_eq!(story(&listing), "0 bad_opc 0 end_of_trace");
    assert_eq!(listing.events[0].1.position, offset);
}

#[test]
fn code_at_the_end_of_memory_or_of_its_section_is_no_trouble() {
    for (code, error) in [
        (&[0x90, 0x90][..], Error::NoCode),
        (&[0x90, 0xE9], Error::NoCode),
        (&[0x90, 0x06, 0x90, 0x90], Error::BadInstruction),
    ] {
        let start = (code.len() as u64).wrapping_neg();
        let listing = decode(
            &Image::from_iter([Code::new(start, code)]),
            Stream::at(start).tnt("T").raw(&[0; 99]),
        );
        assert_eq!(
            (listing.addresses[0], listing.events[0].1.kind),
            (start, EventKind::Error(error))
        );
    }
}

#[test]
fn a_cut_trace_gives_the_start_or_the_end_of_what_ran_and_no_error() {
    // Each seed makes hundreds of decoders, so a soak takes fewer here.
    for seed in seeds(8).take(200) {
        let Recording { trace, image, truth } = record(seed, 1500);
        for length in 0..trace.len() {
            let start = decode(&image, &trace[..length]);
            assert!(
                truth.starts_with(&start.addresses) && start.failures().count() == 0,
                "{seed}: {length}"
            );
            // With the positions as they were.
            let end = decode(&image, &[&vec![0xFF; length], &trace[length..]].concat());
            assert!(
                truth.ends_with(&end.addresses) && end.failures().count() == 0,
                "{seed}: {length}"
            );
        }
    }
}

/// Spoils a trace with noise, with holes, and with packets that are valid but out of place.
fn corrupt(random: &mut Rng, trace: &mut Vec<u8>) {
    const HEADERS: [u8; 16] = [
        0x82, 0x23, 0xF3, 0x83, 0xA3, 0x43, 0xC8, 0x12, 0x92, 0xE2, 0xC2, 0x22, 0x13, 0x53, 0x63,
        0xB3,
    ];
    for _ in 0..random.usize(1..60) {
        let at = random.usize(..trace.len() - 20);
        match random.u8(..6) {
            0 => trace[at] ^= 1 << random.u8(..8),
            1 => random.fill(&mut trace[at..][..8]),
            2 => _ = trace.drain(at..at + random.usize(..20)),
            3 => _ = trace.splice(at..at, [0x02, random.choice(HEADERS).unwrap()]),
            4 => _ = trace.splice(at..at, [0x99, random.u8(..) & 0x27, 0x3D, random.u8(..), 0]),
            _ => _ = trace.splice(at..at, [0xD9, random.u8(..), 1, random.u8(..), 0]),
        }
    }
}

#[test]
fn a_corrupt_trace_decodes_alike_on_every_path_and_recovers() {
    let mut failures = 0;
    for seed in seeds(150) {
        let Recording { trace, mut image, truth } = record(seed, 10_000);
        let (random, mut options, mut bytes) = (&mut Rng::with_seed(seed), timed(), trace.to_vec());
        corrupt(random, &mut bytes);
        options.errata = Errata::of(
            random.choice(["6/15", "6/61", "6/78", "6/85", "6/92"]).unwrap().parse().unwrap(),
        );
        (options.resync, options.ticks, options.no_sync) =
            (random.bool(), random.bool(), random.bool());
        image.add(Code::lost(truth[5000], 1).during(300..900));
        image.add(Code::new(BASE, [0x90; 2]));
        bytes.extend([0; 16]);
        bytes.extend(Stream::default().overflow().status(Some(BASE)).stop_at(BASE + 2).iter());

        let whole = decode_with(&image, &options, &bytes);
        assert!(whole.addresses.ends_with(&[BASE, BASE + 1]), "seed {seed}");
        for (size, threads) in [(1, 1), (900, 3)] {
            assert!(
                decode_split(&image, &options, &bytes, size, threads) == whole,
                "seed {seed}: {size}"
            );
        }
        failures += whole.failures().count();
    }
    assert!(failures > seeds(150).count());
}
