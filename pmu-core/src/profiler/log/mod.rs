//! Writing a log. `docs/log-format.md` has the format, which later releases must go on reading.

mod frame;
mod image;
mod samples;
mod traces;

pub use frame::LogFormat;
pub use image::Image;

use crate::cpu::enumeration::Enumeration;
use crate::sample::count::Count;
use core::fmt::Display;
use core::sync::atomic::{AtomicU64, Ordering::Relaxed};
use frame::Frame;

#[derive(Clone, Copy)]
enum Kind {
    Machine = 0,
    Event = 1,
    Sample = 2,
    Total = 3,
    Snapshot = 4,
    Trace = 5,
    TraceBytes = 6,
    Code = 7,
    Note = 8,
    End = 9,
}

#[derive(Clone, Copy)]
pub(crate) enum Note {
    WhyTimer = 0,
    Panic = 1,
    Missing = 2,
}

/// Writes records, each with one call of its sink. Any number may be at work at once.
pub(crate) struct Writer<'a> {
    pub(crate) format: LogFormat,
    /// What tells this boot from others in a file.
    pub(crate) tag: u16,
    pub(crate) sequence: &'a AtomicU64,
    pub(crate) sink: &'a mut dyn FnMut(&[u8]),
}

impl Writer<'_> {
    pub(crate) fn machine(&mut self, cpuid: &Enumeration, hz: u64, image: &Image, simulated: bool) {
        self.record(Kind::Machine, &mut |frame| {
            frame.number(simulated.into()).bytes(&cpuid.vendor());
            frame.numbers(&[cpuid.family.into(), cpuid.model.into(), cpuid.stepping.into(), hz]);
            frame.bytes(image.build_id).numbers(&[image.note_address, image.offset]);
        });
    }

    /// `lost` is not known while the driver is busy.
    pub(crate) fn total(&mut self, [cpu, event, time]: [u64; 3], count: &Count, lost: Option<u64>) {
        let flags = bits([count.exact().is_some(), lost.is_some()]);
        let numbers = [cpu, event, time, flags, count.estimate().unwrap_or(0), lost.unwrap_or(0)];
        self.record(Kind::Total, &mut |frame| _ = frame.numbers(&numbers));
    }

    pub(crate) fn note(&mut self, cpu: u64, time: u64, what: Note, text: &dyn Display) {
        self.record(Kind::Note, &mut |frame| {
            frame.numbers(&[cpu, time, what as u64]).text(text, 0);
        });
    }

    pub(crate) fn end(&mut self) {
        self.record(Kind::End, &mut |_| ());
    }

    #[inline(never)]
    fn record(&mut self, kind: Kind, fill: &mut dyn FnMut(&mut Frame)) {
        let mut frame = Frame::new(self.tag, self.sequence.fetch_add(1, Relaxed));
        fill(frame.number(kind as u64));
        (self.sink)(frame.finish(self.format));
    }
}

/// A word of flags, the lowest first.
fn bits<const N: usize>(flags: [bool; N]) -> u64 {
    flags.iter().rfold(0, |word, &flag| word << 1 | u64::from(flag))
}
