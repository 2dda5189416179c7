//! Little-endian bytes under construction.

use crate::record::Thread;

/// A record's size has 16 bits, and perf keeps paths in buffers of this size.
const LONGEST_NAME: usize = 4095;

#[derive(Default)]
pub(super) struct Bytes(pub(super) Vec<u8>);

impl Bytes {
    pub(super) fn of(fill: impl FnOnce(&mut Self)) -> Self {
        let mut bytes = Self::default();
        fill(&mut bytes);
        bytes
    }

    pub(super) fn u32(&mut self, value: u32) -> &mut Self {
        self.0.extend(value.to_le_bytes());
        self
    }

    pub(super) fn u64(&mut self, value: u64) -> &mut Self {
        self.0.extend(value.to_le_bytes());
        self
    }

    pub(super) fn words(&mut self, words: impl IntoIterator<Item = u64>) -> &mut Self {
        words.into_iter().fold(self, Self::u64)
    }

    pub(super) fn thread(&mut self, thread: Thread) -> &mut Self {
        self.u32(thread.pid).u32(thread.tid)
    }

    /// With a NUL, and padded to 8 bytes.
    pub(super) fn name(&mut self, name: &[u8]) -> &mut Self {
        let name = &name[..name.len().min(LONGEST_NAME)];
        self.0.extend(name.iter().chain(&[0; 8][name.len() % 8..]));
        self
    }

    /// A name with its length before it.
    pub(super) fn string(&mut self, text: &str) -> &mut Self {
        let padded = Self::of(|bytes| _ = bytes.name(text.as_bytes()));
        self.u32(padded.0.len() as u32).0.extend(padded.0);
        self
    }

    /// A record with the body that `fill` adds, which must be whole words and fit.
    pub(super) fn record(&mut self, kind: u32, misc: u16, fill: impl FnOnce(&mut Self)) {
        let start = self.0.len();
        fill(self.u32(kind).u32(misc.into()));
        let size = (self.0.len() - start) as u16;
        self.0[start + 6..start + 8].copy_from_slice(&size.to_le_bytes());
    }
}
