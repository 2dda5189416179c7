//! What a run is asked for, and what comes of it.

use pmu_core::{Breakdown, Event, Totals, TraceConfig};
use std::ffi::OsString;
use std::io;
use std::path::PathBuf;
use std::process::ExitStatus;

/// What to count and sample. Each thread of the program gets a copy of its own.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Job {
    /// Groups of events. Records and totals number the events straight through.
    pub groups: Vec<Vec<Event>>,
    /// Whether to analyse the issue slots too.
    pub top_down: bool,
    /// How to trace each thread with Intel PT. Its mode must be [`Stream`](pmu_core::TraceMode::Stream).
    pub trace: Option<TraceConfig>,
}

/// Why a program could not be run to its end. If it had started, it has been killed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// It does not exist, is no program, or may not be traced.
    #[error("cannot run {}", program.display())]
    Start {
        /// Its name.
        program: OsString,
        /// The reason.
        source: io::Error,
    },
    /// A system call of the engine failed.
    #[error("cannot follow the program")]
    Trace(#[source] io::Error),
    /// It is not an x86-64 program.
    #[error("it is not a 64-bit x86 program, and only those can be followed")]
    Not64Bit,
    /// The job asks for something that the engine cannot see.
    #[error("the {engine} engine cannot supply {what}")]
    Unsupplied {
        /// Its name.
        engine: &'static str,
        /// What it lacks.
        what: &'static str,
    },
    /// The job's trace is not a stream.
    #[error("a program's trace must be a stream")]
    NotAStream,
    /// What came from QEMU made no sense.
    #[error("the program has written over the memory that QEMU shares with the simulator")]
    Overwritten,
    /// A record could not be written.
    #[error("cannot write the recording")]
    Output(#[source] io::Error),
    /// The driver failed.
    #[error(transparent)]
    Driver(#[from] pmu_core::Error),
}

/// How a program's run ended.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Outcome {
    /// The status of its first process.
    pub status: ExitStatus,
    /// The processes that outlived that one. They run on, uncounted.
    pub left_running: Vec<u32>,
    /// Whether Linux refused to turn address randomisation off, so that counts may vary.
    pub randomised: bool,
    /// The programs that it started, and that ran uncounted.
    pub not_followed: Vec<PathBuf>,
    /// Each event of the job, over all threads.
    pub totals: Vec<Total>,
    /// The top-down analysis, if it was asked for and its events have run.
    pub top_down: Option<SlotTotals>,
}

/// One event, over all threads.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Total {
    /// What its counters saw.
    pub raw: u64,
    /// That, scaled up for the time without a counter; `None` if it never had one.
    pub estimate: Option<u64>,
    /// Whether it missed nothing, and was not rounded.
    pub is_exact: bool,
    /// The time-stamp ticks for which its threads ran.
    pub time_enabled: u64,
    /// The part of those for which it had a counter.
    pub time_running: u64,
    /// The periods that elapsed.
    pub overflows: u64,
    /// The samples that were recorded.
    pub kept: u64,
    /// The periods with no sample.
    pub lost: u64,
}

impl Total {
    pub(crate) const NOTHING: Self = Self {
        raw: 0,
        estimate: None,
        is_exact: true,
        time_enabled: 0,
        time_running: 0,
        overflows: 0,
        kept: 0,
        lost: 0,
    };

    pub(crate) fn add(&mut self, Totals { count, samples, .. }: Totals) {
        self.raw += count.raw();
        self.is_exact &= count.exact().is_some() || count.time_enabled() == 0;
        self.time_enabled += count.time_enabled();
        self.time_running += count.time_running();
        self.overflows += samples.overflows;
        self.kept += samples.kept;
        self.lost += samples.lost;
        let scaled = (u128::from(self.raw) * u128::from(self.time_enabled))
            .checked_div(self.time_running.into());
        self.estimate =
            scaled.map(|scaled| scaled.try_into().unwrap_or(u64::MAX)).or(count.estimate());
    }
}

/// What became of the issue slots, over all threads.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct SlotTotals {
    /// All slots.
    pub slots: u64,
    /// Those that did useful work.
    pub retiring: u64,
    /// Those wasted on wrong speculation.
    pub bad_speculation: u64,
    /// Those that the front end left empty.
    pub frontend_bound: u64,
    /// Those that the back end could not take.
    pub backend_bound: u64,
    /// A part of each: heavy operations, branch mispredicts, fetch latency and memory bound.
    pub level_2: Option<[u64; 4]>,
    /// Whether the events took turns, so that this is an estimate.
    pub estimated: bool,
}

impl SlotTotals {
    pub(crate) fn add(&mut self, found: &Breakdown) {
        self.slots += found.slots;
        self.retiring += found.retiring;
        self.bad_speculation += found.bad_speculation;
        self.frontend_bound += found.frontend_bound;
        self.backend_bound += found.backend_bound;
        self.estimated |= found.is_estimate;
        if let Some(parts) = found.level_2 {
            let parts = [
                parts.heavy_operations,
                parts.branch_mispredicts,
                parts.fetch_latency,
                parts.memory_bound,
            ];
            self.level_2
                .get_or_insert_default()
                .iter_mut()
                .zip(parts)
                .for_each(|(sum, part)| *sum += part);
        }
    }
}
