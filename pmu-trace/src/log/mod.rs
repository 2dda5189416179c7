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

use crate::input::Input;
use crate::recording::{ReadError, Recording};
use std::fs::File;
use std::io::Seek;
use std::path::PathBuf;

/// How much may come before a log's first record.
pub(crate) const LONGEST_PREAMBLE: u64 = 64 << 20;

/// Checks that there is a record near the start.
pub(crate) fn expect(input: Input) -> Result<(), ReadError> {
    frames::Frames::new(input).first()
}

/// Reads a file that may be a log, as [`open`](crate::open) does. If it is none, it is left at its
/// start.
pub fn open(mut file: &File, kernels: &[PathBuf]) -> Result<Option<Box<dyn Recording>>, ReadError> {
    let mut input = Input::new(file.try_clone()?)?;
    if !input.is_perf_data()? {
        match Reader::new(input, kernels, &mut |_, _| ()) {
            Err(ReadError::Unrecognised) => {}
            reader => return Ok(Some(Box::new(reader?))),
        }
    }
    Ok(file.rewind().map(|()| None)?)
}
