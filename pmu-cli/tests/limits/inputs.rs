//! Recordings of any size and shape, written byte by byte. The benchmark of scaling uses them too.

#![allow(dead_code, reason = "the tests and the benchmark each use a part")]

/// Where the code of every program is.
pub(crate) const BASE: u64 = 0x40_0000;

pub(crate) fn words(words: &[u64]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}

/// The pieces that `make` gives for each number below `count`.
pub(crate) fn each<T: AsRef<[u8]>>(count: u64, make: impl Fn(u64) -> T) -> Vec<u8> {
    let mut all = Vec::new();
    (0..count).for_each(|number| all.extend(make(number).as_ref()));
    all
}

/// A perf.data in the format for pipes. Each process has one thread.
pub(crate) mod perf {
    use super::{BASE, words};

    const USER: u64 = 2;

    pub(crate) fn record(kind: u64, misc: u64, body: &[u8]) -> Vec<u8> {
        [&words(&[kind | misc << 32 | (8 + body.len() as u64) << 48]), body].concat()
    }

    /// The header, and one event.
    pub(crate) fn start() -> Vec<u8> {
        [b"PERFILE2".to_vec(), words(&[16]), event(1)].concat()
    }

    /// Its samples have an identifier, an address, a thread, a time and a call chain.
    pub(crate) fn event(id: u64) -> Vec<u8> {
        record(64, 0, &words(&[64 << 32 | 4, id, 100, 0x1_0027, 0, 0, 0, 0, id]))
    }

    pub(crate) fn sample(event: u64, pid: u64, time: u64, stack: &[u64]) -> Vec<u8> {
        let head = [event, stack[0], pid << 32 | pid, time + 1, stack.len() as u64];
        record(9, USER, &words(&[&head, stack].concat()))
    }

    pub(crate) fn map(pid: u64, start: u64, length: u64, path: &str) -> Vec<u8> {
        named(1, USER, &[pid << 32 | pid, start, length, 0], path)
    }

    pub(crate) fn map_kernel(start: u64, length: u64) -> Vec<u8> {
        named(1, 1, &[!0, start, length, start], "[kernel.kallsyms]_text")
    }

    pub(crate) fn exec(pid: u64, name: &str) -> Vec<u8> {
        named(3, 0x2000, &[pid << 32 | pid], name)
    }

    /// Of process 1.
    pub(crate) fn fork(pid: u64) -> Vec<u8> {
        record(7, 0, &words(&[1 << 32 | pid, 1 << 32 | pid, 0]))
    }

    fn named(kind: u64, misc: u64, fields: &[u64], name: &str) -> Vec<u8> {
        let padding = &[0; 8][name.len() % 8..];
        record(kind, misc, &[&words(fields), name.as_bytes(), padding].concat())
    }

    /// The same start, where the event is Intel PT.
    pub(crate) fn traced() -> Vec<u8> {
        [start(), record(70, 0, &words(&[1, 4]))].concat()
    }

    /// The chunk with this number of a thread's trace. It has a conditional branch at `BASE + at`.
    pub(crate) fn chunk(tid: u64, number: u64, at: u64) -> Vec<u8> {
        let bytes = super::trace(BASE + at);
        let size = bytes.len() as u64;
        [record(71, 0, &words(&[size, number * size, 0, tid << 32, u32::MAX.into()])), bytes]
            .concat()
    }
}

/// 32 bytes of Intel PT: a PSB+ at an address, and six branches that are taken.
pub(crate) fn trace(address: u64) -> Vec<u8> {
    let psb = [0x02, 0x82].repeat(8);
    [&psb[..], b"\x99\x01\xDD", &address.to_le_bytes(), b"\x02\x23\xFE\0\0"].concat()
}

/// A kernel's log, in the binary form.
pub(crate) mod log {
    pub(crate) fn record(boot: u64, sequence: u64, kind: u64, fields: &[u64]) -> Vec<u8> {
        let mut checked = vec![1, boot as u8, (boot >> 8) as u8];
        for &number in [sequence, kind].iter().chain(fields) {
            let rests =
                std::iter::successors(Some(number), |it| Some(it >> 7).filter(|&it| it > 0));
            checked.extend(rests.map(|rest| rest as u8 & 0x7F | u8::from(rest > 0x7F) << 7));
        }
        let mut checksum = flate2::Crc::new();
        checksum.update(&checked);
        let length = (checked.len() as u16 - 1).to_le_bytes();
        [&[0xB7, 0x50, 1][..], &length, &checked[1..], &checksum.sum().to_le_bytes()].concat()
    }

    pub(crate) fn sample(boot: u64, sequence: u64, task: u64) -> Vec<u8> {
        record(boot, sequence, 2, &[0, 0, sequence, 1, 0, 5, 2 * super::BASE, task])
    }
}
