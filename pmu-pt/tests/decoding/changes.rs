//! Code that changes.

use crate::stream::Stream;
use crate::{BASE, decode, decode_split, image, seeds, story};
use fastrand::Rng;
use pmu_pt::{Code, Decoder, EventKind, Gap, Image, Listing, Options};

/// A one-byte nop three times, or one of three bytes. Then syscall.
const SHORT: [u8; 5] = [0x90, 0x90, 0x90, 0x0F, 0x05];
const LONG: [u8; 5] = [0x0F, 0x1F, 0x00, 0x0F, 0x05];

/// A trace that runs the code at [`BASE`] so many times, and the position before each.
fn passes(count: usize) -> (Stream, Vec<u64>) {
    let mut trace = Stream::default();
    trace.status(None);
    let positions =
        (0..count).map(|_| (trace.position(), trace.enable(BASE).disable()).0).collect();
    (trace, positions)
}

fn instructions(listing: &Listing) -> String {
    story(listing).replace("enabled ", "").replace(" disabled", ";")
}

#[test]
fn each_pass_sees_the_bytes_of_its_moment() {
    let (trace, at) = passes(4);
    let mut image = image(&[0xCC; 5]);
    // A patch of code from before the trace, a load over that, and a patch in the middle of a block.
    image.add(Code::new(BASE, SHORT).during(0..at[1]));
    image.add(Code::new(BASE, LONG).during(at[1]..u64::MAX));
    image.add(Code::new(BASE, SHORT).during(at[2]..u64::MAX));
    image.add(Code::new(BASE + 1, [0x90]).during(0..at[3]));
    image.add(Code::new(BASE + 1, [0x66]).during(at[3]..u64::MAX));
    assert_eq!(instructions(&decode(&image, &trace)), "0 1 2 3; 0 3; 0 1 2 3; 0 1 3;");
}

#[test]
fn lost_bytes_are_a_gap_only_if_they_are_reached_and_decoding_goes_on() {
    let (mut trace, at) = passes(3);
    trace.enable(BASE).stop_at(BASE + 2);
    let mut image = image(&SHORT);
    image.add(Code::lost(BASE + 2, 1).during(at[1]..at[2]));
    image.add(Code::lost(BASE + 2, 1).during(at[2] + 4..u64::MAX));
    let listing = decode(&image, &trace);
    assert_eq!(instructions(&listing), "0 1 2 3; 0 1 gap; 0 1 2 3; 0 1;");
    let gap = listing.failures().next().unwrap();
    assert_eq!((gap.kind, gap.ip), (EventKind::Gap(Gap::Code), Some(BASE + 2)));
}

#[test]
fn a_return_after_lost_code_is_not_guessed() {
    // call 6; nop; 6: lost; 7: ret
    let mut image = image(&[0xE8, 1, 0, 0, 0, 0x90, 0x90, 0xC3]);
    image.add(Code::lost(BASE + 6, 1).during(0..u64::MAX));
    let mut trace = Stream::at(BASE);
    trace.tnt("T").tip(BASE + 5).stop_at(BASE + 7).enable(BASE + 7).tnt("T").stop_at(BASE + 6);
    assert_eq!(story(&decode(&image, &trace)), "0 gap disabled enabled 7 gap disabled");
}

#[test]
fn a_snapshot_starts_at_its_position_and_a_loss_waits_for_a_psb() {
    let (trace, _) = passes(1);
    let mut image = image(&SHORT);
    image.add(Code::new(BASE, LONG).during(5000..u64::MAX));
    let (mut decoder, mut listing) =
        (Decoder::new(&image, &Options::default()), Listing::default());
    let piece = [&trace[19..], &trace[..], &[0x31]].concat();
    decoder.feed(4000, &piece, &mut listing);
    decoder.feed(6000, &piece, &mut listing);
    decoder.lose(6000 + piece.len() as u64, &mut listing);
    decoder.feed(6000 + piece.len() as u64, &piece, &mut listing);
    decoder.finish(&mut listing);
    assert_eq!(instructions(&listing), "0 1 2 3; gap 0 3; gap 0 3;");
}

#[test]
fn address_spaces_keep_their_own_code_and_share_the_rest() {
    let (trace, at) = passes(3);
    let mut image = image(&SHORT);
    image.add(Code::new(BASE, &LONG[..3]).in_space(7));
    image.switch_space(at[1], 7);
    image.switch_space(at[2], 0);
    assert_eq!(instructions(&decode(&image, &trace)), "0 1 2 3; 0 3; 0 1 2 3;");
}

#[test]
fn a_random_log_of_changes_gives_what_the_rule_says() {
    const LENGTH: u64 = 12;
    for seed in seeds(300) {
        let random = &mut Rng::with_seed(seed);
        let (trace, at) = passes(20);
        // Each byte is a nop or a prefix, so the instructions show every one of them.
        let mut image = image(&[[0x90; LENGTH as usize].as_slice(), &[0x0F, 0x05]].concat());
        let mut log = Vec::new();
        for &position in &at {
            for _ in 0..random.u8(..3) {
                let start = random.u64(..LENGTH);
                let bytes: Vec<u8> = (start..random.u64(start + 1..=LENGTH))
                    .map(|_| if random.bool() { 0x90 } else { 0x66 })
                    .collect();
                let is_from = random.u8(..4) == 0;
                let positions = if is_from { position..u64::MAX } else { 0..position };
                image.add(Code::new(BASE + start, bytes.clone()).during(positions));
                log.push((is_from, position, start, bytes));
            }
        }
        let byte = |position: u64, offset: u64| {
            let found = |wanted: bool| {
                let holding =
                    log.iter().filter(move |it| it.0 == wanted && (it.1 <= position) == wanted);
                holding.filter_map(move |it| it.3.get(offset.checked_sub(it.2)? as usize).copied())
            };
            found(true).next_back().or(found(false).next()).unwrap_or(0x90)
        };
        let starts = |&position: &u64| {
            (0..=LENGTH).filter(move |&offset| offset == 0 || byte(position, offset - 1) == 0x90)
        };
        let expected: Vec<_> = at.iter().flat_map(starts).map(|offset| BASE + offset).collect();
        assert_eq!(decode(&image, &trace).addresses, expected, "seed {seed}");
    }
}

#[test]
fn a_site_that_is_patched_very_often_costs_no_more_each_time() {
    let (trace, at) = passes(50_000);
    let version = |(index, &end): (usize, &u64)| {
        Code::new(BASE, if index % 2 == 0 { SHORT } else { LONG }).during(0..end + 4)
    };
    let image: Image = at.iter().enumerate().map(version).collect();
    let listing = decode_split(&image, &Options::default(), &trace, 1 << 16, 2);
    assert_eq!((listing.addresses.len(), listing.failures().count()), (25_000 * 6, 0));
}
