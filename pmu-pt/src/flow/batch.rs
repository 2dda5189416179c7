//! Output in stretches, so that threads can hand theirs on.

use super::{Event, Listing, Sink, Tally};
use crate::Run;
use std::mem;

/// A sink that gathers a stretch of the output, to be merged with the others in order.
pub trait Batch: Sink + Clone + Send + Sync {
    /// Whether it should be handed on now. About 256 KiB is a good size.
    fn is_full(&self) -> bool;
}

impl Batch for Tally {
    #[inline(always)]
    fn is_full(&self) -> bool {
        false
    }
}

impl Batch for Listing {
    fn is_full(&self) -> bool {
        self.addresses.len() + self.events.len() * 8 > 1 << 15
    }
}

/// A sink that hands on each batch as it fills.
pub(super) struct Batching<'a, B, E> {
    batch: B,
    empty: &'a B,
    deliver: &'a mut dyn FnMut(B) -> Result<(), E>,
    result: Result<(), E>,
}

pub(super) fn in_batches<B: Batch, E>(
    empty: &B,
    mut deliver: impl FnMut(B) -> Result<(), E>,
    decode: impl FnOnce(&mut Batching<B, E>),
) -> Result<(), E> {
    let mut sink = Batching { batch: empty.clone(), empty, deliver: &mut deliver, result: Ok(()) };
    decode(&mut sink);
    sink.hand_on();
    sink.result
}

impl<B: Batch, E> Batching<'_, B, E> {
    #[cold]
    fn hand_on(&mut self) {
        let batch = mem::replace(&mut self.batch, self.empty.clone());
        if self.result.is_ok() {
            self.result = (self.deliver)(batch);
        }
    }
}

impl<B: Batch, E> Sink for Batching<'_, B, E> {
    const READS_ADDRESSES: bool = B::READS_ADDRESSES;

    #[inline(always)]
    fn run(&mut self, run: Run<'_>) {
        self.batch.run(run);
        if self.batch.is_full() {
            self.hand_on();
        }
    }

    fn event(&mut self, event: &Event) {
        self.batch.event(event);
        if self.batch.is_full() {
            self.hand_on();
        }
    }
}
