//! Names by address.

use std::fmt;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

/// Back-references let a short mangled name stand for an enormous one.
const LONGEST_NAME: usize = 16 << 10;

pub(super) struct Symbol {
    pub(super) addresses: Range<u64>,
    mangled: Box<str>,
    /// A stub's name is that of its function with this after it.
    suffix: &'static str,
    name: OnceLock<Arc<str>>,
    /// Whether its name only says where it is, since the file has none for it.
    pub(super) is_nameless: bool,
}

impl Symbol {
    pub(super) fn new(addresses: Range<u64>, mangled: &str, suffix: &'static str) -> Self {
        Self {
            addresses,
            mangled: mangled.into(),
            suffix,
            name: OnceLock::new(),
            is_nameless: false,
        }
    }

    /// A function that is known to begin here, as `FILE+0xADDRESS`.
    pub(super) fn nameless(addresses: Range<u64>, file_name: &str) -> Self {
        let name = format!("{file_name}+{:#x}", addresses.start);
        Self { is_nameless: true, ..Self::new(addresses, &name, "") }
    }

    pub(super) fn name(&self) -> &Arc<str> {
        self.name.get_or_init(|| (demangle(&self.mangled) + self.suffix).into())
    }
}

/// Symbols in the order of their addresses.
#[derive(Default)]
pub(super) struct Table(Vec<Symbol>);

impl Table {
    /// Of several symbols at one address, the first is kept.
    pub(super) fn new(mut symbols: Vec<Symbol>) -> Self {
        symbols.sort_by_key(|symbol| symbol.addresses.start);
        symbols.dedup_by_key(|symbol| symbol.addresses.start);
        Self(symbols)
    }

    /// Adds those of `more` that begin where there is no symbol. Each ends where the next begins.
    pub(super) fn fill(self, mut more: Vec<Symbol>) -> Self {
        more.retain(|symbol| self.at(symbol.addresses.start).is_none());
        Self::new(self.0.into_iter().chain(more).collect())
    }

    pub(super) fn at(&self, address: u64) -> Option<&Symbol> {
        let after = self.0.partition_point(|symbol| symbol.addresses.start <= address);
        self.0[..after].last().filter(|symbol| symbol.addresses.contains(&address))
    }
}

/// A Rust name without its hash, or a C++ name without its parameters, as perf shows them.
pub(super) fn demangle(mangled: &str) -> String {
    use cpp_demangle::{DemangleOptions, Symbol};
    use fmt::Write;
    let mut name = Bounded(String::new());
    let written = match rustc_demangle::try_demangle(mangled) {
        Ok(rust) => write!(name, "{rust:#}").ok(),
        Err(_) if mangled.starts_with("_Z") => Symbol::new(mangled).ok().and_then(|symbol| {
            let options = DemangleOptions::new().no_params().no_return_type();
            symbol.structured_demangle(&mut name, &options).ok()
        }),
        Err(_) => None,
    };
    written.map_or_else(|| mangled.to_owned(), |()| name.0)
}

struct Bounded(String);

impl fmt::Write for Bounded {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        self.0 += text;
        if self.0.len() > LONGEST_NAME { Err(fmt::Error) } else { Ok(()) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_of_each_language_lose_their_mangling_and_others_stay() {
        for (mangled, name) in [
            ("_ZN4core3ptr13drop_in_place17h0123456789abcdefE.llvm.12", "core::ptr::drop_in_place"),
            ("_RNvCs1234_7mycrate4main", "mycrate::main"),
            ("_ZN5shape4areaIiEET_S1_", "shape::area<int>"),
            ("_ZNK3BoxltERKS_", "Box::operator<"),
            ("_Zebra", "_Zebra"),
            ("i", "i"),
        ] {
            assert_eq!(demangle(mangled), name);
        }
    }

    #[test]
    fn a_label_names_only_what_no_function_does() {
        let functions = Table::new(vec![Symbol::new(10..20, "function", "")]);
        let labels = [(0, "before"), (15, "inside"), (30, "after")];
        let table = functions.fill(labels.map(|(at, name)| Symbol::new(at..40, name, "")).into());
        let names = [9, 16, 25, 39, 40].map(|at| table.at(at).map(|symbol| &**symbol.name()));
        assert_eq!(names, [Some("before"), Some("function"), None, Some("after"), None]);
    }
}
