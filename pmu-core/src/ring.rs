//! The ring of samples: one writer, which holds the driver's gate, and any number of readers.
//!
//! Nobody waits. The writer fails when the ring is full. A reader copies a sample and then claims
//! it; if another reader was quicker, the copy may be torn and is thrown away.

use crate::sample::{SAMPLE_WORDS, Sample};
use core::sync::atomic::{AtomicU64, Ordering};

type Cell = [AtomicU64; SAMPLE_WORDS];

pub(crate) struct SampleRing<Cells: ?Sized = [Cell]> {
    /// The numbers of samples ever written and ever read. At 64 bits they do not wrap.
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
    /// Returns whether there was room.
    pub(crate) fn push(&self, sample: &Sample) -> bool {
        let position = self.written.load(Ordering::Relaxed);
        let waiting = position.wrapping_sub(self.read.load(Ordering::Acquire));
        let Some(cell) = self.cell(position).filter(|_| waiting < self.cells.len() as u64) else {
            return false;
        };
        for (word, value) in cell.iter().zip(sample.pack()) {
            word.store(value, Ordering::Relaxed);
        }
        self.written.store(position.wrapping_add(1), Ordering::Release);
        true
    }

    pub(crate) fn pop(&self) -> Option<Sample> {
        loop {
            let position = self.read.load(Ordering::Acquire);
            if position == self.written.load(Ordering::Acquire) {
                return None;
            }
            let words = self.cell(position)?.each_ref().map(|word| word.load(Ordering::Relaxed));
            let next = position.wrapping_add(1);
            if self
                .read
                .compare_exchange(position, next, Ordering::AcqRel, Ordering::Relaxed)
                .is_ok()
            {
                return Some(Sample::unpack(words));
            }
        }
    }

    fn cell(&self, position: u64) -> Option<&Cell> {
        self.cells.get(position.checked_rem(self.cells.len() as u64)? as usize)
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

    #[test]
    fn a_full_ring_refuses_and_keeps_the_oldest() {
        let ring: &SampleRing = &SizedRing::<3>::new();
        assert_eq!([0, 1, 2, 3].map(|n| ring.push(&sample(n))), [true, true, true, false]);
        assert_eq!(ring.pop(), Some(sample(0)));
        assert!(ring.push(&sample(4)));
        let rest: Vec<_> = core::iter::from_fn(|| ring.pop()).collect();
        assert_eq!(rest, [1, 2, 4].map(sample));
    }

    #[test]
    fn readers_on_other_threads_get_each_sample_once_and_whole() {
        const TOTAL: u64 = 20_000;
        let ring: &SampleRing = &SizedRing::<4>::new();
        let read = || {
            let mut seen = Vec::new();
            while ring.read.load(Ordering::Acquire) < TOTAL {
                match ring.pop() {
                    Some(sample) => seen.push(sample),
                    None => std::thread::yield_now(),
                }
            }
            seen
        };
        let mut seen = std::thread::scope(|scope| {
            let readers = [scope.spawn(read), scope.spawn(read)];
            for n in 0..TOTAL {
                while !ring.push(&sample(n)) {
                    std::thread::yield_now();
                }
            }
            readers.map(|reader| reader.join().unwrap()).concat()
        });
        seen.sort_by_key(|sample| sample.event);
        assert!(seen.into_iter().eq((0..TOTAL).map(sample)));
    }
}
