//! Symbols in text files: Linux's list of its own, and those that JIT compilers write for perf.

use super::table::{Symbol, Table};
use std::fs::File;
use std::io::Read;
use std::path::Path;

const LARGEST_LIST: u64 = 256 << 20;
/// The list gives no sizes. No function is this long, so a gap ends what is before it.
const LONGEST_KERNEL_FUNCTION: u64 = 1 << 20;

/// A file that cannot be read is empty.
pub(super) fn read(path: &Path) -> Vec<u8> {
    let mut bytes = Vec::new();
    if path.is_file() {
        _ = File::open(path).and_then(|file| file.take(LARGEST_LIST).read_to_end(&mut bytes));
    }
    bytes
}

fn hex(digits: &str) -> Option<u64> {
    u64::from_str_radix(digits.trim_start_matches("0x"), 16).ok()
}

/// Lines of `START SIZE NAME`. Of two at one address, the later holds.
pub(super) fn jit_symbols(text: &str) -> Table {
    let symbols = text.lines().rev().filter_map(|line| {
        let (start, rest) = line.split_once(' ')?;
        let (size, name) = rest.split_once(' ')?;
        let start = hex(start)?;
        Some(Symbol::new(start..start.checked_add(hex(size)?)?, name, ""))
    });
    Table::new(symbols.collect())
}

/// The text of `/proc/kallsyms`: lines of `ADDRESS TYPE NAME`, and then perhaps a module.
pub(super) struct Kallsyms<'a>(pub(super) &'a str);

impl<'a> Kallsyms<'a> {
    /// Without privilege all addresses are 0.
    pub(super) fn entries(&self) -> impl DoubleEndedIterator<Item = (u64, &'a str)> + use<'a> {
        self.0.lines().filter_map(|line| {
            let mut words = line.split_ascii_whitespace();
            Some((hex(words.next()?).filter(|&address| address != 0)?, words.nth(1)?))
        })
    }

    /// As in perf, the last of several names for an address holds.
    pub(super) fn table(&self) -> Table {
        let symbols = self.entries().rev().map(|(start, name)| {
            Symbol::new(start..start.saturating_add(LONGEST_KERNEL_FUNCTION), name, "")
        });
        Table::new(symbols.collect())
    }
}
