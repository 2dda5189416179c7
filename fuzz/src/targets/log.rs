//! The input is a file, or else payloads, which get frames with the right checksums.

use crate::bytes::{Bytes, checksum, joined, stored};
use crate::consumers::{Contents, decode};
use base64::{Engine, engine::general_purpose::STANDARD_NO_PAD};
use pmu_trace::ReadOptions;
use pmu_trace::pt::TraceFile;

pub(super) const BINARY: &[u8] = include_bytes!("../../../tests/fixtures/format-1/binary.log");
const TEXT: &str = include_str!("../../../tests/fixtures/format-1/serial.log");
const LONGEST_PAYLOAD: usize = 720;

pub(super) fn check(mut input: Bytes<'_>) {
    let [is_file] = input.flags();
    if is_file {
        return Contents::of(input.0).consume();
    }
    let (mut binary, mut text) = (Vec::new(), String::new());
    for payload in input.parts().map(|part| &part[..part.len().min(LONGEST_PAYLOAD)]) {
        let sealed = [payload, &checksum(&[&[1], payload].concat())].concat();
        binary.extend(
            [&[0xB7, 0x50, 1][..], &(payload.len() as u16).to_le_bytes(), &sealed].concat(),
        );
        text += &format!("[0.1] \x1B[1m@pmu1:\x1B[m{};\r\n", STANDARD_NO_PAD.encode(sealed));
    }
    let contents = Contents::of(&binary);
    assert_eq!(Contents::of(text.as_bytes()), contents, "the two forms differ");
    contents.consume();
    if contents.description.trace.is_some() {
        let file = TraceFile::read(stored(&binary), ReadOptions::new());
        file.iter().for_each(|file| decode(file).unwrap());
    }
}

pub(super) fn seeds() -> Vec<Vec<u8>> {
    let (mut binary, mut payloads) = (Bytes(BINARY), Vec::new());
    while binary.take(3) == [0xB7, 0x50, 1] {
        payloads.push(binary.part().to_vec());
        binary.take(4);
    }
    let unframed = |line: &str| {
        let sealed =
            STANDARD_NO_PAD.decode(line.strip_prefix("@pmu1:")?.strip_suffix(';')?).ok()?;
        Some(sealed[..sealed.len() - 4].to_vec())
    };
    let of_text: Vec<_> = TEXT.lines().filter_map(unframed).take(8).collect();
    let lists = payloads.chunks(4).chain([&payloads[..], &of_text]).map(joined);
    let files = [&BINARY[..300], &TEXT.as_bytes()[..600]].map(|file| [&[1], file].concat());
    lists.map(|list| [&[0], &list[..]].concat()).chain(files).collect()
}
