//! Telling kernels and disks from other files. QEMU would run most files as an ancient Linux, and
//! firmware waits for ever in front of a disk that it cannot boot.

use crate::os::vm::GuestError;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

/// A Multiboot header must lie within so many bytes.
const MULTIBOOT_HEAD: usize = 8192;
const MULTIBOOT_MAGIC: u32 = 0x1BAD_B002;
/// Where ISO 9660 has its first volume descriptor, and El Torito its boot record.
const ISO_DESCRIPTOR: usize = 0x8001;
const BOOT_RECORD: usize = 0x8807;
const HEAD: u64 = 0x9000;
/// QEMU takes an EFI program for a Linux kernel, and refuses it unless it is longer than the set-up code
/// that one byte of it seems to announce.
const LEAST_EFI_LENGTH: usize = 257 * 512;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Format {
    BzImage,
    Multiboot,
    /// QEMU refuses it clearly if it has no PVH note.
    Elf,
    Efi,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Medium {
    Disk,
    Cd,
}

/// The format of a kernel that the firmware can boot. `is_uefi` is `None` if that is not known.
pub(super) fn format_of(kernel: &Path, is_uefi: Option<bool>) -> Result<Format, GuestError> {
    let head = head_of(kernel)?;
    let start = &head[..head.len().min(MULTIBOOT_HEAD)];
    let words: Vec<u32> = start.as_chunks().0.iter().copied().map(u32::from_le_bytes).collect();
    let is_multiboot = |&[magic, flags, checksum]: &[u32; 3]| {
        magic == MULTIBOOT_MAGIC && magic.wrapping_add(flags).wrapping_add(checksum) == 0
    };
    let is_efi = head.starts_with(b"MZ");
    let why = if has(&head, 0x202, b"HdrS") {
        return Ok(Format::BzImage);
    } else if is_uefi == Some(true) && !is_efi {
        "UEFI boots only a bzImage or an EFI program directly"
    } else if is_uefi != Some(true) && words.array_windows().any(is_multiboot) {
        return Ok(Format::Multiboot);
    } else if head.starts_with(b"\x7FELF") {
        return Ok(Format::Elf);
    } else if is_efi && is_uefi != Some(false) {
        return Ok(Format::Efi);
    } else if is_efi {
        "it is an EFI program, which needs --uefi"
    } else if has(&head, ISO_DESCRIPTOR, b"CD001") || has_boot_sector(&head) {
        "it is the image of a disk, which --disk boots"
    } else {
        "it is not a bzImage, a Multiboot kernel or a PVH ELF file"
    };
    Err(GuestError::NoKernel(kernel.into(), why))
}

/// The kind of a disk's image. If it `boots`, it must be one that the firmware could boot.
pub(super) fn medium_of(disk: &Path, is_uefi: bool, boots: bool) -> Result<Medium, GuestError> {
    let head = head_of(disk)?;
    let is_cd = has(&head, ISO_DESCRIPTOR, b"CD001");
    let why = if head.starts_with(b"QFI\xFB") {
        "it is no raw image; give it to QEMU with `-- -drive file=…`"
    } else if is_cd && (!boots || has(&head, BOOT_RECORD, b"EL TORITO")) {
        return Ok(Medium::Cd);
    } else if !boots || has_boot_sector(&head) || is_cd && is_uefi {
        return Ok(Medium::Disk);
    } else {
        "it has neither a boot sector nor a CD's boot record"
    };
    Err(GuestError::NoDisk(disk.into(), why))
}

/// The program, with the zeros after it that QEMU needs.
pub(super) fn padded_efi_program(path: &Path) -> Result<Vec<u8>, GuestError> {
    let read = std::fs::read(path);
    let mut program =
        read.map_err(|source| GuestError::Unreadable { path: path.into(), source })?;
    program.resize(program.len().max(LEAST_EFI_LENGTH), 0);
    Ok(program)
}

fn has(head: &[u8], offset: usize, bytes: &[u8]) -> bool {
    head.get(offset..).is_some_and(|rest| rest.starts_with(bytes))
}

fn has_boot_sector(head: &[u8]) -> bool {
    has(head, 510, &[0x55, 0xAA])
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
