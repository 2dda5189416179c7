//! Making traces, collecting them, and holding them against what ran.

use crate::libipt::assert_same_path;
use crate::program::Program;
use pmu_core::{CodeVersion, Error, NoTrace, PinnedMemory, Trace, TraceConfig, TraceReader};
use pmu_core::{TraceMode, TraceSource, TraceStatus};
use pmu_pt::{Code, Decoder, Errata, EventKind, Gap, Image, Listing, Options, Processor};
use pmu_sim::Machine;
use pmu_tests::{Rig, WORKING_PRESETS, machine};
use std::fmt::Debug;
use std::sync::atomic::Ordering::Relaxed;

pub(crate) const KIB: usize = 1024;

/// Every preset with Intel PT, and a newer core that has only one-entry ToPA.
pub(crate) fn machines() -> impl Iterator<Item = (&'static str, Machine)> {
    let one_entry = machine("icelake").with_cpuid(0x14, 0, |leaf| leaf.ecx = 1);
    let presets =
        ["broadwell"].into_iter().chain(WORKING_PRESETS).map(|name| (name, machine(name)));
    presets
        .filter(|(_, machine)| {
            machine.cpuid(7, 0).ebx >> 25 & 1 == 1 && machine.cpuid(0, 0).eax >= 0x14
        })
        .chain([("one-entry", one_entry)])
}

/// Memory as a kernel's allocator leaves it.
pub(crate) fn dirty(memory: PinnedMemory) -> PinnedMemory {
    pmu_tests::contents(&memory).iter().for_each(|word| word.store(0xA5A5_A5A5_A5A5_A5A5, Relaxed));
    memory
}

/// What the tests do with a driver.
pub(crate) trait Tracing {
    fn try_trace(&self, config: TraceConfig, bytes: usize) -> Result<Trace, NoTrace>;
    fn start(&self, config: TraceConfig, bytes: usize);
    fn start_stream(&self, config: TraceConfig, bytes: usize) -> Stream;
    fn stop(&self) -> Trace;
}

impl Tracing for Rig {
    #[track_caller]
    fn try_trace(&self, config: TraceConfig, bytes: usize) -> Result<Trace, NoTrace> {
        self.pmu.new_trace(config, dirty(self.cpu.pin(config.memory_for(bytes)))).map_err(cause)
    }

    #[track_caller]
    fn start(&self, config: TraceConfig, bytes: usize) {
        self.pmu.start_trace(self.try_trace(config, bytes).unwrap()).unwrap();
    }

    #[track_caller]
    fn start_stream(&self, config: TraceConfig, bytes: usize) -> Stream {
        self.start(config, bytes);
        Stream::of(self.pmu.with_trace(Trace::take_reader).unwrap())
    }

    #[track_caller]
    fn stop(&self) -> Trace {
        self.pmu.stop_trace().unwrap()
    }
}

#[track_caller]
pub(crate) fn cause(error: impl Into<Error>) -> NoTrace {
    let error = error.into();
    let Error::NoTrace(why) = error else { panic!("{error}") };
    why
}

/// What has been read of a stream.
pub(crate) struct Stream {
    pub(crate) reader: TraceReader,
    pub(crate) bytes: Vec<u8>,
    /// The positions that follow a loss.
    pub(crate) losses: Vec<usize>,
}

impl Stream {
    pub(crate) fn of(reader: Option<TraceReader>) -> Self {
        Self { reader: reader.unwrap(), bytes: Vec::new(), losses: Vec::new() }
    }

    /// Reads one chunk, and returns whether there was one.
    pub(crate) fn read(&mut self, most: usize) -> bool {
        let mut buffer = vec![0; most];
        let Some(chunk) = self.reader.read(&mut buffer) else { return false };
        assert_eq!(chunk.position, self.bytes.len() as u64);
        self.losses.extend(chunk.follows_loss.then_some(self.bytes.len()));
        self.bytes.extend(chunk.bytes);
        true
    }

    pub(crate) fn drain(&mut self) {
        while self.read(5000) {}
    }

    pub(crate) fn decode(&mut self, image: &Image) -> Listing {
        self.decode_with(image, &Options::default())
    }

    fn decode_with(&mut self, image: &Image, options: &Options) -> Listing {
        self.drain();
        let (mut decoder, mut listing) = (Decoder::new(image, options), Listing::default());
        let mut start = 0;
        for &end in &self.losses {
            decoder.feed(start as u64, &self.bytes[start..end], &mut listing);
            decoder.lose(end as u64, &mut listing);
            start = end;
        }
        decoder.feed(start as u64, &self.bytes[start..], &mut listing);
        decoder.finish(&mut listing);
        listing
    }
}

pub(crate) fn image_of(programs: &[&Program]) -> Image {
    programs.iter().map(|program| Code::new(program.base, &*program.code)).collect()
}

pub(crate) fn code_of(version: CodeVersion<'_>) -> Code {
    let code = match version.bytes {
        Some(bytes) => Code::new(version.address, Vec::from_iter(bytes)),
        None => Code::lost(version.address, version.len),
    };
    code.during(version.positions)
}

pub(crate) fn errata_of(trace: &Trace) -> Errata {
    let TraceSource { family, model, stepping, .. } = trace.source();
    Errata::of(Processor { family, model, stepping })
}

/// Decodes what is in the buffer, with the trace's own code log over these programs.
pub(crate) fn decode(trace: &Trace, programs: &[&Program]) -> Listing {
    decode_all(trace, None, programs)
}

/// Like [`decode`], but of a trace that has a `stream` it takes all that was ever read.
pub(crate) fn decode_all(
    trace: &Trace,
    stream: Option<&mut Stream>,
    programs: &[&Program],
) -> Listing {
    let mut image = image_of(programs);
    image.extend(trace.code_versions().map(code_of));
    let (source, mut options) = (trace.source(), Options::default());
    options.timing.tsc_to_crystal = source.tsc_to_crystal.unwrap_or_default();
    options.timing.nominal_ratio = source.nominal_ratio.unwrap_or(0);
    options.timing.mtc_frequency = (trace.control() >> 14 & 0xF) as u8;
    options.errata = errata_of(trace);
    if let Some(stream) = stream {
        return stream.decode_with(&image, &options);
    }
    let (mut decoder, mut listing) = (Decoder::new(&image, &options), Listing::default());
    decoder.feed(trace.positions().start, &Vec::from_iter(trace.bytes()), &mut listing);
    decoder.finish(&mut listing);
    listing
}

#[track_caller]
pub(crate) fn assert_exact(listing: &Listing, ran: &[u64], case: impl Debug) {
    assert_eq!(listing.failures().next(), None, "{case:?}");
    assert_same_path(&listing.addresses, ran, case);
}

/// The listing must be the end of what ran, and no shorter than `least`.
#[track_caller]
pub(crate) fn assert_ends(listing: &Listing, ran: &[u64], least: usize, case: impl Debug) {
    let length = listing.addresses.len();
    assert!(length >= least.min(ran.len()), "{case:?}: only {length} instructions");
    assert_exact(listing, &ran[ran.len().saturating_sub(length)..], case);
}

/// Between its gaps, the listing must be stretches of what ran, in order. Returns those gaps.
#[track_caller]
pub(crate) fn assert_stretches(listing: &Listing, ran: &[u64], case: impl Debug) -> Vec<Gap> {
    let (mut cuts, mut gaps) = (vec![0], Vec::new());
    for (index, event) in &listing.events {
        match event.kind {
            EventKind::Error(_) => panic!("{case:?}: {event}"),
            EventKind::Gap(gap) => gaps.push(gap),
            EventKind::Overflow => {}
            _ => continue,
        }
        cuts.push(*index);
    }
    cuts.push(listing.addresses.len());
    let mut rest = ran;
    for stretch in cuts.windows(2).map(|cut| &listing.addresses[cut[0]..cut[1]]) {
        let start = (0..=rest.len()).find(|&start| rest[start..].starts_with(stretch));
        let start =
            start.unwrap_or_else(|| panic!("{case:?}: a path that never ran, among {cuts:?}"));
        rest = &rest[start + stretch.len()..];
    }
    gaps
}

/// What is decoded of a whole `trace` ran, and all else that ran is in a gap that it has counted.
#[track_caller]
pub(crate) fn assert_accounts_for(listing: &Listing, trace: &Trace, ran: &[u64], case: impl Debug) {
    if trace.mode() == TraceMode::Ring {
        assert_ends(listing, ran, 500, case);
    } else if trace.losses() == 0 {
        assert_exact(listing, ran, case);
    } else {
        let gaps = assert_stretches(listing, ran, &case);
        let at_the_end = u64::from(trace.status() == TraceStatus::Full);
        assert!(gaps.iter().all(|gap| *gap == Gap::Trace), "{case:?}: {gaps:?}");
        let expected = trace.losses() - 1..=trace.losses() - at_the_end;
        assert!(expected.contains(&(gaps.len() as u64)), "{case:?}: {gaps:?}, not {expected:?}");
    }
}
