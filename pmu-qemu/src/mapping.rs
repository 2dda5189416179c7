//! Memory that is shared with another process through a file.

use std::ffi::{c_int, c_void};
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::ptr::{self, NonNull};

unsafe extern "C" {
    pub(crate) fn mmap(
        address: *mut c_void,
        length: usize,
        protection: c_int,
        flags: c_int,
        fd: c_int,
        offset: i64,
    ) -> *mut c_void;
    fn munmap(address: *mut c_void, length: usize) -> c_int;
}

/// A shared mapping of a file that holds one `T`. It starts at a page.
pub(crate) struct Mapping<T>(NonNull<T>);

impl<T> Mapping<T> {
    /// Gives an empty file its size, so that it holds zeros, and maps it.
    pub(crate) fn create(file: &File) -> io::Result<Self> {
        file.set_len(size_of::<T>() as u64)?;
        Self::open(file)
    }

    pub(crate) fn open(file: &File) -> io::Result<Self> {
        const READ_WRITE: c_int = 3;
        const SHARED: c_int = 1;
        // SAFETY: this makes a new mapping, at an address of the kernel's choice.
        let address = unsafe {
            mmap(ptr::null_mut(), size_of::<T>(), READ_WRITE, SHARED, file.as_raw_fd(), 0)
        };
        match NonNull::new(address.cast()) {
            Some(shared) if address as isize != -1 => Ok(Self(shared)),
            _ => Err(io::Error::last_os_error()),
        }
    }

    pub(crate) fn as_ptr(&self) -> *mut T {
        self.0.as_ptr()
    }
}

impl<T> Drop for Mapping<T> {
    fn drop(&mut self) {
        // SAFETY: every reference into the mapping borrows its owner.
        unsafe { munmap(self.0.as_ptr().cast(), size_of::<T>()) };
    }
}

/// Keeps what one side writes off the cache lines of the other's.
#[repr(align(128))]
pub(crate) struct Apart<T>(pub(crate) T);
