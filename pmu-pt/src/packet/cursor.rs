//! Stepping from packet to packet, and finding a PSB to start from.

use super::Packet;
use super::parse::{self, Context, PSB};
use crate::{Errata, Error, Options};

/// A cut packet can swallow the start of a PSB, so the search after an error begins this far back.
pub(super) const LOOK_BEHIND: usize = PSB.len() - 1;

/// A place in some bytes, and the state of parsing there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Cursor {
    pub(super) at: usize,
    /// Whether `at` is the start of a packet.
    pub(super) is_synced: bool,
    pub(super) context: Context,
    errata: Errata,
}

impl Cursor {
    pub(super) fn new(options: &Options) -> Self {
        Self {
            at: 0,
            is_synced: options.no_sync,
            context: Context::default(),
            errata: options.errata,
        }
    }

    /// The next packet and its index. `None` means that the rest of the bytes decide nothing.
    #[inline(always)]
    pub(super) fn step(
        &mut self,
        bytes: &[u8],
        is_final: bool,
    ) -> Option<(usize, Result<Packet, Error>)> {
        if !self.is_synced {
            (self.at, self.is_synced) = find_psb(bytes, self.at, is_final);
            if !self.is_synced {
                return None;
            }
        }
        let start = self.at;
        match parse::packet(bytes.get(start..)?, &mut self.context, &self.errata, is_final) {
            Ok((packet, size)) => {
                self.at += size;
                Some((start, Ok(packet)))
            }
            Err(Error::Cut) if !is_final || start == bytes.len() => None,
            Err(error) => {
                (self.at, self.is_synced) = (start.saturating_sub(LOOK_BEHIND), false);
                self.context = Context::default();
                Some((start, Err(error)))
            }
        }
    }
}

/// Where the next PSB is and `true`, or else where to search on when there are more bytes.
#[cold]
fn find_psb(bytes: &[u8], from: usize, is_final: bool) -> (usize, bool) {
    let found = bytes[from..].array_windows().position(|window| *window == PSB);
    let Some(mut start) = found.map(|index| from + index) else {
        return (bytes.len().saturating_sub(LOOK_BEHIND).max(from), false);
    };
    // The payload before a PSB may end in the same pattern, but the packet after it never starts so.
    loop {
        match bytes[start + PSB.len()..] {
            [0x02, 0x82, ..] => start += 2,
            [] | [0x02] => return (start, is_final),
            _ => return (start, true),
        }
    }
}

/// The packets of a whole trace, each with its offset.
#[derive(Clone, Debug)]
#[doc(alias = "pt_packet_decoder")]
pub struct Packets<'a> {
    bytes: &'a [u8],
    cursor: Cursor,
}

impl<'a> Packets<'a> {
    /// Of the options, the errata and `no_sync` matter here.
    pub fn new(trace: &'a [u8], options: &Options) -> Self {
        Self { bytes: trace, cursor: Cursor::new(options) }
    }
}

impl Iterator for Packets<'_> {
    type Item = (usize, Result<Packet, Error>);

    #[inline(always)]
    fn next(&mut self) -> Option<Self::Item> {
        self.cursor.step(self.bytes, true)
    }
}
