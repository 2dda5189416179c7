//! The functions of an ELF file, from its symbol tables.
//!
//! `pmu-trace` finds more names, but a crate's tests should not have to build its readers of DWARF and PDB.

use cpp_demangle::{DemangleOptions, Symbol};
use object::read::elf::ElfFile64;
use object::{Endianness, Object, ObjectSegment, ObjectSymbol, elf};
use pmu_trace::function_pattern::without_suffix;
use std::ops::Range;
use std::path::Path;

#[derive(Default)]
pub(crate) struct Functions {
    /// Each function's offsets in the file and its mangled name, in the order of the file.
    direct: Vec<(Range<u64>, String)>,
    /// The mangled names of those that are chosen at run time, such as `strlen`. Their symbols are of the code that chooses.
    indirect: Vec<String>,
    is_go: bool,
}

impl Functions {
    /// A file that cannot be read has none.
    pub(crate) fn read(path: &Path) -> Self {
        let bytes = (path.is_absolute() && path.is_file()).then(|| std::fs::read(path).ok());
        bytes.flatten().and_then(|bytes| Self::parse(&bytes)).unwrap_or_default()
    }

    fn parse(bytes: &[u8]) -> Option<Self> {
        let file = ElfFile64::<Endianness>::parse(bytes).ok()?;
        let offset_of = |address: u64| {
            file.segments().find_map(|segment| {
                let (start, size) = segment.file_range();
                address.checked_sub(segment.address()).filter(|&at| at < size)?.checked_add(start)
            })
        };
        let of_type = |kind| {
            let symbols = file.symbols().chain(file.dynamic_symbols());
            symbols.filter(move |it| it.elf_symbol().st_type() == kind && !it.is_undefined())
        };
        let mut functions = Vec::from_iter(of_type(elf::STT_FUNC).filter_map(|symbol| {
            let start = offset_of(symbol.address())?;
            Some((start..start.saturating_add(symbol.size()), symbol.name().ok()?.to_owned()))
        }));
        // Of the aliases of a function, the last names it.
        functions.sort_by_key(|(at, name)| (at.start, at.end, std::cmp::Reverse(name.len())));
        let indirect = of_type(elf::STT_GNU_IFUNC).filter_map(|it| Some(it.name().ok()?.into()));
        let is_go = file.section_by_name(".go.buildinfo").is_some();
        Some(Self { direct: functions, indirect: indirect.collect(), is_go })
    }

    /// The offset at which each begins, and its name.
    pub(crate) fn iter(&self) -> impl Iterator<Item = (u64, String)> {
        self.direct.iter().map(|(offsets, name)| (offsets.start, demangle(name)))
    }

    /// The names of those whose calls cannot be followed: the code of an indirect function is not known, and a Go
    /// function's return is not seen once its stack has moved. Only Go's names have a dot.
    pub(crate) fn uncountable(&self) -> impl Iterator<Item = String> {
        let go = self.direct.iter().filter(|_| self.is_go).map(|(_, name)| demangle(name));
        go.filter(|name| name.contains('.')).chain(self.indirect.iter().map(|name| demangle(name)))
    }

    /// The mangled name of the one that holds `offset`.
    pub(crate) fn at(&self, offset: u64) -> Option<&str> {
        let after = self.direct.partition_point(|(offsets, _)| offsets.start <= offset);
        self.direct[..after]
            .last()
            .filter(|(offsets, _)| offsets.contains(&offset))
            .map(|it| &*it.1)
    }
}

/// A Rust name has no hash, and a C++ name no parameters. A compiler's copy or part of a function, such as
/// `parse.constprop.0`, has the name of the whole.
pub(crate) fn demangle(mangled: &str) -> String {
    if let Ok(rust) = rustc_demangle::try_demangle(mangled) {
        return format!("{rust:#}");
    }
    let whole = without_suffix(mangled.split('@').next().unwrap_or_default());
    let options = DemangleOptions::new().no_params().no_return_type();
    let cpp = Symbol::new(whole).ok().filter(|_| whole.starts_with("_Z"));
    cpp.and_then(|it| it.demangle_with_options(&options).ok()).unwrap_or_else(|| whole.into())
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_compilers_suffix_is_taken_off_and_the_rest_of_a_go_name_is_not() {
        let names = ["parse.constprop.0", "_Z5parsei.cold", "puts@@GLIBC_2.2.5", "main.parse"];
        assert_eq!(names.map(super::demangle), ["parse", "parse", "puts", "main.parse"]);
    }
}
