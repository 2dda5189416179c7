//! Bytes in memory that is shared with the processor, and so is made of atomic words.

use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// Bytes of a trace, or of a version of code, where they lie. Take them one by one, or
/// [many at a time](Self::copy_to).
#[derive(Clone, Debug)]
pub struct TraceBytes<'a> {
    words: &'a [AtomicU64],
    offset: usize,
    left: usize,
}

impl<'a> TraceBytes<'a> {
    /// So many bytes from `offset` on. At the end of `words`, they go on from its start.
    pub(super) const fn new(words: &'a [AtomicU64], offset: usize, len: usize) -> Self {
        Self { words, offset, left: len }
    }

    /// Moves as many as fit into `buffer`, and returns their number.
    pub fn copy_to(&mut self, buffer: &mut [u8]) -> usize {
        let (before, mut rest) = (self.left, buffer);
        loop {
            // Whole words are copied while the offset is aligned, and then a single byte.
            let mut copied = 0usize;
            if self.offset.is_multiple_of(8) {
                let words = self.words.get(self.offset / 8..).unwrap_or_default();
                for (to, from) in rest.as_chunks_mut().0.iter_mut().zip(words).take(self.left / 8) {
                    *to = from.load(Relaxed).to_le_bytes();
                    copied = copied.wrapping_add(8);
                }
            }
            self.skip_over(copied);
            let Some((first, later)) = rest.get_mut(copied..).and_then(<[u8]>::split_first_mut)
            else {
                break;
            };
            let Some(byte) = self.next() else { break };
            (*first, rest) = (byte, later);
        }
        before.wrapping_sub(self.left)
    }

    fn skip_over(&mut self, bytes: usize) {
        let offset = self.offset.wrapping_add(bytes);
        self.offset = if offset < size_of_val(self.words) { offset } else { 0 };
        self.left = self.left.saturating_sub(bytes);
    }
}

impl Iterator for TraceBytes<'_> {
    type Item = u8;

    fn next(&mut self) -> Option<u8> {
        if self.left == 0 {
            return None;
        }
        let word = self.words.get(self.offset / 8)?.load(Relaxed);
        let byte = (word >> (self.offset % 8 * 8)) as u8;
        self.skip_over(1);
        Some(byte)
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        (self.left, Some(self.left))
    }
}

impl ExactSizeIterator for TraceBytes<'_> {}

#[cfg(test)]
mod tests {
    use super::*;
    use std::vec::Vec;

    #[test]
    fn any_stretch_comes_out_the_same_in_pieces_of_any_size() {
        let word = |index| u64::from_le_bytes(core::array::from_fn(|at| (8 * index + at) as u8));
        let words: [AtomicU64; 5] = core::array::from_fn(|index| word(index).into());
        for (offset, len, piece) in (0..40 * 41 * 20).map(|n| (n % 40, n / 40 % 41, n / 1640 + 1)) {
            let expected: Vec<u8> = (offset..offset + len).map(|at| (at % 40) as u8).collect();
            let mut bytes = TraceBytes::new(&words, offset, len);
            assert!(bytes.clone().eq(expected.iter().copied()));
            let (mut copied, mut buffer) = (Vec::<u8>::new(), [0; 20]);
            while let length @ 1.. = bytes.copy_to(&mut buffer[..piece]) {
                copied.extend(&buffer[..length]);
            }
            assert_eq!(copied, expected, "{offset} {len} {piece}");
        }
    }
}
