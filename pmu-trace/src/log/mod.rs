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
use crate::perf_data::Writer;
use crate::recording::{ReadError, Recording};
use std::fs::File;
use std::io::{BufWriter, Seek};
use std::path::PathBuf;

/// How much may come before a log's first record.
pub(crate) const LONGEST_PREAMBLE: u64 = 64 << 20;

/// Checks that there is a record near the start.
pub(crate) fn expect(input: Input) -> Result<(), ReadError> {
    frames::Frames::new(input).first()
}

/// A log as a temporary perf.data, and what was wrong with it. It gives `None` for a file that is no
/// log. `kernels` are the ELF files that it may have come from.
pub fn as_perf_data(
    file: &File,
    kernels: &[PathBuf],
) -> Result<Option<(File, Option<ReadError>)>, ReadError> {
    let mut input = Input::new(file.try_clone()?)?;
    let reader = if input.is_perf_data()? {
        Err(ReadError::Unrecognised)
    } else {
        Reader::new(input, kernels, &mut |_, _| ())
    };
    // The clone shares its position.
    let rewind = || { file }.rewind();
    let reader = match reader {
        Err(ReadError::Unrecognised) => return Ok(rewind().map(|()| None)?),
        reader => reader?,
    };
    let out = BufWriter::new(tempfile::tempfile()?);
    let mut writer = Writer::new(out, reader.description().clone())?.without_reading_files();
    let mut damage = None;
    for record in reader {
        match record {
            Ok(record) => writer.write(&record)?,
            Err(error) if error.is_damage() => damage = Some(error),
            Err(error) => return Err(error),
        }
    }
    let mut converted = writer.finish()?.into_inner().map_err(|error| error.into_error())?;
    converted.rewind()?;
    Ok(Some((converted, damage)))
}
