//! The records of an Intel PT trace.

use super::bytes::Bytes;
use super::events::TRACE_PMU;
use crate::perf_data::format::{INTEL_PT, NONE, kind};
use crate::record::{Record, Thread, What};
use crate::symbols::Spaces;
use crate::trace::{TraceChunk, TraceInfo, TracePlace};
use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Write};
use std::ops::RangeInclusive;

/// The size of an `AUXTRACE` record, without the bytes that follow it.
pub(super) const CHUNK_HEADER_SIZE: u64 = 48;
/// Short chunks are gathered, since each costs a header and a place in the index.
const SHORTEST_CHUNK: usize = 16 << 10;
/// Twice the longest period of PSBs. Bytes that go on so long without one are no trace.
const LONGEST_CHUNK: usize = 128 << 20;
/// The bytes that it takes to know a PSB.
const PSB_AND_MORE: usize = 18;

impl Bytes {
    pub(super) fn trace_info(&mut self, trace: &TraceInfo) {
        // The bits of the event's configuration, which perf does not take for granted.
        const CYC: u64 = 1 << 1;
        const MTC: u64 = 1 << 9;
        const TSC: u64 = 1 << 10;
        const NO_RETURN_COMPRESSION: u64 = 1 << 11;
        const MTC_PERIOD: u64 = 0xF << 14;
        let (time_base, (tsc, crystal)) =
            (trace.time_base.unwrap_or_default(), trace.tsc_to_crystal);
        self.record(kind::AUXTRACE_INFO, 0, |body| {
            body.u32(INTEL_PT).u32(0).u64(TRACE_PMU.into());
            // perf divides by the multiplier, even where it has no use for the result.
            body.words([
                time_base.shift.into(),
                time_base.multiplier.max(1).into(),
                time_base.zero,
            ]);
            body.words([trace.time_base.is_some().into(), TSC, NO_RETURN_COMPRESSION, 0]);
            body.words([trace.is_snapshot.into(), trace.per_cpu.into(), MTC, MTC_PERIOD]);
            body.words([tsc.into(), crystal.into(), CYC, trace.nominal_ratio.into(), 0]);
        });
    }
}

/// A file's records so far.
pub(super) struct Data<W> {
    pub(super) out: W,
    /// Where in the file they end.
    pub(super) end: u64,
}

impl<W: Write> Data<W> {
    pub(super) fn append(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.end += bytes.len() as u64;
        self.out.write_all(bytes)
    }
}

/// Turns chunks into records.
///
/// perf cannot decode a packet that spans two records, and takes a record's padding for trace. So
/// bytes wait here for a PSB, before which a stream is surely between packets.
#[derive(Default)]
pub(super) struct Streams {
    /// By CPU and thread, one of which is [`NONE`].
    streams: BTreeMap<(u32, u32), Stream>,
    /// The process and the key of each stream that has had bytes since it was last flushed.
    unflushed: BTreeSet<(Option<u32>, (u32, u32))>,
    /// Where each record is in the file.
    pub(super) index: Vec<u64>,
    /// The code that is mapped.
    code: Spaces,
    /// The time-stamp counter at the latest record.
    pub(super) ticks: u64,
}

struct Stream {
    /// perf's number for it, its thread and its CPU.
    name: [u32; 3],
    /// None for a CPU's, which any process may be in.
    pid: Option<u32>,
    /// The position of the bytes that wait.
    position: u64,
    /// The time-stamp counter at about then. With 0, perf takes no time from the trace, and crashes.
    reference: u64,
    waiting: Vec<u8>,
}

fn key(cpu: Option<u32>, thread: Thread) -> (u32, u32) {
    cpu.map_or((NONE, thread.tid), |cpu| (cpu, NONE))
}

/// The packet before a PSB may end in the same two bytes, so it is the last 16 of such a run.
fn last_psb(bytes: &[u8]) -> Option<usize> {
    const PAIR: [u8; 2] = [0x02, 0x82];
    bytes
        .windows(PSB_AND_MORE)
        .rposition(|it| it[..16] == *[PAIR; 8].as_flattened() && it[16..] != PAIR)
}

impl Streams {
    /// A `whole` chunk, such as a snapshot, gets a record to itself.
    pub(super) fn add(
        &mut self,
        data: &mut Data<impl Write>,
        thread: Thread,
        TraceChunk { start, bytes }: &TraceChunk,
        whole: bool,
    ) -> io::Result<()> {
        let (cpu, tid) = key(start.cpu, thread);
        let name = [self.streams.len() as u32, tid, cpu];
        let pid = start.cpu.is_none().then_some(thread.pid);
        let new = Stream { name, pid, position: start.position, reference: 1, waiting: Vec::new() };
        let stream = self.streams.entry((cpu, tid)).or_insert(new);
        self.unflushed.insert((stream.pid, (cpu, tid)));
        if whole || stream.position.wrapping_add(stream.waiting.len() as u64) != start.position {
            stream.write(data, stream.waiting.len(), &mut self.index)?;
            stream.position = start.position;
        }
        stream.waiting.extend(bytes);
        stream.reference = self.ticks.max(1);
        let length = stream.waiting.len();
        let new =
            (length - bytes.len()).saturating_sub(PSB_AND_MORE).max(SHORTEST_CHUNK).min(length);
        let cut = last_psb(&stream.waiting[new..]).map(|at| new + at);
        let cut = match cut {
            _ if whole => 0,
            Some(psb) => psb,
            None if length > LONGEST_CHUNK => length,
            None => 0,
        };
        stream.write(data, cut, &mut self.index)
    }

    /// Before a record that changes what the trace means, writes what waits of the streams that it
    /// concerns, so that the order of the file shows where the change lies.
    pub(super) fn note(&mut self, data: &mut Data<impl Write>, record: &Record) -> io::Result<()> {
        let pid = record.thread.pid;
        let replaces_code = match &record.what {
            What::TraceLoss(TracePlace { cpu, .. }) => return self.break_off(data, *cpu, record),
            What::RunsOn(cpu) => return self.break_off(data, Some(*cpu), record),
            What::Map(mapping) => self.code.has_any(pid, &mapping.addresses),
            What::Exec(_) => true,
            What::Fork(_) => false,
            _ => return Ok(()),
        };
        self.code.add(record);
        if replaces_code {
            self.flush(data, None..=None)?;
            self.flush(data, Some(pid)..=Some(pid))?;
        }
        Ok(())
    }

    pub(super) fn finish(&mut self, data: &mut Data<impl Write>) -> io::Result<()> {
        self.flush(data, None..=Some(u32::MAX))
    }

    fn break_off(
        &mut self,
        data: &mut Data<impl Write>,
        cpu: Option<u32>,
        record: &Record,
    ) -> io::Result<()> {
        let stream = self.streams.get_mut(&key(cpu, record.thread));
        stream.map_or(Ok(()), |stream| stream.write(data, stream.waiting.len(), &mut self.index))
    }

    fn flush(
        &mut self,
        data: &mut Data<impl Write>,
        pids: RangeInclusive<Option<u32>>,
    ) -> io::Result<()> {
        let meant = (*pids.start(), (0, 0))..=(*pids.end(), (NONE, NONE));
        for (_, key) in self.unflushed.extract_if(meant, |_| true) {
            let stream = self.streams.get_mut(&key).expect("no stream is ever removed");
            stream.write(data, stream.waiting.len(), &mut self.index)?;
        }
        Ok(())
    }
}

impl Stream {
    fn write(
        &mut self,
        data: &mut Data<impl Write>,
        length: usize,
        index: &mut Vec<u64>,
    ) -> io::Result<()> {
        if length == 0 {
            return Ok(());
        }
        let (padded, [number, tid, cpu]) = (length.next_multiple_of(8), self.name);
        let mut header = Bytes::default();
        header.record(kind::AUXTRACE, 0, |body| {
            body.words([padded as u64, self.position, self.reference])
                .u32(number)
                .u32(tid)
                .u32(cpu)
                .u32(0);
        });
        index.push(data.end);
        data.append(&header.0)?;
        data.append(&self.waiting[..length])?;
        data.append(&[0; 8][..padded - length])?;
        self.position = self.position.wrapping_add(length as u64);
        // A new vector, since a stream that has ended would keep the old one's room.
        self.waiting = self.waiting[length..].to_vec();
        Ok(())
    }
}
