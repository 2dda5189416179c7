//! What a source of instructions tells the run loop.

use pmu_sim::Instruction;
use pmu_trace::What;
use std::ffi::OsString;
use std::io;
use std::path::PathBuf;
use std::process::ExitStatus;

/// Why a program could not be run to its end.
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
    /// A call to `ptrace` or `waitpid` failed. The program has been killed.
    #[error("cannot single-step the program")]
    Trace(#[source] io::Error),
    /// It is not a 64-bit program.
    #[error("the program runs 32-bit code, and only 64-bit code can be followed")]
    Not64Bit,
    /// A record could not be written. The program has been killed.
    #[error("cannot write the recording")]
    Output(#[source] io::Error),
    /// The driver failed.
    #[error(transparent)]
    Driver(#[from] pmu_core::Error),
}

/// How a program's run ended.
#[derive(Debug)]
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
}

/// One thing that a thread of the program did.
pub(crate) enum Seen {
    Retired(Instruction),
    Change(What),
}
