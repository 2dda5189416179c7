//! Samples along time, for Perfetto.

use super::{Detail, label};
use crate::description::{Description, TICKS_REMARK};
use crate::perfetto::PerfettoWriter;
use crate::record::{Record, Thread, What};
use crate::symbols::{FunctionId, Symbolizer};
use foldhash::HashMap;
use std::collections::BTreeMap;
use std::io::{self, Write};
use std::sync::Arc;

/// Linux's thread numbers have at most so many bits. The tracks of further events lie above them.
const THREAD_BITS: u32 = 22;
/// A gap of so many usual ones means that the thread was not running.
const PAUSE: u64 = 8;
/// How long a thread's only sample is shown for.
const LONE_SAMPLE: u64 = 1000;

/// Writes each thread's call stacks along time. A frame is one slice for as long as samples in a
/// row have it. It keeps nothing of a sample but each thread's last stack.
///
/// ```
/// use pmu_trace::export::{Detail, Timeline};
/// use pmu_trace::{Recording, Symbolizer};
///
/// # let directory = pmu_trace::internal::example()?;
/// # let path = directory.path().join("perf.data");
/// let (mut recording, mut symbolizer) = (Recording::open(&path)?, Symbolizer::default());
/// let mut timeline = Timeline::new(Vec::new(), Detail::Functions)?;
/// while let Some(record) = recording.next().transpose()? {
///     symbolizer.add(&record);
///     timeline.add(&mut symbolizer, recording.description(), &record)?;
/// }
/// assert!(String::from_utf8_lossy(&timeline.finish()?).contains(r#""name":"0x1006""#));
/// # Ok::<(), pmu_trace::ReadError>(())
/// ```
pub struct Timeline<W> {
    writer: PerfettoWriter<W>,
    detail: Detail,
    /// The events, in the order of their first samples.
    events: Vec<usize>,
    /// By process, thread and position in `events`.
    tracks: BTreeMap<(u32, u32, usize), Track>,
    /// The frames of each location.
    names: HashMap<u32, Vec<(FunctionId, Arc<str>)>>,
    stack: Vec<u32>,
}

struct Track {
    shown_as: Thread,
    /// Outermost first.
    open: Vec<(FunctionId, Arc<str>)>,
    /// The time of the last sample.
    time: u64,
    usual_gap: Option<u64>,
    name: Arc<str>,
}

impl Track {
    fn close(
        &mut self,
        writer: &mut PerfettoWriter<impl Write>,
        keep: usize,
        time: u64,
    ) -> io::Result<()> {
        self.open.drain(keep..).try_for_each(|_| writer.end(self.shown_as, time))
    }

    fn pause(&mut self, writer: &mut PerfettoWriter<impl Write>) -> io::Result<()> {
        self.close(writer, 0, self.time.saturating_add(self.usual_gap.unwrap_or(LONE_SAMPLE)))
    }

    /// Moves on to a sample's time. Samples without one are shown a microsecond apart.
    fn advance(&mut self, writer: &mut PerfettoWriter<impl Write>, time: u64) -> io::Result<()> {
        let gap = if time == 0 { LONE_SAMPLE } else { time.saturating_sub(self.time) };
        if !self.open.is_empty() {
            let usual = self.usual_gap.unwrap_or(gap).max(1);
            let longest = usual.saturating_mul(PAUSE);
            if gap > longest {
                self.pause(writer)?;
            }
            self.usual_gap = Some(usual.midpoint(gap.min(usual.saturating_mul(3))));
        }
        self.time = self.time.saturating_add(gap);
        Ok(())
    }
}

impl<W> std::fmt::Debug for Timeline<W> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Timeline").field("detail", &self.detail).finish_non_exhaustive()
    }
}

impl<W: Write> Timeline<W> {
    /// Starts a timeline. `out` should have a buffer.
    pub fn new(out: W, detail: Detail) -> io::Result<Self> {
        let (events, tracks, names, stack) = Default::default();
        Ok(Self { writer: PerfettoWriter::new(out)?, detail, events, tracks, names, stack })
    }

    /// Takes the next record. The symbolizer must be the same each time, and have had the record.
    pub fn add(
        &mut self,
        symbolizer: &mut Symbolizer,
        description: &Description,
        record: &Record,
    ) -> io::Result<()> {
        let &Record { time, thread, what: What::Sample(ref sample) } = record else {
            return Ok(());
        };
        let Some(event) = description.events.get(sample.event) else { return Ok(()) };
        let number = self.events.iter().position(|&it| it == sample.event).unwrap_or_else(|| {
            self.events.push(sample.event);
            self.events.len() - 1
        });
        let track = self.tracks.entry((thread.pid, thread.tid, number)).or_insert_with(|| {
            let shown_as = Thread { tid: thread.tid ^ (number as u32) << THREAD_BITS, ..thread };
            Track { shown_as, open: Vec::new(), time: 0, usual_gap: None, name: "".into() }
        });
        let name = symbolizer.thread_name(thread);
        if name != track.name {
            let unit = if description.has_ticks_for_times { TICKS_REMARK } else { "" };
            self.writer.name_thread(track.shown_as, &format!("{name}: {}{unit}", label(event)))?;
            let process = symbolizer.thread_name(Thread { tid: thread.pid, ..thread });
            self.writer.name_process(thread.pid, &process)?;
            track.name = name;
        }
        track.advance(&mut self.writer, time)?;

        symbolizer.stack(thread, sample, event, &mut self.stack);
        let mut depth = 0;
        for &index in self.stack.iter().rev() {
            let frames = self.names.entry(index).or_insert_with(|| {
                let frames = self.detail.frames(symbolizer.location(index));
                frames.into_iter().map(|(id, name)| (id, name.into())).collect()
            });
            for frame @ (_, name) in &*frames {
                if track.open.get(depth) != Some(frame) {
                    track.close(&mut self.writer, depth, track.time)?;
                    self.writer.begin(track.shown_as, track.time, name)?;
                    track.open.push(frame.clone());
                }
                depth += 1;
            }
        }
        track.close(&mut self.writer, depth, track.time)
    }

    /// Completes the timeline, and gives `out` back.
    pub fn finish(mut self) -> io::Result<W> {
        self.tracks.values_mut().try_for_each(|track| track.pause(&mut self.writer))?;
        self.writer.finish()
    }
}
