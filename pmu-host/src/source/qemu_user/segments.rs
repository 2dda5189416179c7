//! Finding the code in a mapping of QEMU's.
//!
//! QEMU only reads a program's code, so Linux joins it with the read-only segments around it. Tools
//! such as llvm-profgen find a program's address by the mapping of its executable segment.

use crate::os::linux::open_regular;
use crate::sys::maps;
use object::elf::{FileHeader64, PF_X, PT_LOAD};
use object::read::elf::{FileHeader, ProgramHeader};
use object::{LittleEndian, ReadCache};
use pmu_trace::Mapping;

const PAGE: u64 = 4096;

/// The parts of `mapping` that hold its file's executable segments; all of it if there are none.
pub(super) fn code_in(mapping: Mapping) -> Vec<Mapping> {
    executable_parts(&mapping).filter(|parts| !parts.is_empty()).unwrap_or_else(|| vec![mapping])
}

fn executable_parts(mapping: &Mapping) -> Option<Vec<Mapping>> {
    let file = ReadCache::new(open_regular(&mapping.path)?);
    let header = FileHeader64::<LittleEndian>::parse(&file).ok()?;
    let segments = header.program_headers(LittleEndian, &file).ok()?.iter();
    let code = segments
        .filter(|it| it.p_type(LittleEndian) == PT_LOAD && it.p_flags(LittleEndian).contains(PF_X));
    let address_of = |offset: u64| {
        let address = mapping.addresses.start.saturating_add(offset.saturating_sub(mapping.offset));
        address.min(mapping.addresses.end)
    };
    let parts = code.map(|segment| {
        let (start, size) = segment.file_range(LittleEndian);
        let end = start.saturating_add(size).checked_next_multiple_of(PAGE).unwrap_or(u64::MAX);
        address_of(start - start % PAGE)..address_of(end)
    });
    Some(parts.filter(|part| !part.is_empty()).map(|part| maps::part_of(mapping, part)).collect())
}
