//! Reading the log that a kernel's [`Profiler`](pmu_core::Profiler) writes. `docs/log-format.md`
//! has the format.
//!
//! Each boot becomes a process that has mapped the kernel's ELF file, with a thread for each CPU and
//! each task. So all that takes a perf.data's records takes a log's too, and so does perf.

mod frames;
mod payload;
mod plan;
mod reader;
mod sequence;
mod survey;

pub(crate) use reader::Reader;

use crate::error::ReadError;
use crate::input::Input;

/// How much may come before a log's first record.
pub(crate) const LONGEST_PREAMBLE: u64 = 64 << 20;

/// Checks that there is a record near the start.
pub(crate) fn expect(input: Input) -> Result<(), ReadError> {
    frames::Frames::new(input).first()
}
