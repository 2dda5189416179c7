//! Finding the running kernel's build id.

use pmu_core::Image;

const ELF_MAGIC: [u8; 4] = *b"\x7FELF";
const LOADED: u32 = 1;
const NOTES: u32 = 4;
/// Three lengths, and the name `GNU`.
const NOTE_HEADER: usize = 16;

#[repr(C)]
#[derive(Clone, Copy)]
struct Segment {
    kind: u32,
    _flags: u32,
    offset: u64,
    address: u64,
    _physical: u64,
    size: u64,
    _size_in_memory: u64,
    alignment: u64,
}

/// Says which build of the kernel is running and where, for
/// [`ProfilerConfig::image`](pmu_core::ProfilerConfig::image).
///
/// `start` is the kernel's `.note.gnu.build-id` section, which a linker script can give a symbol.
/// With no script, it is the ELF header, which the linker calls `__ehdr_start`. A kernel that was
/// linked without `--build-id` has no such note, and any ELF file is then taken to be its own.
///
/// # Safety
/// The note, or else the ELF headers and the notes that they name, are mapped and never change.
pub unsafe fn find_image(start: *const u8) -> Image {
    // SAFETY: the caller says that it is one or the other.
    let image = unsafe {
        if read::<[u8; 4]>(start, 0) == ELF_MAGIC { from_header(start) } else { from_note(start) }
    };
    image.unwrap_or_default()
}

/// # Safety
/// As for [`find_image`], with an ELF header.
unsafe fn from_header(header: *const u8) -> Option<Image> {
    // SAFETY: these are the header's `e_phoff` and `e_phnum`.
    let (table, count) = unsafe { (read::<usize>(header, 32), read::<u16>(header, 56)) };
    let segments = (0..usize::from(count)).map(|index| {
        // SAFETY: the header says that the table has this entry.
        unsafe { read::<Segment>(header.wrapping_add(table), index.wrapping_mul(56)) }
    });
    let first = segments.clone().find(|it| it.kind == LOADED && it.offset == 0)?;
    let moved_by = (header.expose_provenance() as u64).wrapping_sub(first.address);
    for notes in segments.filter(|it| it.kind == NOTES) {
        let (mut at, spare) = (0, if notes.alignment == 8 { 7 } else { 3 });
        let padded = |length: u64| length.wrapping_add(spare) & !spare;
        while notes.size.saturating_sub(at) >= NOTE_HEADER as u64 {
            let address = notes.address.wrapping_add(moved_by).wrapping_add(at);
            let note = core::ptr::with_exposed_provenance::<u8>(address as usize);
            // SAFETY: the caller says that the notes are mapped.
            let (image, [name, value]) = unsafe { (from_note(note), read::<[u32; 2]>(note, 0)) };
            if image.is_some() {
                return image;
            }
            at = at.wrapping_add(padded(padded(12 + u64::from(name)).wrapping_add(value.into())));
        }
    }
    Some(Image::at_offset(moved_by))
}

/// # Safety
/// At least a note's header is mapped there for good, and the rest if it is that of a build id.
unsafe fn from_note(note: *const u8) -> Option<Image> {
    // SAFETY: the caller says that the header is mapped.
    let [4, length, 3, _] = (unsafe { read::<[u32; 4]>(note, 0) }) else { return None };
    // SAFETY: the header is that of a build id of this length.
    Image::from_note(unsafe { core::slice::from_raw_parts(note, NOTE_HEADER + length as usize) })
}

/// # Safety
/// The bytes are mapped, and any value of them is a `T`.
unsafe fn read<T>(start: *const u8, offset: usize) -> T {
    // SAFETY: the caller answers for the bytes.
    unsafe { start.wrapping_add(offset).cast::<T>().read_unaligned() }
}

#[cfg(test)]
mod tests {
    extern crate std;

    use super::*;
    use std::vec::Vec;

    const LINKED_AT: u64 = 0x20_0000;
    const OTHER_NOTE: &[u8] = b"\x04\0\0\0\x05\0\0\0\x12\0\0\0Xen\0value\0\0\0";
    const BUILD_ID: &[u8] = b"\x04\0\0\0\x08\0\0\0\x03\0\0\0GNU\0build id";

    /// An ELF header, a loaded segment, and one of notes.
    fn loaded(notes: &[u8]) -> &'static [u8] {
        let header = [u32::from_le_bytes(ELF_MAGIC).into(), 0, 0, 0, 64, 0, 0, 2];
        let code = [1, 0, LINKED_AT, 0, 4096, 4096, 4096];
        let of_notes = [4, 176, LINKED_AT + 176, 0, notes.len() as u64, 0, 4];
        let words = [&header[..], &code, &of_notes].concat().into_iter();
        Vec::from_iter(words.flat_map(u64::to_le_bytes).chain(notes.iter().copied())).leak()
    }

    fn find(bytes: &'static [u8]) -> Image {
        // SAFETY: the bytes are whole, and never change.
        unsafe { find_image(bytes.as_ptr()) }
    }

    #[test]
    fn the_build_id_is_found_from_its_note_and_from_the_elf_header() {
        let kernel = loaded(&[OTHER_NOTE, BUILD_ID].concat());
        let note = &kernel[kernel.len() - BUILD_ID.len()..];
        assert_eq!([find(kernel), find(note)], [Image::from_note(note).unwrap(); 2]);
    }

    #[test]
    fn with_no_build_id_the_header_still_shows_how_far_the_kernel_has_moved() {
        let kernel = loaded(OTHER_NOTE);
        let moved_by = (kernel.as_ptr().addr() as u64).wrapping_sub(LINKED_AT);
        assert_eq!(find(kernel), Image::at_offset(moved_by));
        assert_eq!(find(OTHER_NOTE), Image::at_offset(0));
    }
}
