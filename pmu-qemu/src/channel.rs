//! The memory that QEMU's processes share with their reader: one ring for each thread.
//!
//! It is one sparse file, so only the rings in use take memory. No descriptor stays open in QEMU,
//! where the program could see it or close it.

use std::ffi::{c_int, c_void};
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::ptr::{self, NonNull};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

/// The most threads that can be alive at once. One more ends its process.
pub(crate) const RINGS: usize = 1024;
/// Room for about half a millisecond, which is longer than a reader's nap.
pub(crate) const RING_WORDS: usize = 1 << 16;

unsafe extern "C" {
    fn mmap(
        address: *mut c_void,
        length: usize,
        protection: c_int,
        flags: c_int,
        fd: c_int,
        offset: i64,
    ) -> *mut c_void;
    fn munmap(address: *mut c_void, length: usize) -> c_int;
}

/// Which accesses to memory the plugin reports.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Detail {
    /// All those of calls and returns, which show the stack pointer.
    pub calls: bool,
    /// All that matter to a cache. One within the same line as the last must hit, and is left out.
    pub lines: bool,
}

#[repr(C, align(4096))]
pub(crate) struct Control {
    pub(crate) reports_calls: AtomicBool,
    pub(crate) reports_lines: AtomicBool,
    pub(crate) reader_pid: AtomicU32,
    /// Set once nobody reads any more.
    pub(crate) closed: AtomicBool,
    pub(crate) next_block: AtomicU32,
    /// No ring from this one on has ever been used.
    pub(crate) rings_used: AtomicU32,
}

/// Keeps what one side writes off the cache lines of the other's.
#[repr(align(128))]
pub(crate) struct Apart<T>(pub(crate) T);

/// It has a page to itself, which the plugin maps a second time.
#[repr(C, align(4096))]
pub(crate) struct Header {
    /// The words ever written.
    pub(crate) head: AtomicU64,
    /// The head at which the writer must look at the tail again.
    pub(crate) limit: AtomicU64,
    /// QEMU's translated code adds to this.
    pub(crate) progress: AtomicU64,
    /// The line in which the last access ended.
    pub(crate) last_line: AtomicU64,
    /// The words ever read.
    pub(crate) tail: Apart<AtomicU64>,
    pub(crate) is_taken: AtomicBool,
}

#[repr(C)]
pub(crate) struct Ring {
    pub(crate) header: Header,
    pub(crate) words: [AtomicU64; RING_WORDS],
}

#[repr(C)]
pub(crate) struct Shared {
    pub(crate) control: Control,
    pub(crate) rings: [Ring; RINGS],
}

/// A mapping of the shared memory.
pub struct Channel(NonNull<Shared>);

impl Channel {
    /// Lays the channel out in an empty file, as its reader.
    pub fn create(file: &File, detail: Detail) -> io::Result<Self> {
        file.set_len(size_of::<Shared>() as u64)?;
        let channel = Self::map(file)?;
        channel.shared().control.reports_calls.store(detail.calls, Relaxed);
        channel.shared().control.reports_lines.store(detail.lines, Relaxed);
        channel.shared().control.reader_pid.store(std::process::id(), Relaxed);
        Ok(channel)
    }

    pub(crate) fn map(file: &File) -> io::Result<Self> {
        const READ_WRITE: c_int = 3;
        const SHARED: c_int = 1;
        // SAFETY: this makes a new mapping, at an address of the kernel's choice.
        let address = unsafe {
            mmap(ptr::null_mut(), size_of::<Shared>(), READ_WRITE, SHARED, file.as_raw_fd(), 0)
        };
        NonNull::new(address.cast())
            .filter(|_| address as isize != -1)
            .map(Self)
            .ok_or_else(io::Error::last_os_error)
    }

    pub(crate) fn shared(&self) -> &Shared {
        // SAFETY: the mapping lasts as long as `self`, is aligned to a page, and holds only
        // atomics, for which zeros are valid.
        unsafe { self.0.as_ref() }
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
        // SAFETY: every reference into the mapping borrows `self`.
        unsafe { munmap(self.0.as_ptr().cast(), size_of::<Shared>()) };
    }
}

/// The reading end of one ring.
#[derive(Clone, Copy)]
pub struct Reader<'a>(&'a Ring);

impl<'a> Reader<'a> {
    /// The words that are waiting, up to the end of the ring. No message is cut by that.
    pub fn waiting(&self) -> &'a [u64] {
        let Ring { header, words } = self.0;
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

    /// The progress of a process that has ended, which says how far its last block got.
    pub fn progress(&self) -> u32 {
        self.0.header.progress.load(Acquire) as u32
    }

    /// Frees the ring of a thread that has ended.
    pub fn release(self) {
        let header = &self.0.header;
        header.tail.0.store(header.head.load(Acquire), Relaxed);
        header.is_taken.store(false, Release);
    }
}
