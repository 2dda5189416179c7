//! Errors of writing that name their file, through whatever library they pass.

use std::error::Error;
use std::fmt;
use std::io::{self, Seek, SeekFrom, StdoutLock, Write};

pub(crate) const STDOUT: &str = "standard output";

#[derive(Debug)]
struct Unwritable(String);

impl fmt::Display for Unwritable {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.0)
    }
}

impl Error for Unwritable {}

pub(crate) fn unwritable(name: &str, cause: io::Error) -> io::Error {
    io::Error::new(cause.kind(), Unwritable(format!("cannot write {name}: {cause}")))
}

/// Whether an output's reader has gone. Other pipes, such as those to QEMU, do not count.
pub(crate) fn is_closed_pipe(error: &anyhow::Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|error| {
        let is_of_output = error.get_ref().is_some_and(|inner| inner.is::<Unwritable>());
        is_of_output && error.kind() == io::ErrorKind::BrokenPipe
    })
}

pub(crate) struct Labelled<'a, W> {
    pub(super) name: &'a str,
    pub(super) inner: W,
}

pub(crate) fn stdout() -> Labelled<'static, StdoutLock<'static>> {
    Labelled { name: STDOUT, inner: io::stdout().lock() }
}

impl<W: Write> Write for Labelled<'_, W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.inner.write(bytes).map_err(|cause| unwritable(self.name, cause))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.inner.flush().map_err(|cause| unwritable(self.name, cause))
    }
}

impl<W: Seek> Seek for Labelled<'_, W> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.inner.seek(to).map_err(|cause| unwritable(self.name, cause))
    }
}
