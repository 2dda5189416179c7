//! The input is a perf.data.

use super::log;
use crate::bytes::{Bytes, stored};
use crate::consumers::{Contents, decode};
use pmu_trace::pt::TraceFile;
use pmu_trace::{Mapping, ReadOptions, Record, Recording, Thread, What};

pub(super) fn check(Bytes(file): Bytes<'_>) {
    let contents = Contents::of(file);
    contents.consume();
    if !contents.is_all() || contents.description.events.is_empty() {
        return;
    }
    let sorted = Recording::read(stored(file), ReadOptions::new()).unwrap();
    let is_stored = |record: &Record| !matches!(&record.what, What::Sample(it) if it.is_from_trace);
    assert_eq!(
        sorted.flatten().filter(is_stored).count(),
        contents.records.len(),
        "sorting lost or made records"
    );
    if contents.error.is_none() && file.starts_with(b"PERF") {
        let compressed = zstd::bulk::compress(file, 1).unwrap();
        assert_eq!(Contents::of(&compressed), contents, "compressed, it reads otherwise");
    }
    if contents.description.trace.is_some() {
        let file = TraceFile::read(stored(file), ReadOptions::new());
        file.iter().for_each(|file| decode(file).unwrap());
    }
}

pub(super) fn seeds() -> Vec<Vec<u8>> {
    let mut all = Contents::of(log::BINARY);
    let Record { time, thread, .. } = all.records[0];
    let mapping = |start: u64, path: &str| Mapping::new(start..start + 0x4000, path, 0x1000);
    let others = [
        What::Name("worker".into()),
        What::BuildId { path: "/program".into(), id: vec![7; 20] },
        What::Map(mapping(0x10_0000, "/program")),
        What::Map(mapping(0x10_2000, "")),
        What::MapData(mapping(0x4000_0000, "[heap]")),
        What::MapKernel(mapping(!0xFFFF, "[kernel.kallsyms]_text")),
        What::Fork(Thread { pid: 9, tid: 9 }),
        What::RunsOn(0),
        What::Lost { event: 0, samples: 5 },
        What::LostRecords(2),
        What::Exit,
    ];
    all.records.splice(1..1, others.map(|what| Record::new(time, thread, what)));
    let only = |is_kept: fn(&What) -> bool| {
        let records = all.records.iter().filter(|it| is_kept(&it.what)).cloned().collect();
        Contents { description: all.description.clone(), records, error: None }.written().unwrap()
    };
    let samples = only(|it| matches!(it, What::Sample(_)));
    let trace = only(|it| !matches!(it, What::Sample(_)));
    let pipes = [&samples, &trace].map(|file| for_pipe(file, None));
    let packed = [81, 83].map(|kind| for_pipe(&samples, Some(kind)));
    [all.written().unwrap(), samples, trace, every_field()]
        .into_iter()
        .chain(pipes)
        .chain(packed)
        .collect()
}

fn words(words: &[u64]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}

fn record(kind: u64, body: &[u8]) -> Vec<u8> {
    [&words(&[kind | (8 + body.len() as u64) << 48]), body].concat()
}

/// One of our files in the format for pipes, perhaps with its records inside a compressed one.
fn for_pipe(file: &[u8], compressed_kind: Option<u64>) -> Vec<u8> {
    let word = |at: usize| Bytes(&file[at..]).number(8) as usize;
    let section = |at: usize| &file[word(at)..][..word(at + 8)];
    let mut pipe = [&b"PERFILE2"[..], &words(&[16])].concat();
    for (entry, id) in section(24).chunks(word(16)).zip(1..) {
        pipe.extend(record(64, &[&entry[..entry.len() - 16], &words(&[id])].concat()));
    }
    let data = section(40);
    // A frame of one block that is stored as it is, so that a mutation still decompresses.
    let block = &(data.len() << 3).to_le_bytes()[..3];
    let frame = [b"\x28\xB5\x2F\xFD\0\x38", block, data].concat();
    pipe.extend(match compressed_kind {
        Some(81) => record(81, &frame),
        Some(kind) => record(kind, &[words(&[frame.len() as u64]), frame].concat()),
        None => data.to_vec(),
    });
    [pipe, record(68, &[])].concat()
}

/// A pipe with the parts of a sample, and the records, that only Linux writes.
fn every_field() -> Vec<u8> {
    let attr = |id| {
        words(&[128 << 32, 0, 9, 0xFF_FFFF, 0x1F, 1 << 18, 0, 0, 0, 1 << 17, 1, 0, 1, 0, 0, 0, id])
    };
    let head = [1, 0x1000, 5 << 32 | 5, 100, 0x2000, 1, 1, 0, 9];
    let group = [2, 10, 10, 50, 1, 0, 60, 2, 0];
    let (chain, branches) = ([3, -512i64 as u64, 0x1000, 0x1100], [1, 0, 0x1000, 0x1010, 2]);
    let rest = [2, 7, 8, 0, 8, 30, 0x142, 0, 2, 7, 0, 0, 4096, 4096, 0];
    let sample = words(&[&head[..], &group, &chain, &[4], &branches, &rest].concat());
    let name = |start: &[u64]| [&words(start), &b"a name\0\0"[..]].concat();
    let records = [
        record(64, &attr(1)),
        record(64, &attr(2)),
        record(65, &name(&[0])),
        record(78, &name(&[2, 2])),
        record(80, &name(&[8, 4])),
        record(67, &name(&[1; 4])),
        record(66, &words(&[0])),
        record(9, &sample),
        record(68, &[]),
        record(15, &words(&[6, 5, 200, 1, 1, 0, 1])),
    ];
    [b"PERFILE2".to_vec(), words(&[16]), records.concat()].concat()
}
