//! The memory that a process shares with the translator, and its layout.
//!
//! Its pages take memory only once they are used. The program can write to all of it, so nothing that is read
//! from here is trusted as an index.
//!
//! | Part | Holds |
//! |---|---|
//! | Filter | The tables that say which system calls stop |
//! | Lookup | For the low 16 bits of an indirect branch's target, the first of a chain of landings |
//! | Landings | Code that compares such a target with one block's address |
//! | Traps | An INT3 for each direct branch whose target has no translation yet |
//! | Code | The translations |
//! | Logs | Two for each thread, so that one fills while the other is read |

use super::Detail;
use nix::sys::mman::{MRemapFlags, MapFlags, ProtFlags, mmap, mremap, munmap};
use nix::sys::resource::{Resource, getrlimit};
use std::ffi::c_void;
use std::fs::File;
use std::io;
use std::num::NonZero;
use std::ops::Range;
use std::ptr::NonNull;

pub(super) const PAGE: u64 = 4096;
pub(super) const FILTER: u64 = 0;
pub(super) const LOOKUP: u64 = 128 << 10;
pub(super) const LANDINGS: u64 = 512 << 10;
/// That is about a million blocks.
const MOST_CODE: u64 = 128 << 20;
const LEAST_CODE: u64 = 256 << 10;

/// The offsets from a thread's GS base, which is the start of the log that it is filling. A register that the
/// added code has borrowed is kept at eight times its number.
pub(super) mod local {
    pub(crate) const TARGET: u64 = 128;
    pub(crate) const FS_BASE: u64 = 136;
    pub(crate) const CURSORS: u64 = 144;
}

/// A part of a log. Each has a cursor, which is the index of its next entry from its end, and so is negative
/// while there is room.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Stream {
    /// The number of each block that has begun, in 32 bits.
    Blocks,
    /// Accesses, and the registers of the blocks that are one special instruction.
    Data,
    /// What instructions have overwritten.
    Undo,
}

impl Stream {
    pub(super) const ALL: [Self; 3] = [Self::Blocks, Self::Data, Self::Undo];
    /// A block that begins before the end of a stream can write so many entries past it.
    pub(super) const SLACK: u64 = 2048;

    pub(super) fn cursor(self) -> u64 {
        local::CURSORS + 8 * self as u64
    }

    pub(super) fn entry_bytes(self) -> u64 {
        if self == Self::Blocks { 4 } else { 8 }
    }

    /// Its most entries. A longer log needs fewer stops, and a shorter one is quicker to undo.
    pub(super) fn length(self, detail: Detail) -> u64 {
        match self {
            Self::Undo if detail.old_registers => 128 << 10,
            Self::Undo => 0,
            _ if detail.old_registers => 16 << 10,
            Self::Data if detail.accesses => 256 << 10,
            Self::Data if !detail.stacks => 16 << 10,
            Self::Data => 64 << 10,
            Self::Blocks => 128 << 10,
        }
    }

    /// The offset of its end in a log.
    pub(super) fn end(self, detail: Detail) -> u64 {
        let earlier = Self::ALL[..self as usize].iter().map(|it| it.bytes(detail));
        PAGE + earlier.sum::<u64>() + self.length(detail) * self.entry_bytes()
    }

    fn bytes(self, detail: Detail) -> u64 {
        (self.length(detail) + Self::SLACK) * self.entry_bytes()
    }
}

/// This process's mapping of the memory. All addresses that it takes and gives are the program's.
pub(crate) struct Arena {
    file: File,
    own: NonNull<c_void>,
    pub(super) base: u64,
    pub(super) detail: Detail,
    code_bytes: u64,
    threads: u64,
}

impl Arena {
    /// Sizes and maps an empty file, with logs for one thread. [`place`](Self::place) must follow. The program may have so
    /// much address `space`.
    pub(crate) fn new(file: File, detail: Detail, space: u64) -> io::Result<Self> {
        // Most of a limit on the address space is left to the program.
        let space = space.min(getrlimit(Resource::RLIMIT_AS)?.0);
        let (files, _) = getrlimit(Resource::RLIMIT_FSIZE)?;
        let code_bytes = 1 << (space / 16).min(files / 4).clamp(LEAST_CODE, MOST_CODE).ilog2();
        let bytes = bytes_for(code_bytes, detail, 1);
        resize(&file, bytes)?;
        let length = NonZero::new(bytes as usize).ok_or(io::ErrorKind::InvalidInput)?;
        let protection = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
        // SAFETY: this makes a new mapping, at an address of Linux's choice.
        let own = unsafe { mmap(None, length, protection, MapFlags::MAP_SHARED, &file, 0) }?;
        Ok(Self { file, own, base: 0, detail, code_bytes, threads: 1 })
    }

    /// The program has mapped the file at `base`.
    pub(crate) fn place(&mut self, base: u64) {
        self.base = base;
    }

    pub(crate) fn addresses(&self) -> Range<u64> {
        self.base..self.base + bytes_for(self.code_bytes, self.detail, self.threads)
    }

    /// Makes room for more threads. `remap` must make the program's mapping so many bytes long.
    pub(crate) fn grow(&mut self, remap: impl FnOnce(u64) -> io::Result<()>) -> io::Result<()> {
        let threads = self.threads + self.threads.div_ceil(4);
        let [old, new] =
            [self.threads, threads].map(|it| bytes_for(self.code_bytes, self.detail, it));
        resize(&self.file, new)?;
        remap(new)?;
        // SAFETY: the mapping is this one's own, and nothing borrows from it, since `self` is borrowed mutably.
        self.own = unsafe {
            mremap(self.own, old as usize, new as usize, MRemapFlags::MREMAP_MAYMOVE, None)
        }?;
        self.threads = threads;
        Ok(())
    }

    /// How many threads it has logs for.
    pub(super) fn threads(&self) -> usize {
        self.threads as usize
    }

    pub(super) fn landings(&self) -> Range<u64> {
        self.base + LANDINGS..self.traps().start
    }

    pub(super) fn traps(&self) -> Range<u64> {
        let end = self.code().start;
        end - self.code_bytes / 8..end
    }

    pub(super) fn code(&self) -> Range<u64> {
        let end = self.base + bytes_for(self.code_bytes, self.detail, 0);
        end - self.code_bytes..end
    }

    /// The address of a log. Thread *n* has the numbers 2*n* and 2*n* + 1.
    pub(super) fn log(&self, number: usize) -> u64 {
        self.code().end + number as u64 * log_bytes(self.detail)
    }

    pub(super) fn load<T: Plain>(&self, address: u64) -> T {
        // SAFETY: `pointer` has checked the place, and any bits are a `T`.
        unsafe { self.pointer::<T>(address, 1).read_volatile() }
    }

    /// Writes with one instruction. So a running thread sees all of the value or none, unless it straddles 16
    /// aligned bytes.
    pub(super) fn store_u32(&self, address: u64, value: u32) {
        let place = self.pointer::<[u8; 4]>(address, 1);
        // SAFETY: `pointer` has checked the place, and MOV needs no alignment.
        unsafe {
            std::arch::asm!("mov [{}], {:e}", in(reg) place, in(reg) value, options(nostack, preserves_flags))
        };
    }

    pub(super) fn store<T: Plain>(&self, address: u64, value: T) {
        // SAFETY: `pointer` has checked the place. No slice of it is in use: those are of finished entries.
        unsafe { self.pointer::<T>(address, 1).write_volatile(value) }
    }

    /// Writes code or a table that no thread can reach yet.
    pub(super) fn write(&self, address: u64, bytes: &[u8]) {
        // SAFETY: `pointer` has checked the place, which no slice covers, since those are of logs.
        unsafe { self.pointer::<u8>(address, bytes.len()).copy_from(bytes.as_ptr(), bytes.len()) }
    }

    /// Entries of a log that its thread has finished writing.
    pub(super) fn entries<T: Plain>(&self, address: u64, count: usize) -> &[T] {
        // SAFETY: `pointer` has checked the place, and any bits are a `T`. The thread writes there again only
        // once the log has been emptied.
        unsafe { std::slice::from_raw_parts(self.pointer::<T>(address, count), count) }
    }

    fn pointer<T>(&self, address: u64, count: usize) -> *mut T {
        let Range { start, end } = self.addresses();
        assert!(start <= address && address + (count * size_of::<T>()) as u64 <= end);
        let pointer = self.own.as_ptr().wrapping_byte_add((address - start) as usize).cast::<T>();
        assert!(pointer.is_aligned());
        pointer
    }
}

impl Drop for Arena {
    fn drop(&mut self) {
        let Range { start, end } = self.addresses();
        // SAFETY: every reference into the mapping borrows `self`.
        _ = unsafe { munmap(self.own, (end - start) as usize) };
    }
}

/// A type of which any bits are a value.
pub(super) trait Plain: Copy {}

impl Plain for u8 {}
impl Plain for u32 {}
impl Plain for u64 {}
impl Plain for pmu_sim::internal::Access {}

fn log_bytes(detail: Detail) -> u64 {
    PAGE + Stream::ALL.iter().map(|it| it.bytes(detail)).sum::<u64>()
}

/// The landings take half as much as the code, and the traps an eighth.
fn bytes_for(code_bytes: u64, detail: Detail, threads: u64) -> u64 {
    LANDINGS + code_bytes / 2 + code_bytes / 8 + code_bytes + 2 * threads * log_bytes(detail)
}

/// Linux would answer a size past the limit with SIGXFSZ.
fn resize(file: &File, bytes: u64) -> io::Result<()> {
    if bytes > getrlimit(Resource::RLIMIT_FSIZE)?.0 {
        return Err(io::Error::other(format!("the limit on file sizes is below {bytes} bytes")));
    }
    file.set_len(bytes)
}
