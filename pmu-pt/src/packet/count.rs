//! Counting packets, which needs their lengths but not their payloads.
//!
//! A loop that branches on each header mispredicts about once a packet. So the common packets go
//! through an automaton instead, whose state is the number of bytes left in the packet. All of a
//! byte's transitions fit in one word, and a step is one shift.

use super::parse::{self, Context, EXTENDED};
use super::reader::FastPath;
use super::{Packet, Reader, Visitor};
use crate::{Error, Options};

/// A state is the place of its field, of six bits, in a word of transitions. The one between packets
/// is the only odd one, so that counting is an addition.
const BETWEEN: u64 = 55;
const IN_CYC: u64 = 48;
/// The packet is one for the full parser. There is no way out of this state.
const RARE: u64 = 0;

/// The state with so many bytes left in the packet, up to 7.
const fn left(bytes: u64) -> u64 {
    if bytes == 0 { BETWEEN } else { bytes * 6 }
}

static TRANSITIONS: [u64; 256] = {
    let mut table = [0; 256];
    let mut index = 0;
    while index < table.len() {
        let byte = index as u8;
        let as_header = match (byte, byte & 0x1F, parse::ip_packet_size(byte >> 5) as u64) {
            (EXTENDED, ..) => RARE,
            _ if byte & 1 == 0 || byte & 7 == 3 => BETWEEN,
            _ if byte & 7 == 7 => IN_CYC,
            (parse::MTC, ..) => left(1),
            (parse::TSC, ..) => left(7),
            (_, parse::TIP | parse::TIP_PGE | parse::TIP_PGD | parse::FUP, size @ 1..=8) => {
                left(size - 1)
            }
            _ => RARE,
        };
        // A longer CYC may be too long, and one that goes on with this byte may be an erratum.
        let in_cyc = if byte & 1 == 0 && byte != EXTENDED { BETWEEN } else { RARE };
        table[index] = as_header << BETWEEN | in_cyc << IN_CYC;
        let mut bytes = 1;
        while bytes < 8 {
            table[index] |= left(bytes - 1) << left(bytes);
            bytes += 1;
        }
        index += 1;
    }
    table
};

/// Counts the packets of a stream, several times faster than a [`Visitor`] could.
#[derive(Clone, Debug)]
pub struct PacketCounter {
    reader: Reader,
    totals: Totals,
}

#[derive(Clone, Debug, Default)]
struct Totals {
    packets: u64,
    errors: u64,
    first_error: Option<(u64, Error)>,
}

impl PacketCounter {
    /// Of the options, the errata and `no_sync` matter here.
    pub fn new(options: &Options) -> Self {
        Self { reader: Reader::new(options), totals: Totals::default() }
    }

    /// As [`Reader::feed`].
    pub fn feed(&mut self, position: u64, bytes: &[u8]) {
        self.reader.feed_with_fast_path(position, bytes, &mut self.totals);
    }

    /// As [`Reader::finish`].
    pub fn finish(&mut self) {
        self.reader.finish(&mut self.totals);
    }

    /// The packets so far. Each byte of padding is one.
    pub fn packets(&self) -> u64 {
        self.totals.packets
    }

    /// The errors so far, apart from packets cut by the end of the stream.
    pub fn errors(&self) -> u64 {
        self.totals.errors
    }

    /// The first of those, and its position.
    pub fn first_error(&self) -> Option<(u64, Error)> {
        self.totals.first_error
    }
}

impl Visitor for Totals {
    fn packet(&mut self, position: u64, packet: Result<Packet, Error>) {
        match packet {
            Ok(_) => self.packets += 1,
            Err(Error::Cut) => {}
            Err(error) => {
                self.errors += 1;
                self.first_error.get_or_insert((position, error));
            }
        }
    }

    fn loss(&mut self, _: u64) {}
}

#[inline(always)]
fn step(state: u64, byte: u8) -> u64 {
    TRANSITIONS[usize::from(byte)].wrapping_shr(state as u32)
}

/// Whether all eight bytes are packets by themselves: even, and not [`EXTENDED`].
#[inline(always)]
fn are_single(bytes: [u8; 8]) -> bool {
    const ONES: u64 = u64::MAX / 255;
    let word = u64::from_le_bytes(bytes);
    let other = word ^ (ONES * EXTENDED as u64);
    word & ONES | other.wrapping_sub(ONES) & !other & (ONES << 7) == 0
}

impl FastPath for Totals {
    fn fast_path(&mut self, _: u64, bytes: &[u8], _: &mut Context) -> usize {
        let (mut at, mut state, mut ended) = (0, BETWEEN, 0);
        // The last group is left to the loop below, so that the packet in hand ends in `bytes`.
        for group in bytes[..bytes.len().saturating_sub(8)].as_chunks::<16>().0 {
            let (mut next, mut count) = (state, 16);
            // In this order the branch is predictable, on a trace of either kind.
            if !group.as_chunks().0.iter().all(|&half| are_single(half)) || state != BETWEEN {
                count = 0;
                for &byte in group {
                    next = step(next, byte);
                    count += next & 1;
                }
            }
            if next & 63 == RARE {
                break;
            }
            (at, state, ended) = (at + 16, next & 63, ended + count);
        }

        let mut boundary = at - usize::from(state == IN_CYC);
        for (index, &byte) in bytes.iter().enumerate().skip(at) {
            state = step(state, byte) & 63;
            match state {
                BETWEEN => (boundary, ended) = (index + 1, ended + 1),
                RARE => break,
                _ => {}
            }
        }
        self.packets += ended;
        boundary
    }
}
