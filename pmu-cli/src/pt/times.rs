//! Between a stream's instructions and its times, which are those of the timeline. Each question takes a
//! pass over the stream, so that memory does not grow with it.

use super::decoding::Decoding;
use anyhow::Result;
use pmu_trace::internal::Pace;
use pmu_trace::pt::{Batch, Event, EventKind, Run, Sink, Stream, Tally};

/// The number of instructions so far, and the time.
type Mark = (u64, u64);

/// A sink that keeps the marks. The time is the TSC, and with it is whether tracing ends there.
#[derive(Clone, Default)]
struct Marks {
    instructions: u64,
    marks: Vec<(Mark, bool)>,
}

impl Sink for Marks {
    const READS_ADDRESSES: bool = false;

    #[inline]
    fn run(&mut self, run: Run<'_>) {
        self.instructions += run.instruction_count();
    }

    fn event(&mut self, event: &Event) {
        let is_pause = matches!(event.kind, EventKind::Disabled { .. } | EventKind::ExStop);
        self.marks.extend(event.time.map(|tsc| ((self.instructions, tsc), is_pause)));
    }
}

impl Batch for Marks {
    #[inline]
    fn is_full(&self) -> bool {
        self.marks.len() >= 10_000
    }
}

/// The marks on either side of a place.
struct Around {
    before: Option<Mark>,
    after: Option<Mark>,
    /// With no mark after, all the stream's instructions.
    instructions: u64,
}

impl Around {
    /// Takes the next mark, and says whether it is the one after the place.
    fn ends_at(&mut self, mark: Mark, is_late: impl Fn(Mark) -> bool) -> bool {
        *(if is_late(mark) { &mut self.after } else { &mut self.before }) = Some(mark);
        self.after.is_some()
    }
}

/// The second number at the point between two pairs where the first is `at`.
fn interpolate(one: (u64, u64), other: (u64, u64), at: u64) -> u64 {
    let part = u128::from(other.1 - one.1) * u128::from(at - one.0);
    one.1 + part.checked_div((other.0 - one.0).into()).unwrap_or(0) as u64
}

impl Decoding<'_> {
    /// Decodes up to the first mark that is late enough.
    fn around(&self, stream: Stream, is_late: impl Fn(Mark) -> bool) -> Result<Around> {
        let mut found = Around { before: None, after: None, instructions: 0 };
        let (file, mut paused_at) = (&self.input.file, None);
        let mut pace = Pace::first(file);
        self.with_ticks(true).run(stream, &self.layout(stream)?, |part: Marks| {
            for ((at, tsc), is_pause) in part.marks {
                let (at, time) = (found.instructions + at, file.nanoseconds(tsc).unwrap_or(tsc));
                let is_after_pause = paused_at == Some(at);
                paused_at = is_pause.then_some(at).or(paused_at);
                let mut arrival = time;
                match found.before {
                    // A time that has not moved may be long past.
                    Some((_, last)) if time <= last => continue,
                    Some((from, last)) if is_after_pause => {
                        arrival = pace.start_of_pause(last, at - from, time);
                    }
                    Some((from, last)) => pace.measure(at - from, time - last),
                    None => {}
                }
                if [arrival, time].into_iter().any(|time| found.ends_at((at, time), &is_late)) {
                    return Ok(true);
                }
            }
            found.instructions += part.instructions;
            Ok(false)
        })?;
        if let (Some((from, last)), None) = (found.before, found.after) {
            let end = found.instructions;
            found.ends_at((end, pace.end_of(last, end - from)), &is_late);
        }
        Ok(found)
    }

    /// How many instructions a stream has.
    pub(super) fn length(&self, stream: Stream) -> Result<u64> {
        let mut length = 0;
        self.with_ticks(false).run(stream, &self.layout(stream)?, |part: Tally| {
            length += part.instructions;
            Ok(false)
        })?;
        Ok(length)
    }

    /// A stream's first time, if it has any.
    pub(super) fn first_time(&self, stream: Stream) -> Result<Option<u64>> {
        Ok(self.around(stream, |_| true)?.after.map(|mark| mark.1))
    }

    /// The time after so many instructions, if the stream has times.
    pub(super) fn time_at(&self, stream: Stream, at: u64) -> Result<Option<u64>> {
        let Around { before, after, .. } = self.around(stream, |mark| mark.0 > at)?;
        Ok(match (before, after) {
            (Some(before), Some(after)) => Some(interpolate(before, after, at)),
            _ => before.or(after).map(|mark| mark.1),
        })
    }

    /// How many instructions came before a time. In a stream without times, each takes a nanosecond.
    pub(super) fn instructions_at(&self, stream: Stream, time: u64) -> Result<u64> {
        let Around { before, after, instructions } = self.around(stream, |mark| mark.1 >= time)?;
        Ok(match (before, after) {
            (Some(before), Some(after)) => {
                interpolate((before.1, before.0), (after.1, after.0), time)
            }
            (None, Some(_)) => 0,
            (Some(_), None) => instructions,
            (None, None) => time.min(instructions),
        })
    }
}
