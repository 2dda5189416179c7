//! The reading end of a stream.

use super::buffer::Buffer;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

/// Takes the bytes of a [stream](super::TraceMode::Stream) out of its buffer. It takes no lock, and
/// may be used on any CPU, or in the interrupt handler once that has served the PMI.
#[derive(Debug)]
pub struct TraceReader(pub(super) Buffer);

/// A stretch of a stream with no loss inside it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TraceChunk<'a> {
    /// The number of bytes that the stream had before it.
    pub position: u64,
    /// The packets. The first and the last may be parts of one.
    pub bytes: &'a [u8],
    /// Whether code ran untraced just before it. It then starts with a PSB.
    pub follows_loss: bool,
}

impl TraceReader {
    /// The bytes that can be read now. More come with each PMI, and whenever the trace pauses.
    pub fn waiting(&self) -> u64 {
        let shared = self.0.shared;
        shared.written().load(Acquire).saturating_sub(shared.read().load(Relaxed))
    }

    /// Moves the oldest bytes into `into`, if any are waiting.
    ///
    /// A trace that has been waiting for room goes on at its CPU's next
    /// [`tick`](crate::Driver::tick) or [`with_trace`](crate::Driver::with_trace).
    pub fn read<'a>(&mut self, into: &'a mut [u8]) -> Option<TraceChunk<'a>> {
        let (buffer, shared) = (&self.0, self.0.shared);
        let position = shared.read().load(Relaxed);
        let length = Some(self.waiting().min(into.len() as u64)).filter(|&length| length > 0)?;
        let loss_before = |position| shared.loss_before(buffer.region_at(position));
        let (word, bit) = loss_before(position);
        let follows_loss =
            buffer.region_start(position) == position && word.fetch_and(!bit, Relaxed) & bit != 0;

        let (last, mut end) = (position.wrapping_add(length), buffer.region_end(position));
        while end < last && matches!(loss_before(end), (word, bit) if word.load(Relaxed) & bit == 0)
        {
            end = buffer.region_end(end);
        }
        let length = buffer.bytes(position, end.min(last)).copy_to(into);
        shared.read().store(position.wrapping_add(length as u64), Release);
        Some(TraceChunk { position, bytes: into.get(..length)?, follows_loss })
    }
}
