//! Timelines for Perfetto, in the JSON of the Trace Event Format.

use crate::record::Thread;
use std::collections::BTreeMap;
use std::io::{self, Write};

/// Writes slices that begin and end, and nest within each thread. Times are in nanoseconds, and one
/// that goes back within a thread is taken as no time having passed.
///
/// ```
/// use pmu_trace::{Thread, internal::PerfettoWriter};
///
/// let (mut writer, thread) = (PerfettoWriter::new(Vec::new())?, Thread { pid: 7, tid: 7 });
/// writer.begin(thread, 1500, "main")?;
/// writer.end(thread, 4000)?;
/// let json = String::from_utf8_lossy(&writer.finish()?).into_owned();
/// assert!(json.contains(r#"{"ph":"B","pid":7,"tid":7,"ts":1.500,"name":"main"}"#));
/// # Ok::<(), std::io::Error>(())
/// ```
pub struct PerfettoWriter<W> {
    out: W,
    is_empty: bool,
    tracks: BTreeMap<(u32, u32), Track>,
}

#[derive(Default)]
struct Track {
    open_slices: u64,
    time: u64,
}

impl<W: Write> PerfettoWriter<W> {
    /// Starts a timeline. It makes many small writes, so `out` should have a buffer.
    pub fn new(mut out: W) -> io::Result<Self> {
        out.write_all(br#"{"displayTimeUnit":"ns","traceEvents":["#)?;
        Ok(Self { out, is_empty: true, tracks: BTreeMap::new() })
    }

    /// Names a process.
    pub fn name_process(&mut self, pid: u32, name: &str) -> io::Result<()> {
        self.metadata(Thread { pid, tid: pid }, "process_name", name)
    }

    /// Names a thread.
    pub fn name_thread(&mut self, thread: Thread, name: &str) -> io::Result<()> {
        self.metadata(thread, "thread_name", name)
    }

    /// Begins a slice inside those that the thread has open.
    pub fn begin(&mut self, thread: Thread, time: u64, name: &str) -> io::Result<()> {
        self.track(thread).open_slices += 1;
        self.timed('B', thread, time)?;
        self.end_with_text(r#","name":"#, name, "}")
    }

    /// Ends the thread's innermost slice, if it has one.
    pub fn end(&mut self, thread: Thread, time: u64) -> io::Result<()> {
        let track = self.track(thread);
        let Some(rest) = track.open_slices.checked_sub(1) else { return Ok(()) };
        track.open_slices = rest;
        self.timed('E', thread, time)?;
        self.out.write_all(b"}")
    }

    /// Marks a moment in a thread.
    pub fn instant(&mut self, thread: Thread, time: u64, name: &str) -> io::Result<()> {
        self.timed('i', thread, time)?;
        self.end_with_text(r#","s":"t","name":"#, name, "}")
    }

    /// Ends each thread's open slices at its last time, and gives `out` back.
    pub fn finish(mut self) -> io::Result<W> {
        let open =
            self.tracks.iter().map(|(&(pid, tid), it)| (Thread { pid, tid }, it.open_slices));
        for (thread, slices) in open.collect::<Vec<_>>() {
            (0..slices).try_for_each(|_| self.end(thread, 0))?;
        }
        self.out.write_all(b"\n]}\n")?;
        self.out.flush()?;
        Ok(self.out)
    }

    fn track(&mut self, thread: Thread) -> &mut Track {
        self.tracks.entry((thread.pid, thread.tid)).or_default()
    }

    fn metadata(&mut self, thread: Thread, kind: &str, name: &str) -> io::Result<()> {
        self.start('M', thread)?;
        self.end_with_text(&format!(r#","name":"{kind}","args":{{"name":"#), name, "}}")
    }

    fn start(&mut self, phase: char, Thread { pid, tid }: Thread) -> io::Result<()> {
        let comma = if std::mem::take(&mut self.is_empty) { "" } else { "," };
        write!(self.out, "{comma}\n{{\"ph\":\"{phase}\",\"pid\":{pid},\"tid\":{tid}")
    }

    fn timed(&mut self, phase: char, thread: Thread, time: u64) -> io::Result<()> {
        let track = self.track(thread);
        track.time = track.time.max(time);
        let time = track.time;
        self.start(phase, thread)?;
        write!(self.out, r#","ts":{}.{:03}"#, time / 1000, time % 1000)
    }

    fn end_with_text(&mut self, before: &str, text: &str, after: &str) -> io::Result<()> {
        self.out.write_all(before.as_bytes())?;
        serde_json::to_writer(&mut self.out, text)?;
        self.out.write_all(after.as_bytes())
    }
}
