//! Symbols in text files: Linux's list of its own, and those that JIT compilers write for perf.

use super::table::{Symbol, Table};
use std::fs::File;
use std::io::Read;
use std::path::Path;

const LARGEST_LIST: u64 = 256 << 20;
/// The list gives no sizes. No function is this long, so a gap ends what is before it.
const LONGEST_KERNEL_FUNCTION: u64 = 1 << 20;

/// A file that cannot be read is empty. So is one past the limit, since a later line may hold over
/// an earlier one.
pub(super) fn read(path: &Path) -> Vec<u8> {
    let mut bytes = Vec::new();
    if path.metadata().is_ok_and(|it| it.is_file() && it.len() <= LARGEST_LIST) {
        // The files of /proc have no length.
        _ = File::open(path).and_then(|file| file.take(LARGEST_LIST).read_to_end(&mut bytes));
    }
    bytes
}

/// UTF-8, or UTF-16 with a byte-order mark.
pub(super) fn read_text(path: &Path) -> String {
    encoding_rs::UTF_8.decode(&read(path)).0.into_owned()
}

fn lines(text: &str) -> impl DoubleEndedIterator<Item = &str> {
    text.split(['\n', '\r']).map(str::trim)
}

fn hex(word: &str) -> Option<u64> {
    let digits = word.strip_prefix("0x").or(word.strip_prefix("0X"));
    u64::from_str_radix(digits.unwrap_or(word), 16).ok()
}

/// Lines of `START SIZE NAME`. Of two at one address, the later holds.
pub(super) fn jit_symbols(text: &str) -> Table {
    let symbols = lines(text).rev().filter_map(|line| {
        let (start, rest) = line.split_once(char::is_whitespace)?;
        let (size, name) = rest.trim_start().split_once(char::is_whitespace)?;
        let start = hex(start)?;
        Some(Symbol::new(start..start.checked_add(hex(size)?)?, name.trim_start(), ""))
    });
    Table::new(symbols.collect())
}

/// The text of `/proc/kallsyms`: lines of `ADDRESS TYPE NAME`, and then perhaps a module.
pub(super) struct Kallsyms<'a>(pub(super) &'a str);

impl<'a> Kallsyms<'a> {
    /// Without privilege all addresses are 0.
    pub(super) fn entries(&self) -> impl DoubleEndedIterator<Item = (u64, &'a str)> + use<'a> {
        lines(self.0).filter_map(|line| {
            let mut words = line.split_whitespace();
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_as_people_save_it_reads_like_a_clean_one() {
        let forms: [fn(&str) -> Vec<u8>; 6] = [
            |text| text.into(),
            |text| format!("\u{FEFF}{}", text.replace('\n', " \r\n")).into(),
            |text| format!("\u{FEFF}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect(),
            |text| text.replace('\n', "\r").into(),
            |text| format!(" 0X{}", text.replace(' ', " \t")).into(),
            |text| [b"caf\xE9\n", text.as_bytes()].concat(),
        ];
        for (number, form) in forms.into_iter().enumerate() {
            let file = tempfile::NamedTempFile::new().unwrap();
            std::fs::write(&file, form("a0 8 first\nb0 8 last\n")).unwrap();
            let text = read_text(file.path());
            for table in [jit_symbols(&text), Kallsyms(&text).table()] {
                let names = [0xA1, 0xB1].map(|at| table.at(at).map(|symbol| &**symbol.name()));
                assert_eq!(names, [Some("first"), Some("last")], "form {number}");
            }
        }
    }
}
