//! Stands in for the build id of an ELF file that has none. Recordings store the result, so the way
//! in which it is computed must not change.

use crate::identity::Checksums;
use flate2::Crc;
use object::{Object, ObjectSection, ObjectSymbol, SectionKind, SymbolKind};

/// It is `None` for a file with neither sections of code nor symbols.
pub(super) fn of<'a>(elf: &impl Object<'a>) -> Option<Checksums> {
    // Tools reorder symbols, so these are sums over the parts, in any order.
    let mut sums = Checksums { code: 0, symbols: 0 };
    for section in elf.sections().filter(|section| section.kind() == SectionKind::Text) {
        sums.code = sums.code.wrapping_add(checksum(section.address(), section.data().ok()?));
    }
    for symbol in elf.symbols().filter(|it| it.kind() == SymbolKind::Text && it.is_definition()) {
        let name = symbol.name_bytes().ok()?;
        sums.symbols = sums.symbols.wrapping_add(checksum(symbol.address(), name));
    }
    (sums.code != 0 || sums.symbols != 0).then_some(sums)
}

fn checksum(address: u64, bytes: &[u8]) -> u64 {
    let mut crc = Crc::new();
    crc.update(&address.to_le_bytes());
    crc.update(bytes);
    crc.sum().into()
}
