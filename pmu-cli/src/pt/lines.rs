//! The lines of `pmu pt flow`. There are billions, so addresses do without `format!`.

use pmu_trace::pt::{Batch, Event, Run, Sink};

const BATCH: usize = 256 << 10;
/// An address, a line feed, and room to copy a fixed number of bytes.
const LINE: usize = 24;

/// The two digits of each byte.
static DIGITS: [[u8; 2]; 256] = {
    let (mut digits, mut byte, hex) = ([[0; 2]; 256], 0, b"0123456789abcdef");
    while byte < 256 {
        digits[byte] = [hex[byte >> 4], hex[byte & 15]];
        byte += 1;
    }
    digits
};

#[derive(Clone)]
pub(super) struct Lines {
    /// Only the first `length` bytes count.
    buffer: Vec<u8>,
    length: usize,
    upper: Upper,
    pub(super) failures: u64,
    time_suffix: &'static str,
}

/// All but the last four digits of an address, which seldom change.
#[derive(Clone, Copy)]
struct Upper {
    value: u64,
    digits: [u8; 16],
    count: usize,
}

impl Upper {
    #[inline(never)]
    fn new(value: u64) -> Self {
        let count = (u64::BITS - value.leading_zeros()).div_ceil(4);
        let aligned = value.wrapping_shl(u64::BITS - 4 * count).to_be_bytes();
        let mut digits = [0; 16];
        digits.copy_from_slice(aligned.map(|byte| DIGITS[usize::from(byte)]).as_flattened());
        Self { value, digits, count: count as usize }
    }
}

impl Lines {
    pub(super) fn new(time_suffix: &'static str) -> Self {
        Self { buffer: Vec::new(), length: 0, upper: Upper::new(0), failures: 0, time_suffix }
    }

    pub(super) fn text(&self) -> &[u8] {
        &self.buffer[..self.length]
    }

    #[inline]
    fn make_room(&mut self, bytes: usize) {
        if self.buffer.len() < self.length + bytes {
            self.buffer.resize((self.length + bytes).max(BATCH + BATCH / 16), 0);
        }
    }

    fn push(&mut self, line: &str) {
        self.make_room(line.len());
        self.buffer[self.length..][..line.len()].copy_from_slice(line.as_bytes());
        self.length += line.len();
    }
}

impl Sink for Lines {
    #[inline]
    fn run(&mut self, run: Run<'_>) {
        if run.is_speculative() {
            return run
                .addresses()
                .for_each(|address| self.push(&format!("{address:x} speculative\n")));
        }
        self.make_room(run.instruction_count() as usize * LINE);
        let Self { buffer, upper, .. } = self;
        let buffer = &mut buffer[..];
        // This is a fold and not a loop, since `addresses` is fastest when it drives the iteration.
        self.length = run.addresses().fold(self.length, |length, address| {
            let line = &mut buffer[length..][..LINE];
            if address >> 16 != upper.value {
                *upper = Upper::new(address >> 16);
            }
            let ([a, b], [c, d]) =
                (DIGITS[usize::from((address >> 8) as u8)], DIGITS[usize::from(address as u8)]);
            line[..16].copy_from_slice(&upper.digits);
            line[upper.count & 15..][..5].copy_from_slice(&[a, b, c, d, b'\n']);
            if address < 0x1000 {
                let zeros = (address as u16 | 1).leading_zeros() as usize / 4;
                line.copy_within(zeros..5, 0);
                return length + 5 - zeros;
            }
            length + upper.count + 5
        });
    }

    fn event(&mut self, event: &Event) {
        self.failures += u64::from(event.is_failure());
        self.push(&format!(
            "[{event}{}]\n",
            if event.time.is_some() { self.time_suffix } else { "" }
        ));
    }
}

impl Batch for Lines {
    #[inline]
    fn is_full(&self) -> bool {
        self.length >= BATCH
    }
}
