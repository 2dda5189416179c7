//! The image, decoded once and kept: instructions, blocks of them, and routes through the blocks.

mod blocks;
mod instruction;
mod route;
mod routes;
mod run;

pub(crate) use blocks::{Blocks, Ending, Unreadable};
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
    /// The positions for which the cache is right.
    steady: Range<u64>,
}

impl<'a> Cache<'a> {
    pub(crate) fn new(image: &'a Image) -> Self {
        Self { blocks: Blocks::new(image), routes: Routes::new(), steady: image.steady_around(0) }
    }

    /// Makes the cache right for a position, and gives the next one for which it may not be.
    #[inline]
    pub(crate) fn move_to(&mut self, position: u64) -> u64 {
        if !self.steady.contains(&position) {
            self.steady = self.blocks.image().steady_around(position);
            if self.blocks.move_to(position) {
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
            self.routes.clear();
            if self.blocks.bytes() > BUDGET / 2 {
                self.blocks.clear();
            }
        }
    }
}
