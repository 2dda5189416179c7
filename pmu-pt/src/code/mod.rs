//! The image, decoded once and kept: instructions, blocks of them, routes through the blocks, and chains of routes.

mod blocks;
mod chains;
mod instruction;
mod route;
mod routes;
mod run;

pub(crate) use blocks::{Blocks, Ending, Unreadable};
pub(crate) use chains::{CHAIN_BYTES, CHAIN_RETURNS, ChainEnd, ChainKey, StackChange};
pub(crate) use instruction::{Class, Mode};
pub(crate) use route::{Finish, LONGEST_ROUTE, Route};
pub(crate) use routes::{Routes, Row};
pub use run::{Block, Exit, Run};
pub(crate) use run::{Setting, Span};

use crate::Image;
use std::ops::Range;

/// When a cache grows past this many bytes, it starts afresh.
const BUDGET: usize = 32 << 20;

/// What one decoder has learnt about an image. It never changes what is decoded, only how fast.
pub(crate) struct Cache<'a> {
    pub(crate) blocks: Blocks<'a>,
    pub(crate) routes: Routes,
    /// The positions and the mode for which the cache is set.
    steady: Range<u64>,
    mode: Mode,
}

impl<'a> Cache<'a> {
    pub(crate) fn new(image: &'a Image) -> Self {
        let mode = Mode::Bits64;
        Self {
            blocks: Blocks::new(image, 0, mode),
            routes: Routes::new(),
            steady: image.steady_around(0),
            mode,
        }
    }

    /// Sets the cache for a position and a mode. It gives the next position at which code changes.
    #[inline]
    pub(crate) fn move_to(&mut self, position: u64, mode: Mode) -> u64 {
        if !self.steady.contains(&position) || mode != self.mode {
            (self.steady, self.mode) = (self.blocks.image().steady_around(position), mode);
            if self.blocks.move_to(position, mode) {
                self.routes.clear();
            }
        }
        self.steady.end
    }

    pub(crate) fn is_full(&self) -> bool {
        self.blocks.bytes() + self.routes.bytes() > BUDGET
    }

    /// Forgets everything if there is too much. Call it only while holding no index into the cache.
    pub(crate) fn trim(&mut self) {
        if self.is_full() {
            self.routes = Routes::new();
            if self.blocks.bytes() > BUDGET / 2 {
                self.blocks.clear();
            }
        }
    }
}
