//! Telling a kernel from any other file. QEMU would run most of those as an ancient Linux.

use crate::os::vm::GuestError;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

/// A Multiboot header must lie within so many bytes.
const HEAD: u64 = 8192;
const MULTIBOOT_MAGIC: u32 = 0x1BAD_B002;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Format {
    BzImage,
    Multiboot,
    /// QEMU refuses it clearly if it has no PVH note.
    Elf,
}

pub(super) fn format_of(kernel: &Path) -> Result<Format, GuestError> {
    let head = head_of(kernel)?;
    let words: Vec<u32> = head.as_chunks().0.iter().copied().map(u32::from_le_bytes).collect();
    let is_multiboot = |&[magic, flags, checksum]: &[u32; 3]| {
        magic == MULTIBOOT_MAGIC && magic.wrapping_add(flags).wrapping_add(checksum) == 0
    };
    if head.get(0x202..0x206) == Some(b"HdrS") {
        Ok(Format::BzImage)
    } else if words.array_windows().any(is_multiboot) {
        Ok(Format::Multiboot)
    } else if head.starts_with(b"\x7FELF") {
        Ok(Format::Elf)
    } else {
        Err(GuestError::NoKernel(kernel.into()))
    }
}

pub(super) fn head_of(path: &Path) -> Result<Vec<u8>, GuestError> {
    let read = || {
        // To open a pipe could take for ever, and QEMU could not use it.
        if !path.metadata()?.is_file() {
            return Err(io::Error::other("it is not a regular file"));
        }
        let mut head = Vec::new();
        File::open(path)?.take(HEAD).read_to_end(&mut head).map(|_| head)
    };
    read().map_err(|source| GuestError::Unreadable { path: path.into(), source })
}
