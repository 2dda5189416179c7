//! Packets from a trace that arrives in pieces, cut anywhere.

use super::Packet;
use super::cursor::{Cursor, LOOK_BEHIND};
use super::parse::Context;
use crate::{Error, Options};

/// Room for what one piece leaves undecided, and for the bytes before that.
const TAIL: usize = 48;
/// So much of the next piece always decides that, and takes parsing well into the piece.
const OVERLAP: usize = 64;

/// Takes what a [`Reader`] finds. Positions count bytes from the start of tracing.
pub trait Visitor {
    /// A packet, or the error in its place.
    fn packet(&mut self, position: u64, packet: Result<Packet, Error>);

    /// Bytes are missing before this position. The next packet is a PSB.
    fn loss(&mut self, position: u64);
}

/// A visitor with a shortcut through the commonest packets.
pub(crate) trait FastPath: Visitor {
    /// Deals with as many whole packets at the start of `bytes` as it likes, and gives their length.
    fn fast_path(&mut self, position: u64, bytes: &[u8], context: &mut Context) -> usize;
}

struct NoFastPath<'a, V>(&'a mut V);

impl<V: Visitor> Visitor for NoFastPath<'_, V> {
    #[inline(always)]
    fn packet(&mut self, position: u64, packet: Result<Packet, Error>) {
        self.0.packet(position, packet);
    }

    fn loss(&mut self, position: u64) {
        self.0.loss(position);
    }
}

impl<V: Visitor> FastPath for NoFastPath<'_, V> {
    #[inline(always)]
    fn fast_path(&mut self, _: u64, _: &[u8], _: &mut Context) -> usize {
        0
    }
}

/// Finds the packets in a stream. How the stream is cut into pieces makes no difference.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reader {
    /// Its index is into `tail`.
    cursor: Cursor,
    tail: [u8; TAIL],
    tail_length: usize,
    /// The position after the last byte that was fed.
    end: Option<u64>,
}

impl Reader {
    /// Of the options, the errata and `no_sync` matter here.
    pub fn new(options: &Options) -> Self {
        Self { cursor: Cursor::new(options), tail: [0; TAIL], tail_length: 0, end: None }
    }

    /// Takes the bytes at a position. If the last ones did not end there, that is a loss.
    pub fn feed(&mut self, position: u64, bytes: &[u8], visitor: &mut impl Visitor) {
        self.feed_with_fast_path(position, bytes, &mut NoFastPath(visitor));
    }

    /// Marks a loss that the positions do not show, before the bytes at `position`.
    pub fn lose(&mut self, position: u64, visitor: &mut impl Visitor) {
        self.finish(visitor);
        visitor.loss(position);
    }

    /// Ends the stream. Whatever is fed after this is read from its first PSB.
    pub fn finish(&mut self, visitor: &mut impl Visitor) {
        let tail = self.tail;
        self.scan(&tail[..self.tail_length], self.tail_position(), true, &mut NoFastPath(visitor));
        (self.cursor.at, self.cursor.is_synced) = (0, false);
        self.cursor.context = Context::default();
        (self.tail, self.tail_length, self.end) = ([0; TAIL], 0, None);
    }

    pub(crate) fn feed_with_fast_path(
        &mut self,
        position: u64,
        bytes: &[u8],
        visitor: &mut impl FastPath,
    ) {
        if self.end.is_some_and(|end| end != position) {
            self.lose(position, visitor);
        }
        self.end = Some(position);

        let (old, new) = (self.tail_length, bytes.len().min(OVERLAP));
        let mut seam = [0; TAIL + OVERLAP];
        seam[..old].copy_from_slice(&self.tail[..old]);
        seam[old..][..new].copy_from_slice(&bytes[..new]);
        let mut scanned = &seam[..old + new];
        self.scan(scanned, self.tail_position(), false, visitor);
        if new < bytes.len() {
            self.cursor.at -= old;
            scanned = bytes;
            self.scan(scanned, position, false, visitor);
        }

        let dropped = self.cursor.at.saturating_sub(LOOK_BEHIND);
        (self.tail, self.tail_length) = ([0; TAIL], scanned.len() - dropped);
        self.tail[..self.tail_length].copy_from_slice(&scanned[dropped..]);
        self.cursor.at -= dropped;
        self.end = Some(position.wrapping_add(bytes.len() as u64));
    }

    /// The position after the last byte that was fed.
    #[cfg(feature = "flow")]
    pub(crate) fn end(&self) -> u64 {
        self.end.unwrap_or(0)
    }

    fn tail_position(&self) -> u64 {
        self.end.unwrap_or(0).wrapping_sub(self.tail_length as u64)
    }

    fn scan(&mut self, bytes: &[u8], base: u64, is_final: bool, visitor: &mut impl FastPath) {
        let mut cursor = self.cursor;
        loop {
            if cursor.is_synced && cursor.context.item_bytes == 0 {
                let position = base.wrapping_add(cursor.at as u64);
                cursor.at += visitor.fast_path(position, &bytes[cursor.at..], &mut cursor.context);
            }
            let Some((index, packet)) = cursor.step(bytes, is_final) else { break };
            visitor.packet(base.wrapping_add(index as u64), packet);
        }
        self.cursor = cursor;
    }
}
