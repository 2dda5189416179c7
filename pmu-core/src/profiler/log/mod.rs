//! Writing a log. `docs/log-format.md` has the format, which later releases must go on reading.

mod details;
mod events;
mod frame;
mod image;
mod samples;
mod state;
mod traces;

pub use frame::LogFormat;
pub use image::Image;
pub(crate) use {
    events::{Membership, fingerprint},
    state::LogState,
};

use crate::cpu::enumeration::Enumeration;
use crate::sample::count::Count;
use core::fmt::Display;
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
    Image = 10,
    Detail = 11,
}

#[derive(Clone, Copy)]
pub(crate) enum Note {
    WhyTimer = 0,
    Panic = 1,
    Missing = 2,
    Fallback = 3,
}

/// What is known of an event on one CPU, since one start.
#[derive(Clone, Copy, Default)]
pub(crate) struct Total {
    pub(crate) count: Option<u64>,
    pub(crate) is_exact: bool,
    pub(crate) lost: Option<u64>,
    /// Whether its CPU has read it. With no count even so, it has never run or has no estimate.
    pub(crate) is_read: bool,
}

impl Total {
    pub(crate) fn new(count: &Count, lost: Option<u64>) -> Self {
        Self { count: count.estimate(), is_read: true, is_exact: count.exact().is_some(), lost }
    }
}

/// Writes records, each with one call of its sink. Any number may be at work at once.
pub(crate) struct Writer<'a> {
    pub(crate) format: LogFormat,
    pub(crate) state: &'a LogState,
    pub(crate) sink: &'a mut dyn FnMut(&[u8]),
}

impl Writer<'_> {
    pub(crate) fn machine(&mut self, cpuid: &Enumeration, hz: u64, image: &Image, simulated: bool) {
        self.record(Kind::Machine, &mut |frame| {
            frame.number(simulated.into()).bytes(&cpuid.vendor());
            frame.numbers(&[cpuid.family.into(), cpuid.model.into(), cpuid.stepping.into(), hz]);
            add_image(frame, image);
        });
    }

    /// `times` are those of its loading, and of its removal or else 0.
    pub(crate) fn image(&mut self, image: &Image, times: [u64; 2]) {
        self.record(Kind::Image, &mut |frame| {
            add_image(frame.numbers(&times).number(image.process.into()), image);
        });
    }

    /// `run` counts the starts of that CPU.
    pub(crate) fn total(&mut self, [cpu, event, time, run]: [u64; 4], total: Total) {
        let Total { count, is_exact, lost, is_read } = total;
        let flags = bits([is_exact, lost.is_some(), count.is_none(), count.is_none() && is_read]);
        let numbers = [cpu, event, time, flags, count.unwrap_or(0), lost.unwrap_or(0), run];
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
        let (tag, sequence) = self.state.next_record();
        let mut frame = Frame::EMPTY;
        fill(frame.begin(tag, sequence).number(kind as u64));
        (self.sink)(frame.finish(self.format));
    }
}

fn add_image(frame: &mut Frame, image: &Image) {
    frame.bytes(image.id.as_slice()).numbers(&[image.anchor, image.offset, image.is_pe.into()]);
    let code = image.code();
    frame.numbers(&[code.start, code.end.wrapping_sub(code.start)]).bytes(image.name.as_slice());
}

/// A word of flags, the lowest first.
fn bits<const N: usize>(flags: [bool; N]) -> u64 {
    flags.iter().rfold(0, |word, &flag| word << 1 | u64::from(flag))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{BranchFilter, Event, Precision};
    use std::vec::Vec;

    /// The one record that `write` makes, from its kind on. Each letter of a text is a number too.
    pub(super) fn written(write: impl FnOnce(&mut Writer<'_>)) -> Vec<u64> {
        let (mut bytes, state) = (Vec::<u8>::new(), &LogState::new());
        write(&mut Writer { format: LogFormat::Binary, state, sink: &mut |it| bytes.extend(it) });
        let numbers = bytes[8..bytes.len() - 4].split_inclusive(|byte| byte & 0x80 == 0);
        numbers
            .map(|it| it.iter().rfold(0, |all, byte| all << 7 | u64::from(byte & 0x7F)))
            .collect()
    }

    #[test]
    fn an_event_has_the_flags_rate_precision_and_filter_that_the_format_states() {
        let plain = Event::raw(1);
        for (event, expected) in [
            (plain.user_only().frequency(99), [2 | 4, 99, 0, 0]),
            (plain.kernel_only().period(7).with_stack(), [8 | 16, 7, 0, 0]),
            (plain.with_branches(BranchFilter::CALL_STACK), [12 | 16, 0, 0, 0]),
            (plain.user_only().with_branches(BranchFilter::CALL), [4, 0, 0, 16 | 256]),
            (plain.with_data_page_size().with_registers(), [12 | 32 | 64 | 256, 0, 1, 0]),
            (plain.with_code_page_size().precise(Precision::LeastSkid), [12 | 128, 0, 3, 0]),
        ] {
            let record = written(|it| it.event(0, &event, None, Membership::default()));
            let [flags, _, _, rate, precision, filter, ..] = *record.last_chunk::<12>().unwrap();
            assert_eq!([flags, rate, precision, filter], expected);
        }
    }

    #[test]
    fn a_total_says_what_is_known_of_its_count_and_of_its_losses() {
        for (count, is_read, flags) in [(Some(9), true, 2), (None, false, 6), (None, true, 14)] {
            let total = Total { count, is_exact: false, lost: Some(8), is_read };
            let record = written(|it| it.total([4, 5, 6, 7], total));
            assert_eq!(record, [3, 4, 5, 6, flags, count.unwrap_or(0), 8, 7]);
        }
    }

    #[test]
    fn a_pe_image_has_its_id_its_base_its_code_and_its_process() {
        let image = Image::from_pe(0x4000, &[8, 9]).with_code(0x5000..0x5020).in_process(3);
        let record = written(|it| it.image(&image.named("a"), [1, 2]));
        assert_eq!(record, [10, 1, 2, 3, 2, 8, 9, 0x4000, 0, 1, 0x5000, 0x20, 1, 97]);
    }

    #[test]
    fn a_log_keeps_its_tag_and_is_described_again_after_1024_records() {
        let state = LogState::new();
        assert!(!state.is_open());
        state.open(0x5_0005);
        state.restart_descriptions();
        assert!(state.is_open() && state.number_of(7) == Some((0, true)));
        let due = || (!state.is_description_due()).then(|| state.next_record());
        let records = Vec::from_iter(core::iter::from_fn(due).take(2000));
        assert!(records.iter().copied().eq((0..1024).map(|number| (records[0].0, number))));
        assert_eq!([8, 7].map(|it| state.number_of(it)), [Some((1, true)), Some((0, false))]);
        state.restart_descriptions();
        assert_eq!(state.number_of(7), Some((0, true)));
        state.has_ended.store(true, core::sync::atomic::Ordering::Relaxed);
        assert!(!state.is_open());
        state.begin_another();
        assert!(matches!(state.next_record(), (tag, 0) if tag != records[0].0));
    }
}
