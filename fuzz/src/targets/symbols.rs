//! The input is an address, and a file that is tried as an ELF file, as the list of a JIT compiler
//! and as that of Linux.

use crate::bytes::Bytes;
use pmu_trace::pt::Program;
use pmu_trace::{Mapping, Record, Symbolizer, Thread, What};
use std::fs;

/// The start of the program, of its anonymous memory, and of Linux.
const STARTS: [u64; 3] = [0x10_0000, 0x20_0000, 0xFFFF_FFFF_8100_0000];
const SIZE: u64 = 0x1_0000;

pub(super) fn check(mut input: Bytes<'_>) {
    let (offset, root) = (input.number(2), tempfile::tempdir().unwrap());
    let program = root.path().join("program");
    fs::write(&program, input.0).unwrap();
    for (directory, name) in [("tmp", "perf-1.map"), ("proc", "kallsyms")] {
        let directory = root.path().join(directory);
        fs::create_dir(&directory)
            .and_then(|()| fs::hard_link(&program, directory.join(name)))
            .unwrap();
    }
    let mapping = |start: u64, path: &str, offset| Mapping::new(start..start + SIZE, path, offset);
    let mut symbolizer = Symbolizer::default();
    symbolizer.set_root(root.path()).unwrap();
    for what in [
        What::Map(mapping(STARTS[0], "/program", 0)),
        What::Map(mapping(STARTS[1], "", 0)),
        What::MapKernel(mapping(STARTS[2], "[kernel.kallsyms]_text", STARTS[2])),
    ] {
        symbolizer.add(&Record::new(0, Thread { pid: 1, tid: 1 }, what));
    }
    let is_elf = symbolizer.add_elf(&program).is_ok();
    assert!(Program::default().add_elf(&program, 0).is_err() || is_elf);
    for address in STARTS.into_iter().chain([0]).flat_map(|it| [it, it + offset]) {
        let location = symbolizer.locate(1, address);
        assert_eq!(location.frames.last().map(|it| &it.function), Some(&location.function));
        assert!(!location.to_string().is_empty());
    }
}

/// An ELF file comes with the corpus.
pub(super) fn seeds() -> Vec<Vec<u8>> {
    let lists = [
        "200000 10 first\n0x200010 0x20 _ZN5shape4areaIiEET_S1_\n200030 8 _RNvCs1234_7mycrate4main\n",
        "ffffffff81000000 T _text\nffffffff81000010 t f\t[module]\nffffffff81010000 T _etext\n",
    ];
    lists.map(|list| [&[0x10, 0], list.as_bytes()].concat()).into()
}
