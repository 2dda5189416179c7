//! Writing a perf.data. Records stream to the file; only the header is written again at the end.

mod bytes;
mod compression;
mod events;
mod features;
mod files;
mod records;
mod sample;
mod trace;
mod trace_records;

use super::format::{HEADER_SIZE, MAGIC, feature, kind};
use crate::description::{Description, EventInfo, Fields};
use crate::identity::Identity;
use crate::record::{Record, What};
use bytes::Bytes;
use compression::Compressor;
use events::{ATTR_SIZE, id};
use features::Features;
use records::Stamper;
use std::io::{self, Seek, SeekFrom, Write};
use trace::{Data, Streams};
use trace_records::Assignment;

/// An attribute, and the place of its identifiers.
const ATTR_ENTRY_SIZE: u64 = ATTR_SIZE + 16;
/// A reader holds records in memory, to sort them, until it is told that a round has ended.
const BYTES_PER_ROUND: u64 = 4 << 20;

/// Writes a perf.data. The file is not valid until [`finish`](Self::finish).
///
/// Records may come out of the order of their times, by up to 4 MiB of the file. A trace may be
/// cut anywhere, but must be between packets at a loss, at an exec, at a mapping over earlier code,
/// where a counter or the kernel's code changes, at the end of a thread whose trace has PEBS, and where its CPU changes threads.
///
/// ```
/// use pmu_trace::perf_data::Writer;
/// use pmu_trace::{Description, EventInfo, Record, Sample, Thread, What};
///
/// let (mut description, mut event) = (Description::default(), EventInfo::default());
/// (event.name, event.rate) = ("instructions".into(), 10_007);
/// description.events.push(event);
///
/// let mut writer = Writer::new(std::io::Cursor::new(Vec::new()), description)?;
/// let sample = Sample::new(0, 10_007, Some(0x40_1000));
/// writer.write(&Record::new(1, Thread { pid: 7, tid: 7 }, What::Sample(sample)))?;
/// assert!(writer.finish()?.into_inner().starts_with(b"PERFILE2"));
/// # std::io::Result::Ok(())
/// ```
pub struct Writer<W> {
    data: Data<W>,
    description: Description,
    /// Each event's count, as its group's samples add up.
    totals: Vec<u64>,
    round_start: u64,
    compressor: Option<Compressor>,
    streams: Streams,
    features: Features,
    /// Kept from one record to the next, so that a sample needs no allocation.
    encoded: Bytes,
}

impl<W> std::fmt::Debug for Writer<W> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Writer").field("description", &self.description).finish_non_exhaustive()
    }
}

impl<W: Write + Seek> Writer<W> {
    /// Starts a file at the beginning of `out`.
    pub fn new(out: W, mut description: Description) -> io::Result<Self> {
        if let Some(trace) = &description.trace {
            let event = description.events.get_mut(trace.event);
            let event = event.ok_or_else(|| undescribed(format_args!("event {}", trace.event)))?;
            // The records that go with a stream must be able to name it.
            event.fields.set(Fields::CPU, trace.per_cpu);
            let with_trace =
                |it: &&mut EventInfo| trace.per_cpu && (it.writes_to_trace || it.trace_copy != 0);
            description
                .events
                .iter_mut()
                .filter(with_trace)
                .for_each(|it| it.fields |= Fields::CPU);
        }
        for index in 0..description.events.len() {
            if let Some(reader) = events::reader(&description, index) {
                description.events[index].fields = reader.fields;
            }
        }
        let mut start = Bytes(vec![0; HEADER_SIZE as usize]);
        start.words((0..description.events.len()).map(id));
        for index in 0..description.events.len() {
            start.attr(&description, index).u64(HEADER_SIZE + 8 * index as u64).u64(8);
        }
        description.trace.iter().for_each(|trace| start.trace_info(trace, &description.events));
        let mut data = Data { out, end: 0 };
        data.append(&start.0)?;
        let (streams, features) = (Streams::new(&description), Features::default());
        let totals = vec![0; description.events.len()];
        Ok(Self {
            data,
            description,
            totals,
            round_start: 0,
            compressor: None,
            streams,
            features,
            encoded: start,
        })
    }

    /// Takes build ids only from [`What::BuildId`], and not also from the mapped files as they are
    /// now. That is right for a recording that was made earlier or elsewhere.
    #[must_use]
    pub fn without_reading_files(mut self) -> Self {
        self.features.files.is_copy = true;
        self
    }

    /// Compresses the records with zstd at a `level` from 1 to 22, as `perf record -z` does. A file with a
    /// trace cannot have that, since perf finds the trace's parts by their places.
    pub fn compressed(self, level: u8) -> io::Result<Self> {
        if self.description.trace.is_some() {
            return Err(io::Error::new(
                io::ErrorKind::InvalidInput,
                "a trace cannot be compressed",
            ));
        }
        Ok(Self { compressor: Some(Compressor::new(level)), ..self })
    }

    /// Appends a record.
    pub fn write(&mut self, record: &Record) -> io::Result<()> {
        let trace = self.description.trace.as_ref();
        let traced = || trace.map(|trace| trace.event).ok_or_else(|| undescribed("the trace"));
        let event = match &record.what {
            What::Sample(sample) => sample.event,
            What::Lost { event, .. } => *event,
            What::TraceCounter { event, .. } => traced().map(|_| *event)?,
            What::Trace(_) | What::TraceLoss(_) | What::Code(_) => traced()?,
            What::RunsOn(_) => traced().unwrap_or(0),
            _ => 0,
        };
        let info = self.description.events.get(event);
        let info = info.ok_or_else(|| undescribed(format_args!("event {event}")))?;
        if let What::Sample(sample) = &record.what {
            if let Some(read) = sample.counts.iter().find(|it| it.event >= self.totals.len()) {
                return Err(undescribed(format_args!("event {}", read.event)));
            }
            // Its count is in the sample that it was made of.
            let has_counts = |event: &EventInfo| event.fields.contains(Fields::GROUP_COUNTS);
            if sample.is_group_read && self.description.events.iter().any(has_counts) {
                return Ok(());
            }
        }
        self.features.note(&record.what);
        self.streams.advance(record.time);
        let (data, out) = (&mut self.data, &mut self.encoded);
        out.0.clear();
        match &record.what {
            // A reader makes these from the trace, and would then have each twice.
            What::Sample(sample) if sample.is_from_trace && trace.is_some() => {}
            What::Sample(sample) => {
                out.sample(record, sample, &self.description, &mut self.totals)?
            }
            What::Trace(chunk) => self.streams.add(data, record.thread, chunk)?,
            &What::TraceCounter { event, counter, cpu } => {
                self.streams.assign(
                    data,
                    record,
                    Assignment { event, counter, cpu },
                    info.fields,
                )?;
            }
            _ if trace.is_some() => self.streams.note(data, record)?,
            _ => {}
        }
        let identity = match &record.what {
            What::Map(mapping) => self.features.files.identify(mapping),
            _ => Identity::default(),
        };
        Stamper { out, record, event, fields: info.fields, identity }.write();
        let written = self.compressor.as_ref().map_or(data.end, |it| it.sizes.0);
        if written - self.round_start >= BYTES_PER_ROUND {
            self.round_start = written;
            out.record(kind::FINISHED_ROUND, 0, |_| {});
        }
        self.compressor.as_mut().map_or(Ok(()), |it| it.exchange(out, false))?;
        data.append(&out.0)
    }

    /// Completes the file, and gives `out` back.
    pub fn finish(mut self) -> io::Result<W> {
        self.streams.finish(&mut self.data)?;
        let mut rest = Bytes::default();
        self.compressor.as_mut().map_or(Ok(()), |it| it.exchange(&mut rest, true))?;
        self.data.append(&rest.0)?;
        let Data { mut out, end: data_end } = self.data;
        let events = self.description.events.len() as u64;
        let attrs_at = HEADER_SIZE + 8 * events;
        let data_at = attrs_at + ATTR_ENTRY_SIZE * events;
        let mut features = self.features.bodies(&self.description, &self.streams.index);
        features.extend(self.compressor.map(|it| (feature::COMPRESSED, it.feature())));
        features.sort_by_key(|(bit, _)| *bit);

        let mut table = Bytes::default();
        let mut at = data_end + 16 * features.len() as u64;
        for (_, body) in &features {
            table.u64(at).u64(body.0.len() as u64);
            at += body.0.len() as u64;
        }
        out.write_all(&table.0)?;
        features.iter().try_for_each(|(_, body)| out.write_all(&body.0))?;

        // Their number is known only now, so the lists at the file's start have no room for them.
        for (event, ids) in self.streams.longer_id_lists() {
            let list = Bytes::of(|list| _ = list.words(ids));
            out.seek(SeekFrom::Start(at))?;
            out.write_all(&list.0)?;
            out.seek(SeekFrom::Start(attrs_at + ATTR_ENTRY_SIZE * event as u64 + ATTR_SIZE))?;
            out.write_all(&Bytes::of(|place| _ = place.words([at, list.0.len() as u64])).0)?;
            at += list.0.len() as u64;
        }

        let mut header = Bytes(MAGIC.to_vec());
        header.words([HEADER_SIZE, ATTR_ENTRY_SIZE, attrs_at, ATTR_ENTRY_SIZE * events]);
        header.words([data_at, data_end - data_at, 0, 0]);
        header.u64(features.iter().map(|(bit, _)| 1 << bit).sum());
        out.seek(SeekFrom::Start(0))?;
        out.write_all(&header.0)?;
        out.flush()?;
        Ok(out)
    }
}

fn undescribed(what: impl std::fmt::Display) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, format!("{what} was not described"))
}
