//! What an ELF file says about its code.

use object::{Object, ObjectSegment, ObjectSymbol, ReadCache, SymbolKind};
use std::fs::File;
use std::ops::Range;
use std::path::Path;

/// The functions of one file.
#[derive(Default)]
pub(crate) struct Symbols {
    /// Ranges of the file, each with the address for which it was linked.
    segments: Vec<(Range<u64>, u64)>,
    /// By address.
    functions: Vec<(Range<u64>, String)>,
}

impl Symbols {
    /// A file that cannot be read has no functions.
    pub(crate) fn of(path: &Path) -> Self {
        with_elf(path, |elf| {
            let segment = |segment: object::Segment<'_, '_, _>| {
                let (offset, size) = segment.file_range();
                (offset..offset.saturating_add(size), segment.address())
            };
            let mut functions: Vec<_> = (elf.symbols().chain(elf.dynamic_symbols()))
                .filter(|symbol| symbol.kind() == SymbolKind::Text && symbol.size() > 0)
                .filter_map(|symbol| {
                    let addresses =
                        symbol.address()..symbol.address().saturating_add(symbol.size());
                    Some((addresses, symbol.name().ok()?.to_owned()))
                })
                .collect();
            functions.sort_by_key(|(addresses, _)| addresses.start);
            Some(Self { segments: elf.segments().map(segment).collect(), functions })
        })
        .unwrap_or_default()
    }

    /// The demangled name of the function at an offset in the file.
    pub(crate) fn function_at(&self, offset: u64) -> Option<String> {
        let (range, linked_at) = self.segments.iter().find(|(range, _)| range.contains(&offset))?;
        let address = linked_at.wrapping_add(offset - range.start);
        let after = self.functions.partition_point(|(addresses, _)| addresses.start <= address);
        let (_, name) =
            self.functions[..after].last().filter(|(addresses, _)| addresses.contains(&address))?;
        Some(format!("{:#}", rustc_demangle::demangle(name)))
    }
}

pub(crate) fn build_id(path: &Path) -> Option<Vec<u8>> {
    with_elf(path, |elf| Some(elf.build_id().ok()??.to_vec()))
}

fn with_elf<T>(
    path: &Path,
    read: impl for<'a> FnOnce(object::File<'a, &'a ReadCache<File>>) -> Option<T>,
) -> Option<T> {
    // A name such as `[vdso]` is no path, and a device or a pipe could block.
    if !path.is_absolute() || !path.is_file() {
        return None;
    }
    read(object::File::parse(&ReadCache::new(File::open(path).ok()?)).ok()?)
}
