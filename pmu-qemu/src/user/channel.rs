//! The memory that QEMU's processes share with their reader: one ring for each thread.
//!
//! It is one sparse file, so only the rings in use take memory. No descriptor stays open in QEMU,
//! where the program could see it or close it.

use crate::mapping::{Apart, Mapping};
use crate::user::message::{Mark, Word};
use std::fs::File;
use std::io;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU16, AtomicU32, AtomicU64};

/// The most threads that can be alive at once. One more ends its process.
pub(crate) const RINGS: usize = 1024;
/// Room for about half a millisecond, which is longer than a reader's nap.
pub(crate) const RING_WORDS: usize = 1 << 16;
/// As many as a [`Mark`] can tell apart.
pub(crate) const RING_ACCESSES: usize = 1 << 16;

/// What the plugin reports besides blocks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Detail {
    /// The accesses of calls and returns, which show the stack pointer.
    pub calls: bool,
    /// The accesses of every instruction.
    pub all: bool,
    /// Each [`Unmapping`](crate::user::Message::Unmapping).
    pub unmappings: bool,
}

#[repr(C, align(4096))]
pub(crate) struct Control {
    pub(crate) reports_calls: AtomicBool,
    pub(crate) reports_all: AtomicBool,
    pub(crate) reports_unmappings: AtomicBool,
    pub(crate) reader_pid: AtomicU32,
    /// Set once nobody reads any more.
    pub(crate) closed: AtomicBool,
    pub(crate) next_block: AtomicU32,
    /// No ring from this one on has ever been used.
    pub(crate) rings_used: AtomicU32,
}

/// It fills a page, so that the plugin can map one ring a second time.
#[repr(C, align(4096))]
pub(crate) struct Header {
    /// The words ever written.
    pub(crate) head: AtomicU64,
    /// The head at which the writer must look at the tail again.
    pub(crate) limit: AtomicU64,
    /// The accesses ever written, and the hazards ever passed: see [`Mark::HAZARD`]. QEMU's translated
    /// code adds to this too.
    pub(crate) progress: AtomicU64,
    /// The low bits of the progress at which the writer must look at the accesses' tail again.
    pub(crate) access_limit: AtomicU16,
    /// The words ever read, and the accesses.
    pub(crate) tail: Apart<AtomicU64>,
    pub(crate) access_tail: AtomicU16,
    pub(crate) is_taken: AtomicBool,
}

#[repr(C)]
pub(crate) struct Ring {
    pub(crate) header: Header,
    pub(crate) words: [AtomicU64; RING_WORDS],
    /// Each has the address in bits 0 to 47, the instruction's index in its block in 48 to 56,
    /// whether it is a store in 57, and the size's logarithm above.
    pub(crate) accesses: [AtomicU64; RING_ACCESSES],
}

#[repr(C)]
pub(crate) struct Shared {
    pub(crate) control: Control,
    pub(crate) rings: [Ring; RINGS],
}

/// A mapping of the shared memory.
pub struct Channel(Mapping<Shared>);

impl Channel {
    /// Lays the channel out in an empty file, as its reader.
    pub fn create(file: &File, detail: Detail) -> io::Result<Self> {
        let channel = Self(Mapping::create(file)?);
        channel.shared().control.reports_calls.store(detail.calls, Relaxed);
        channel.shared().control.reports_all.store(detail.all, Relaxed);
        channel.shared().control.reports_unmappings.store(detail.unmappings, Relaxed);
        channel.shared().control.reader_pid.store(std::process::id(), Relaxed);
        Ok(channel)
    }

    pub(crate) fn map(file: &File) -> io::Result<Self> {
        Mapping::open(file).map(Self)
    }

    pub(crate) fn shared(&self) -> &Shared {
        // SAFETY: the mapping lasts as long as `self`, is aligned to a page, and holds only
        // atomics, for which zeros are valid.
        unsafe { &*self.0.as_ptr() }
    }

    /// The rings that a thread has taken, with their numbers.
    pub fn readers(&self) -> impl Iterator<Item = (usize, Reader<'_>)> {
        let Shared { control, rings } = self.shared();
        let used = rings.iter().take(control.rings_used.load(Acquire) as usize).enumerate();
        used.filter(|(_, ring)| ring.header.is_taken.load(Acquire))
            .map(|(number, ring)| (number, Reader(ring)))
    }

    /// The number of blocks that have been given a number.
    pub fn blocks(&self) -> u32 {
        self.shared().control.next_block.load(Acquire)
    }
}

/// Processes that are still running go on, with their words thrown away.
impl Drop for Channel {
    fn drop(&mut self) {
        self.shared().control.closed.store(true, Release);
    }
}

/// The reading end of one ring.
#[derive(Clone, Copy)]
pub struct Reader<'a>(&'a Ring);

impl<'a> Reader<'a> {
    /// The most words that can be waiting.
    pub const CAPACITY: usize = RING_WORDS;

    /// The words that are waiting, up to the end of the ring. No message is cut by that.
    pub fn waiting(&self) -> &'a [Word] {
        let Ring { header, words, .. } = self.0;
        let tail = header.tail.0.load(Relaxed);
        let start = tail as usize % RING_WORDS;
        let length =
            (header.head.load(Acquire).wrapping_sub(tail) as usize).min(RING_WORDS - start);
        // SAFETY: the range is within the ring, and the writer leaves it alone until `consume`.
        unsafe { std::slice::from_raw_parts(words.as_ptr().add(start).cast(), length) }
    }

    /// Lets the writer reuse so many of the waiting words.
    ///
    /// # Safety
    /// They must not be read afterwards.
    pub unsafe fn consume(&self, words: usize) {
        let tail = &self.0.header.tail.0;
        tail.store(tail.load(Relaxed) + words as u64, Release);
    }

    /// The accesses from one [`Mark`] to a later one, in two parts. The second is for the rest, where
    /// the ring ends.
    pub fn accesses(&self, from: u16, to: u16) -> [&'a [u64]; 2] {
        let (start, count) = (usize::from(from), usize::from(to.wrapping_sub(from)));
        let first = count.min(RING_ACCESSES - start);
        [&self.0.accesses[start..][..first], &self.0.accesses[..count - first]].map(|part| {
            // SAFETY: the writer leaves them alone until `consume_accesses`.
            unsafe { std::slice::from_raw_parts(part.as_ptr().cast(), part.len()) }
        })
    }

    /// Lets the writer reuse the accesses before a [`Mark`].
    ///
    /// # Safety
    /// They must not be read afterwards.
    pub unsafe fn consume_accesses(&self, to: u16) {
        self.0.header.access_tail.store(to, Release);
    }

    /// The mark of a thread that has ended, which says how far its last block got.
    pub fn last_mark(&self) -> Mark {
        Mark::of_progress(self.0.header.progress.load(Acquire))
    }

    /// Frees the ring of a thread that has ended.
    pub fn release(self) {
        let header = &self.0.header;
        header.tail.0.store(header.head.load(Acquire), Relaxed);
        header.access_tail.store(self.last_mark().accesses, Relaxed);
        header.is_taken.store(false, Release);
    }
}
