//! The ring of samples: one writer, which holds the driver's gate, and any number of readers.
//!
//! Nobody waits. The writer fails when the ring is full. A reader copies a sample and then claims
//! it; if another reader was quicker, the copy may be torn and is thrown away.
//!
//! A sample takes one cell, and its frames fill the cells after it. They are published, and
//! claimed, together.

use crate::sample::{SAMPLE_WORDS, Sample};
use core::sync::atomic::{AtomicU64, Ordering};

type Cell = [AtomicU64; SAMPLE_WORDS];

pub(crate) struct SampleRing<Cells: ?Sized = [Cell]> {
    /// The numbers of cells ever written and ever read. At 64 bits they do not wrap.
    written: AtomicU64,
    read: AtomicU64,
    cells: Cells,
}

pub(crate) type SizedRing<const SAMPLES: usize> = SampleRing<[Cell; SAMPLES]>;

impl<const SAMPLES: usize> SizedRing<SAMPLES> {
    pub(crate) const fn new() -> Self {
        let cells = [const { [const { AtomicU64::new(0) }; SAMPLE_WORDS] }; SAMPLES];
        Self { written: AtomicU64::new(0), read: AtomicU64::new(0), cells }
    }
}

impl SampleRing {
    /// Begins a sample, if there is room for one. Readers see nothing of it until it is finished.
    pub(crate) fn begin(&self) -> Option<Draft<'_>> {
        let position = self.written.load(Ordering::Relaxed);
        self.is_free(position).then_some(Draft { ring: self, position, depth: 0, fits: true })
    }

    /// The oldest sample, and the number of its frames. `frames` gets those that it has room for.
    pub(crate) fn pop(&self, frames: &mut [u64]) -> Option<(Sample, usize)> {
        loop {
            let position = self.read.load(Ordering::Acquire);
            if position == self.written.load(Ordering::Acquire) {
                return None;
            }
            let words = self.cell(position)?.each_ref().map(|word| word.load(Ordering::Relaxed));
            let (sample, depth) = Sample::unpack(words);
            for (index, frame) in frames.iter_mut().enumerate().take(depth) {
                *frame = self.frame(position, index)?.load(Ordering::Relaxed);
            }
            let next = end_of(position, depth);
            if self
                .read
                .compare_exchange(position, next, Ordering::AcqRel, Ordering::Relaxed)
                .is_ok()
            {
                return Some((sample, depth));
            }
        }
    }

    fn is_free(&self, position: u64) -> bool {
        let waiting = position.wrapping_sub(self.read.load(Ordering::Acquire));
        waiting < self.cells.len() as u64
    }

    /// The place of a frame of the sample at `position`.
    fn frame(&self, position: u64, index: usize) -> Option<&AtomicU64> {
        self.cell(cell_of_frame(position, index))?.get(index % SAMPLE_WORDS)
    }

    fn cell(&self, position: u64) -> Option<&Cell> {
        self.cells.get(position.checked_rem(self.cells.len() as u64)? as usize)
    }
}

fn cell_of_frame(position: u64, index: usize) -> u64 {
    position.wrapping_add(1 + (index / SAMPLE_WORDS) as u64)
}

/// The position after a sample with `depth` frames.
fn end_of(position: u64, depth: usize) -> u64 {
    position.wrapping_add(1 + depth.div_ceil(SAMPLE_WORDS) as u64)
}

/// A sample that is being written.
pub(crate) struct Draft<'a> {
    ring: &'a SampleRing,
    position: u64,
    depth: usize,
    fits: bool,
}

impl Draft<'_> {
    /// Returns whether the frame was taken.
    pub(crate) fn add_frame(&mut self, address: u64) -> bool {
        // A stack that even the empty ring cannot hold is cut short, or it would always be lost.
        let most = self.ring.cells.len().saturating_sub(1).saturating_mul(SAMPLE_WORDS);
        if self.depth >= most.min(Sample::MAX_FRAMES) {
            return false;
        }
        self.fits &= self.ring.is_free(cell_of_frame(self.position, self.depth));
        let Some(word) = self.ring.frame(self.position, self.depth).filter(|_| self.fits) else {
            return false;
        };
        word.store(address, Ordering::Relaxed);
        self.depth = self.depth.wrapping_add(1);
        true
    }

    /// Publishes the sample, unless the ring has had no room for its frames.
    pub(crate) fn finish(self, sample: &Sample) -> bool {
        let Some(cell) = self.ring.cell(self.position).filter(|_| self.fits) else { return false };
        for (word, value) in cell.iter().zip(sample.pack(self.depth)) {
            word.store(value, Ordering::Relaxed);
        }
        self.ring.written.store(end_of(self.position, self.depth), Ordering::Release);
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{EventId, Interrupted, SampleFlags};
    use std::vec::Vec;

    fn sample(n: u64) -> Sample {
        Sample {
            event: EventId(n),
            task: (n.is_multiple_of(2)).then_some(n as u32),
            time: n + 1,
            period: n + 2,
            count: n + 3,
            overshoot: n as u32 + 4,
            interrupted: (!n.is_multiple_of(3)).then_some(Interrupted::from_frame(
                n + 5,
                n % 5,
                n + 6,
            )),
            flags: SampleFlags::from_bits_truncate(n as u8),
        }
    }

    fn push(ring: &SampleRing, n: u64, frames: &[u64]) -> bool {
        ring.begin().is_some_and(|mut draft| {
            frames.iter().for_each(|&frame| _ = draft.add_frame(frame));
            draft.finish(&sample(n))
        })
    }

    #[test]
    fn a_full_ring_refuses_and_keeps_the_oldest() {
        let ring: &SampleRing = &SizedRing::<3>::new();
        assert_eq!([0, 1, 2, 3].map(|n| push(ring, n, &[])), [true, true, true, false]);
        assert_eq!(ring.pop(&mut []), Some((sample(0), 0)));
        assert!(!push(ring, 5, &[1]));
        assert!(push(ring, 4, &[]));
        let rest: Vec<_> = core::iter::from_fn(|| ring.pop(&mut [])).collect();
        assert_eq!(rest, [1, 2, 4].map(|n| (sample(n), 0)));
    }

    #[test]
    fn a_stack_that_is_larger_than_the_ring_is_cut_to_fit() {
        let ring: &SampleRing = &SizedRing::<3>::new();
        assert!(push(ring, 0, &[7; 40]));
        assert_eq!(ring.pop(&mut []), Some((sample(0), 16)));
    }

    #[test]
    fn readers_on_other_threads_get_each_sample_once_and_whole() {
        const TOTAL: u64 = 20_000;
        let ring: &SampleRing = &SizedRing::<7>::new();
        let stack = |n: u64| (n..n + n % 19).collect::<Vec<_>>();
        let taken = AtomicU64::new(0);
        let read = || {
            let (mut seen, mut frames) = (Vec::new(), [0; 32]);
            while taken.load(Ordering::Relaxed) < TOTAL {
                match ring.pop(&mut frames) {
                    Some((sample, depth)) => {
                        seen.push((sample, frames[..depth].to_vec()));
                        taken.fetch_add(1, Ordering::Relaxed);
                    }
                    None => std::thread::yield_now(),
                }
            }
            seen
        };
        let mut seen = std::thread::scope(|scope| {
            let readers = [scope.spawn(read), scope.spawn(read)];
            for n in 0..TOTAL {
                while !push(ring, n, &stack(n)) {
                    std::thread::yield_now();
                }
            }
            readers.map(|reader| reader.join().unwrap()).concat()
        });
        seen.sort_by_key(|(sample, _)| sample.event);
        assert!(seen.into_iter().eq((0..TOTAL).map(|n| (sample(n), stack(n)))));
    }
}
