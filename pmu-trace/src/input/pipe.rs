//! Copies a pipe to a temporary file, for the formats that are not read in one pass.

use super::Input;
use crate::error::ReadError;
use std::fs::File;
use std::io::{self, Read, Seek, Write};

const LONGEST_COPY: u64 = 4 << 30;

/// Reads as much of an input as it takes to tell that the rest is worth having.
pub(crate) type Check = fn(Input) -> Result<(), ReadError>;

/// Keeps what is read from a pipe.
struct Tee {
    pipe: File,
    copy: File,
}

impl Read for Tee {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.pipe.read(buffer)?;
        self.copy.write_all(&buffer[..count]).map(|()| count)
    }
}

/// All of a pipe, of which `start` has been read. It may never end, so `check` sees it first.
pub(crate) fn copy(pipe: File, start: Vec<u8>, check: Check) -> Result<File, ReadError> {
    copy_up_to(LONGEST_COPY, pipe, start, check)
}

fn copy_up_to(limit: u64, pipe: File, start: Vec<u8>, check: Check) -> Result<File, ReadError> {
    let mut copy = tempfile::tempfile()?;
    copy.write_all(&start)?;
    let tee = Tee { pipe: pipe.try_clone()?, copy: copy.try_clone()? };
    check(Input::of_stream(start, tee.take(limit))?)?;
    let room = limit.saturating_sub(copy.stream_position()?);
    io::copy(&mut pipe.take(room + 1), &mut copy)?;
    if copy.stream_position()? > limit {
        return Err(ReadError::Unsupported(
            "it is past the limit of 4 GiB for a pipe; save it to a file, and name that",
        ));
    }
    copy.rewind()?;
    Ok(copy)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_has_every_byte_up_to_the_limit_however_much_was_checked() {
        let bytes: Vec<u8> = (0..100_000u32).flat_map(u32::to_le_bytes).collect();
        let checks: [Check; 3] =
            [|_| Ok(()), |mut it| it.seek(20).map(drop), |mut it| it.seek(u64::MAX).map(drop)];
        for check in checks {
            let copied = |limit| {
                let (mut source, mut all) = (tempfile::tempfile()?, Vec::new());
                source.write_all(&bytes[16..]).and_then(|()| source.rewind())?;
                copy_up_to(limit, source, bytes[..16].into(), check)?.read_to_end(&mut all)?;
                Ok::<_, ReadError>(all)
            };
            assert!(copied(400_000).unwrap() == bytes);
            assert!(matches!(copied(399_999), Err(ReadError::Unsupported(_))));
        }
    }
}
