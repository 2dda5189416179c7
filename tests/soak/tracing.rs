//! A trace of the host's user code, which is taken off the processor now and then.

use crate::bench::*;
use crate::coverage::Coverage;
use crate::program::Program;
use fastrand::Rng;
use pmu_core::{CodeChange, Error, NoTrace, Trace, TraceConfig, TraceMode};
use pmu_pt::EventKind;
use pmu_sim::{Moment, Surprise};
use pmu_tests::Rig;

pub(crate) struct Tracer {
    /// The trace, while it is not on the processor.
    aside: Option<Trace>,
    stream: Option<Stream>,
    /// The programs as they were at its start.
    files: Vec<Program>,
    ran: Vec<u64>,
    /// An overflow loses instructions, so most traces have none and must be whole.
    may_overflow: bool,
}

impl Tracer {
    /// `None` on a machine with no Intel PT. The trace is not on yet.
    pub(crate) fn new(rig: &Rig, programs: &[Program], random: &mut Rng) -> Option<Self> {
        let modes = [TraceMode::UntilFull, TraceMode::Ring, TraceMode::Stream, TraceMode::Stream];
        let config = TraceConfig::new(random.choice(modes).unwrap()).user_only();
        let config = config.return_compression(random.u32(..5) != 0).code_log(64 * KIB);
        let bytes = random.usize(2..5) * 4 * KIB;
        let timed = random.bool().then(|| rig.try_trace(config.mtc(3).cyc(1), bytes).ok());
        let mut trace = timed.flatten().or_else(|| rig.try_trace(config, bytes).ok())?;
        // Skylake drops the address after an overflow (SKD010). With deferred TIPs, no decoder can
        // then tell which of the next results came before the next address.
        let loses_address = errata_of(&trace).skd010;
        Some(Self {
            stream: trace.take_reader().map(|reader| Stream::of(Some(reader))),
            aside: Some(trace),
            files: programs.to_vec(),
            ran: Vec::new(),
            may_overflow: random.u32(..4) == 0 && !loses_address,
        })
    }

    pub(crate) fn note(&mut self, ran: impl Iterator<Item = u64>) {
        if self.aside.is_none() {
            self.ran.extend(ran);
        }
    }

    pub(crate) fn is_on(&self) -> bool {
        self.aside.is_none()
    }

    /// Puts it on the processor, or takes it off.
    pub(crate) fn swap(&mut self, rig: &Rig) {
        let result = rig.pmu.swap_trace(&mut self.aside);
        assert!(matches!(result, Ok(()) | Err(Error::NoTrace(NoTrace::LbrIsOn))), "{result:?}");
    }

    pub(crate) fn act(&mut self, rig: &Rig, random: &mut Rng) {
        match random.u32(..5) {
            _ if self.aside.is_some() => self.swap(rig),
            0 => self.swap(rig),
            1 => rig.pmu.with_trace(|_| ()).unwrap(),
            2 if self.may_overflow => {
                let overflow = Surprise::TraceOverflow(random.u32(..100));
                rig.cpu.surprise(overflow, Moment::AfterInstructions(random.u64(..300)));
            }
            _ => _ = self.stream.as_mut().map(|stream| stream.read(random.usize(1..9000))),
        }
    }

    pub(crate) fn before_replacing(&mut self, rig: &Rig, old: &Program, new: &Program) {
        let free = CodeChange::Free { address: old.base, bytes: &old.code };
        for change in [free, CodeChange::Load { address: new.base, bytes: &new.code }] {
            rig.pmu.before_code_change(change).unwrap();
            self.aside.iter_mut().for_each(|trace| trace.before_code_change(change));
        }
    }

    pub(crate) fn finish(mut self, rig: &Rig, coverage: &mut Coverage) {
        let trace = self.aside.take().unwrap_or_else(|| rig.stop());
        let listing = decode_all(&trace, self.stream.as_mut(), &Vec::from_iter(&self.files));
        let overflows = listing.events.iter().filter(|(_, it)| it.kind == EventKind::Overflow);
        match overflows.count() as u64 {
            0 => assert_accounts_for(&listing, &trace, &self.ran, trace.mode()),
            overflows => {
                assert!(self.may_overflow);
                assert_stretches(&listing, &self.ran, trace.mode());
                coverage.note("trace overflows", overflows);
            }
        }
        coverage.note("instructions decoded", listing.addresses.len() as u64);
        coverage.note("trace losses", trace.losses());
        coverage.note("code changes", trace.code_versions().count() as u64);
    }
}
