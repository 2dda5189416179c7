//! Tells the formats of recordings apart.

use crate::input::Input;
use crate::recording::{ReadError, Recording};
use crate::{log, perf_data};
use std::fs::File;
use std::path::PathBuf;

/// Reads a perf.data or a kernel's log, whichever the file or the pipe has.
///
/// A log names no files, so `kernels` are the ELF files that it may have come from. It is read once
/// before this returns, and `progress` is told how much of how many bytes that has reached.
pub fn open(
    file: File,
    kernels: &[PathBuf],
    mut progress: impl FnMut(u64, Option<u64>),
) -> Result<Box<dyn Recording>, ReadError> {
    let mut input = Input::new(file)?;
    if !input.is_perf_data()? {
        return Ok(Box::new(log::Reader::new(input, kernels, &mut progress)?));
    }
    Ok(Box::new(perf_data::Reader::of(input, Vec::new())?))
}
