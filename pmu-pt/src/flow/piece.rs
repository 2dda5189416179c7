//! A stream that comes in parts.

use super::{Decoder, Sink};

/// A part of a stream, cut anywhere.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Piece {
    /// Where it starts, in bytes from the start of tracing.
    pub position: u64,
    /// Its bytes.
    pub bytes: Vec<u8>,
    /// Whether bytes are missing before it. A jump in the positions says so too.
    pub follows_loss: bool,
}

impl Piece {
    /// A piece that follows no marked loss.
    pub fn new(position: u64, bytes: Vec<u8>) -> Self {
        Self { position, bytes, follows_loss: false }
    }
}

impl Decoder<'_> {
    /// Decodes the next piece of the stream.
    pub fn take(&mut self, piece: &Piece, sink: &mut impl Sink) {
        if piece.follows_loss {
            self.lose(piece.position, sink);
        }
        self.feed(piece.position, &piece.bytes, sink);
    }
}
