//! Every call as a slice of time, for Perfetto.
//!
//! A trace has the time only now and then, so calls wait for the next one, and are spread between
//! the two by their instructions. Until a stream has a time, an instruction is a nanosecond. Time that
//! passes without instructions gets a slice of its own.

use super::pace::{FASTEST, Pace};
use super::{CallObserver, Pause};
use crate::description::TICKS_REMARK;
use crate::perfetto::PerfettoWriter;
use crate::pt::{Event, EventKind, Stream, TraceFile};
use crate::record::Thread;
use std::io::{self, Write};
use std::sync::Arc;

/// So many changes wait for a time, at the most.
const MOST_WAITING: usize = 1 << 16;

enum Change {
    Begin(Arc<str>),
    End,
    Instant(Arc<str>),
}

/// Writes the calls of one stream as a track. Decode with `Options::ticks`, for the times.
pub struct CallTimeline<'a, W> {
    writer: &'a mut PerfettoWriter<W>,
    file: &'a TraceFile,
    stream: Stream,
    track: Thread,
    /// Each with the instructions before it.
    waiting: Vec<(u64, Change)>,
    /// The instructions and the time up to which all is written.
    written: (u64, u64),
    has_time: bool,
    pace: Pace,
    /// How many functions are open.
    depth: usize,
}

impl<'a, W: Write> CallTimeline<'a, W> {
    /// Starts the track of a stream.
    pub fn new(writer: &'a mut PerfettoWriter<W>, file: &'a TraceFile, stream: Stream) -> Self {
        let track = match stream {
            Stream::Raw => Thread { pid: 1, tid: 1 },
            Stream::Cpu(cpu) => Thread { pid: 1, tid: cpu.wrapping_add(1) },
            // Stretches overlap, so each has a track to itself.
            Stream::Sample { number, .. } => Thread { pid: 1, tid: number },
            Stream::Thread(tid) => {
                Thread { pid: file.sideband.streams.get(&stream).map_or(tid, |it| it.pid), tid }
            }
        };
        Self {
            writer,
            file,
            stream,
            track,
            waiting: Vec::new(),
            written: (0, 0),
            has_time: false,
            pace: Pace::first(file),
            depth: 0,
        }
    }

    /// Writes what waits, and names the track with the kind of its time.
    pub fn finish(mut self) -> io::Result<()> {
        match self.waiting.last() {
            Some(&(at, _)) if self.has_time => {
                self.write_until(at, self.pace.end_of(self.written.1, at - self.written.0))?
            }
            _ => self.write_untimed()?,
        }
        let unit = match self.file.description() {
            _ if !self.has_time => " (1 ns is 1 instruction)",
            _ if self.file.nanoseconds(0).is_none() => TICKS_REMARK,
            Some(description) if description.has_ticks_for_times => TICKS_REMARK,
            _ => "",
        };
        let is_modelled =
            self.has_time && self.file.description().is_some_and(|it| it.is_simulated());
        let origin = if is_modelled { " (time modelled)" } else { "" };
        self.writer.name_thread(self.track, &format!("{}{unit}{origin}", self.stream))
    }

    fn wait(&mut self, at: u64, change: Change) -> io::Result<()> {
        self.waiting.push((at, change));
        if self.waiting.len() < MOST_WAITING { Ok(()) } else { self.write_untimed() }
    }

    /// Writes what waits, so early that a later time can still follow it.
    fn write_untimed(&mut self) -> io::Result<()> {
        let Some(&(at, _)) = self.waiting.last() else { return Ok(()) };
        let (from, time) = self.written;
        let length = if self.has_time { (at - from) / FASTEST } else { at - from };
        self.write_until(at, time.saturating_add(length))
    }

    fn write_until(&mut self, end: u64, end_time: u64) -> io::Result<()> {
        let (start, start_time) = self.written;
        let span = u128::from(end_time.saturating_sub(start_time));
        self.written = (end, end_time.max(start_time));
        self.waiting.drain(..).try_for_each(|(at, change)| {
            let share = (span * u128::from(at - start)).checked_div((end - start).into());
            let time = start_time + share.unwrap_or(span) as u64;
            match change {
                Change::Begin(function) => self.writer.begin(self.track, time, &function),
                Change::End => self.writer.end(self.track, time),
                Change::Instant(text) => self.writer.instant(self.track, time, &text),
            }
        })
    }
}

impl<W: Write> CallObserver for CallTimeline<'_, W> {
    fn enter(&mut self, at: u64, function: &Arc<str>) -> io::Result<()> {
        self.depth += 1;
        self.wait(at, Change::Begin(function.clone()))
    }

    fn leave(&mut self, at: u64) -> io::Result<()> {
        self.depth = self.depth.saturating_sub(1);
        self.wait(at, Change::End)
    }

    fn event(&mut self, at: u64, event: &Event) -> io::Result<()> {
        use EventKind::*;
        let is_marked =
            matches!(event.kind, Error(_) | Gap(_) | Overflow | PtWrite { .. } | Stop | TsxAbort)
                || matches!(
                    event.kind,
                    Pebs { .. } | Interrupt { .. } | VmExit { .. } | Smi | Pwre { .. }
                );
        if is_marked {
            let mut untimed = *event;
            untimed.time = None;
            self.wait(at, Change::Instant(untimed.to_string().into()))?;
        }
        Ok(())
    }

    fn time(&mut self, at: u64, tsc: u64, pause: Option<Pause>) -> io::Result<()> {
        let (time, instructions) = (self.file.nanoseconds(tsc).unwrap_or(tsc), at - self.written.0);
        let is_first = !std::mem::replace(&mut self.has_time, true);
        if is_first {
            self.written.1 = self.written.1.max(time.saturating_sub(instructions / FASTEST));
        }
        // A time that has not moved is that of the last timing packet, which may be long past.
        if time <= self.written.1 {
            return Ok(());
        }
        let Some(pause) = pause.filter(|_| !is_first) else {
            if !is_first {
                self.pace.measure(instructions, time - self.written.1);
            }
            return self.write_until(at, time);
        };
        let start = self.pace.start_of_pause(self.written.1, instructions, time);
        self.write_until(at, start)?;
        self.written.1 = time;
        if start < time && self.depth > 0 {
            let name = if pause == Pause::Stopped { "[asleep]" } else { "[not traced]" };
            self.writer.begin(self.track, start, name)?;
            self.writer.end(self.track, time)?;
        }
        Ok(())
    }
}
