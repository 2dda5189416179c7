//! Writing the files of Linux's perf.
//!
//! The layout is: header, event identifiers, event attributes, records, and last the optional
//! "features". Records stream to the file; only the header is written again at the end.

use crate::record::{Record, Sample, Thread, What};
use crate::symbols;
use std::collections::BTreeSet;
use std::io::{self, Seek, SeekFrom, Write};
use std::path::PathBuf;

const HEADER_SIZE: u64 = 104;
const ATTR_SIZE: u64 = 128;
/// An attribute, and the place of its identifiers.
const ATTR_ENTRY_SIZE: u64 = ATTR_SIZE + 16;
/// IP, TID, TIME, PERIOD and IDENTIFIER.
const SAMPLE_TYPE: u64 = 1 | 1 << 1 | 1 << 2 | 1 << 8 | 1 << 16;
const CALLCHAIN: u64 = 1 << 5;
/// A record's size has 16 bits.
const DEEPEST_STACK: usize = 8000;
/// perf holds records in memory, to sort them, until it is told that a round has ended.
const RECORDS_PER_ROUND: u64 = 65_536;
/// A record's size has 16 bits, and perf keeps paths in buffers of this size.
const LONGEST_NAME: usize = 4095;

mod kind {
    pub(super) const COMM: u32 = 3;
    pub(super) const EXIT: u32 = 4;
    pub(super) const FORK: u32 = 7;
    pub(super) const SAMPLE: u32 = 9;
    pub(super) const MMAP2: u32 = 10;
    pub(super) const LOST_SAMPLES: u32 = 13;
    pub(super) const FINISHED_ROUND: u32 = 68;
}

mod misc {
    pub(super) const KERNEL: u16 = 1;
    pub(super) const USER: u16 = 2;
    pub(super) const EXEC: u16 = 0x2000;
    pub(super) const BUILD_ID_HAS_SIZE: u16 = 0x8000;
}

/// perf's own hardware events, by their numbers.
const HARDWARE_EVENTS: [&str; 10] = [
    "cycles",
    "instructions",
    "cache-references",
    "cache-misses",
    "branches",
    "branch-misses",
    "bus-cycles",
    "stalled-cycles-frontend",
    "stalled-cycles-backend",
    "ref-cycles",
];

/// An event that was sampled.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct EventInfo {
    /// Its name, with any modifiers.
    pub name: String,
    /// Its raw encoding.
    pub config: u64,
    /// The value of its extra register.
    pub config1: u64,
    /// Its period, or its frequency in Hz.
    pub rate: u64,
    /// Whether `rate` is a frequency.
    pub by_frequency: bool,
    /// Whether it ignored user code.
    pub excludes_user: bool,
    /// Whether it ignored the kernel.
    pub excludes_kernel: bool,
    /// Whether its samples have call stacks.
    pub has_stack: bool,
}

/// What a file says about its recording.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Description {
    /// The events, in the order by which records refer to them. There must be at least one.
    pub events: Vec<EventInfo>,
    /// The processor, in words.
    pub processor: String,
    /// The processor's vendor, family, model and stepping, as in `GenuineIntel,6,85,4`.
    pub cpuid: String,
    /// The command that made the recording.
    pub command_line: Vec<String>,
}

/// Writes a perf.data. The file is not valid until [`finish`](Self::finish).
pub struct Writer<W> {
    out: W,
    description: Description,
    data_size: u64,
    records: u64,
    /// The files that were mapped, whose build ids let perf notice that one has changed.
    files: BTreeSet<PathBuf>,
    /// Kept from one record to the next, so that a sample needs no allocation.
    body: Bytes,
}

impl<W: Write + Seek> Writer<W> {
    /// Starts a file at the beginning of `out`.
    pub fn new(mut out: W, description: Description) -> io::Result<Self> {
        let events = description.events.len() as u64;
        let mut start = Bytes(vec![0; HEADER_SIZE as usize]);
        (0..description.events.len()).for_each(|event| _ = start.u64(id(event)));
        for (event, index) in description.events.iter().zip(0..events) {
            start.attr(event, index == 0).u64(HEADER_SIZE + 8 * index).u64(8);
        }
        out.write_all(&start.0)?;
        Ok(Self { out, description, data_size: 0, records: 0, files: BTreeSet::new(), body: start })
    }

    /// Appends a record.
    pub fn write(&mut self, record: &Record) -> io::Result<()> {
        let &Record { time, thread, ref what } = record;
        let body = &mut self.body;
        body.0.clear();
        let (kind, misc, event) = match what {
            What::Sample(sample) => {
                body.u64(id(sample.event))
                    .u64(sample.ip.unwrap_or(0))
                    .thread(thread)
                    .u64(time)
                    .u64(sample.period);
                if self.description.events.get(sample.event).is_some_and(|event| event.has_stack) {
                    body.call_chain(sample);
                }
                (
                    kind::SAMPLE,
                    if sample.in_kernel { misc::KERNEL } else { misc::USER },
                    sample.event,
                )
            }
            What::Lost { event, samples } => {
                body.u64(*samples);
                (kind::LOST_SAMPLES, 0, *event)
            }
            What::Exec(name) => {
                body.thread(thread).name(name.as_encoded_bytes());
                (kind::COMM, misc::EXEC, 0)
            }
            What::Map(mapping) => {
                const READ_EXECUTE: u32 = 5;
                const PRIVATE: u32 = 2;
                let (addresses, path) =
                    (&mapping.addresses, mapping.path.as_os_str().as_encoded_bytes());
                body.thread(thread)
                    .u64(addresses.start)
                    .u64(addresses.end.saturating_sub(addresses.start));
                // The device and the inode may be left out.
                body.u64(mapping.offset).u64(0).u64(0).u64(0).u32(READ_EXECUTE).u32(PRIVATE);
                body.name(if path.is_empty() { b"//anon" } else { path });
                self.files.insert(mapping.path.clone());
                (kind::MMAP2, misc::USER, 0)
            }
            What::Fork(parent) => {
                body.u32(thread.pid).u32(parent.pid).u32(thread.tid).u32(parent.tid).u64(time);
                (kind::FORK, 0, 0)
            }
            What::Exit => {
                body.u32(thread.pid).u32(thread.pid).u32(thread.tid).u32(thread.tid).u64(time);
                (kind::EXIT, 0, 0)
            }
        };
        if event >= self.description.events.len() {
            return Err(io::Error::new(
                io::ErrorKind::InvalidInput,
                format!("event {event} was not described"),
            ));
        }
        if kind != kind::SAMPLE {
            body.thread(thread).u64(time).u64(id(event));
        }
        let header = record_header(kind, misc, body.0.len());
        self.records += 1;
        if self.records.is_multiple_of(RECORDS_PER_ROUND) {
            body.u64(record_header(kind::FINISHED_ROUND, 0, 0));
        }
        self.data_size += 8 + body.0.len() as u64;
        self.out.write_all(&header.to_le_bytes())?;
        self.out.write_all(&body.0)
    }

    /// Completes the file, and gives `out` back.
    pub fn finish(mut self) -> io::Result<W> {
        let events = self.description.events.len() as u64;
        let attrs_at = HEADER_SIZE + 8 * events;
        let data_at = attrs_at + ATTR_ENTRY_SIZE * events;
        let features = self.features();

        let mut table = Bytes::default();
        let mut at = data_at + self.data_size + 16 * features.len() as u64;
        for (_, body) in &features {
            table.u64(at).u64(body.0.len() as u64);
            at += body.0.len() as u64;
        }
        self.out.write_all(&table.0)?;
        features.iter().try_for_each(|(_, body)| self.out.write_all(&body.0))?;

        let mut header = Bytes(b"PERFILE2".to_vec());
        header.u64(HEADER_SIZE).u64(ATTR_ENTRY_SIZE).u64(attrs_at).u64(ATTR_ENTRY_SIZE * events);
        header.u64(data_at).u64(self.data_size).u64(0).u64(0);
        header.u64(features.iter().map(|(bit, _)| 1 << bit).sum());
        self.out.seek(SeekFrom::Start(0))?;
        self.out.write_all(&header.0)?;
        self.out.flush()?;
        Ok(self.out)
    }

    /// Each feature's bit and body, lowest bit first.
    fn features(&self) -> Vec<(u32, Bytes)> {
        let Description { events, processor, cpuid, command_line } = &self.description;
        let build_ids = Bytes::of(|all| {
            for (path, mut id) in
                self.files.iter().filter_map(|path| Some((path, symbols::build_id(path)?)))
            {
                let length = id.len().min(20) as u32;
                id.resize(20, 0);
                let entry = Bytes::of(|entry| {
                    entry.u32(u32::MAX).0.extend(id);
                    entry.u32(length).name(path.as_os_str().as_encoded_bytes());
                });
                all.record(0, misc::USER | misc::BUILD_ID_HAS_SIZE, &entry);
            }
        });
        let command_line = Bytes::of(|list| {
            list.u32(command_line.len() as u32);
            command_line.iter().for_each(|argument| _ = list.string(argument));
        });
        let names = Bytes::of(|list| {
            list.u32(events.len() as u32).u32(ATTR_SIZE as u32);
            for (index, event) in events.iter().enumerate() {
                list.attr(event, index == 0).u32(1).string(&event.name).u64(id(index));
            }
        });
        let text = |text: &str| Bytes::of(|bytes| _ = bytes.string(text));
        let one_cpu = Bytes::of(|counts| _ = counts.u32(1).u32(1));
        let all = [
            (2, build_ids),
            (6, text("x86_64")),
            (7, one_cpu),
            (8, text(processor)),
            (9, text(cpuid)),
            (11, command_line),
            (12, names),
        ];
        all.into_iter().filter(|(_, body)| !body.0.is_empty()).collect()
    }
}

/// perf takes the identifier 0 to mean none.
fn id(event: usize) -> u64 {
    event as u64 + 1
}

fn record_header(kind: u32, misc: u16, body_size: usize) -> u64 {
    u64::from(kind) | u64::from(misc) << 32 | (8 + body_size as u64) << 48
}

/// Little-endian bytes under construction.
#[derive(Default)]
struct Bytes(Vec<u8>);

impl Bytes {
    fn of(fill: impl FnOnce(&mut Self)) -> Self {
        let mut bytes = Self::default();
        fill(&mut bytes);
        bytes
    }

    fn u32(&mut self, value: u32) -> &mut Self {
        self.0.extend(value.to_le_bytes());
        self
    }

    fn u64(&mut self, value: u64) -> &mut Self {
        self.0.extend(value.to_le_bytes());
        self
    }

    fn thread(&mut self, thread: Thread) -> &mut Self {
        self.u32(thread.pid).u32(thread.tid)
    }

    /// With a NUL, and padded to 8 bytes.
    fn name(&mut self, name: &[u8]) -> &mut Self {
        let name = &name[..name.len().min(LONGEST_NAME)];
        self.0.extend(name.iter().chain(&[0; 8][name.len() % 8..]));
        self
    }

    /// A name with its length before it.
    fn string(&mut self, text: &str) -> &mut Self {
        let padded = Self::of(|bytes| _ = bytes.name(text.as_bytes()));
        self.u32(padded.0.len() as u32).0.extend(padded.0);
        self
    }

    /// The sample's own address and then its stack, with a marker wherever the mode changes.
    fn call_chain(&mut self, sample: &Sample) {
        const KERNEL: u64 = -128i64 as u64;
        const USER: u64 = -512i64 as u64;
        let Some(ip) = sample.ip else {
            self.u64(0);
            return;
        };
        let stack = &sample.stack[..sample.stack.len().min(DEEPEST_STACK)];
        // A stack that starts in an upper-half kernel may go on in the user code that entered it.
        let to_user = stack.iter().position(|frame| sample.in_kernel && ip >> 63 > frame >> 63);
        self.u64(2 + stack.len() as u64 + u64::from(to_user.is_some()));
        self.u64(if sample.in_kernel { KERNEL } else { USER }).u64(ip);
        for (index, &frame) in stack.iter().enumerate() {
            if to_user == Some(index) {
                self.u64(USER);
            }
            self.u64(frame);
        }
    }

    fn record(&mut self, kind: u32, misc: u16, body: &Self) {
        self.u64(record_header(kind, misc, body.0.len())).0.extend(&body.0);
    }

    /// A `perf_event_attr`. The first event is the one that `tracks` mappings and threads.
    fn attr(&mut self, event: &EventInfo, tracks: bool) -> &mut Self {
        const HARDWARE: u32 = 0;
        const RAW: u32 = 4;
        const READ_ID: u64 = 4;
        let end = self.0.len() + ATTR_SIZE as usize;
        let bare_name = event.name.split(':').next().unwrap_or_default();
        match HARDWARE_EVENTS.iter().position(|name| name.eq_ignore_ascii_case(bare_name)) {
            Some(number) => self.u32(HARDWARE).u32(ATTR_SIZE as u32).u64(number as u64),
            None => self.u32(RAW).u32(ATTR_SIZE as u32).u64(event.config),
        };
        // In order: exclude_user, exclude_kernel, mmap, comm, freq, task, sample_id_all, mmap2 and
        // comm_exec.
        let flags = [
            (4, event.excludes_user),
            (5, event.excludes_kernel),
            (8, tracks),
            (9, tracks),
            (10, event.by_frequency),
            (13, tracks),
            (18, true),
            (23, tracks),
            (24, tracks),
        ];
        let flags = flags.iter().map(|&(bit, set)| u64::from(set) << bit).sum();
        let sample_type = SAMPLE_TYPE | if event.has_stack { CALLCHAIN } else { 0 };
        self.u64(event.rate).u64(sample_type).u64(READ_ID).u64(flags).u64(0).u64(event.config1);
        self.0.resize(end, 0);
        self
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The words that follow the period in a sample's record.
    fn chain(has_stack: bool, sample: Sample) -> Vec<i64> {
        let events = vec![EventInfo { has_stack, ..EventInfo::default() }];
        let description = Description { events, ..Description::default() };
        let mut writer = Writer::new(io::Cursor::new(Vec::new()), description).unwrap();
        let start = writer.out.get_ref().len();
        let record = Record { time: 0, thread: Thread::default(), what: What::Sample(sample) };
        writer.write(&record).unwrap();
        let words = writer.out.get_ref()[start..].chunks(8);
        let words: Vec<_> =
            words.map(|word| i64::from_le_bytes(word.try_into().unwrap())).collect();
        assert_eq!(words[0] as u64 >> 48, 8 * words.len() as u64);
        words[6..].to_vec()
    }

    #[test]
    fn a_call_chain_marks_each_mode_and_fits_its_record() {
        let user = Sample { stack: vec![2, 3], ..Sample::new(0, 1, Some(1)) };
        assert_eq!(chain(true, user.clone()), [4, -512, 1, 2, 3]);
        assert_eq!(chain(false, user.clone()), []);
        assert_eq!(chain(true, Sample::new(0, 1, None)), [0]);
        assert_eq!(chain(true, Sample { stack: vec![2; 70_000], ..user })[0], 8002);
        let kernel = Sample::new(0, 1, Some(-9000i64 as u64));
        let kernel = Sample { in_kernel: true, stack: vec![-8000i64 as u64, 3], ..kernel };
        assert_eq!(chain(true, kernel), [5, -128, -9000, -8000, -512, 3]);
    }
}
