//! The decoder on traces that are written here, for which the answer is known.

mod bts;
mod chains;
mod changes;
mod damage;
mod events;
mod flow;
mod guests;
mod machine;
mod packets;
mod stream;

use pmu_pt::{Code, Decoder, EventKind, Image, Listing, Options, Piece, decode_pieces};
use std::convert::Infallible;

/// Where the code of the short tests is.
const BASE: u64 = 0x1000;

fn image(code: &[u8]) -> Image {
    [Code::new(BASE, code)].into_iter().collect()
}

fn decode_with(image: &Image, options: &Options, trace: &[u8]) -> Listing {
    let mut listing = Listing::default();
    Decoder::new(image, options).decode(trace, &mut listing);
    listing
}

fn decode(image: &Image, trace: &[u8]) -> Listing {
    decode_with(image, &Options::default(), trace)
}

/// Pieces of one byte never reach the fast path, so they check it against the walk.
fn decode_split(
    image: &Image,
    options: &Options,
    trace: &[u8],
    size: usize,
    threads: usize,
) -> Listing {
    let piece =
        |(index, bytes): (usize, &[u8])| Ok(Piece::new((index * size) as u64, bytes.to_vec()));
    let (pieces, mut listing) = (trace.chunks(size).enumerate().map(piece), Listing::default());
    let merge = |part| {
        listing.append(&part);
        Ok::<_, Infallible>(())
    };
    let Ok(()) = decode_pieces(
        image,
        options,
        threads.try_into().unwrap(),
        pieces,
        &Listing::default(),
        merge,
    );
    listing
}

/// Instructions as their distances from [`BASE`] in hex, and events by name, in order.
fn story(listing: &Listing) -> String {
    let mut words: Vec<_> = listing.addresses.iter().map(|it| format!("{:x}", it - BASE)).collect();
    for &(index, event) in listing.events.iter().rev() {
        let name =
            if let EventKind::Error(error) = event.kind { error.name() } else { event.kind.name() };
        words.insert(index, name.into());
    }
    words.join(" ")
}

/// How many seeds a random test takes. `PMU_SEEDS` makes it a soak.
fn seeds(usual: u64) -> std::ops::Range<u64> {
    0..std::env::var("PMU_SEEDS").map_or(usual, |count| count.parse().unwrap())
}
