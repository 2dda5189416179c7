//! How a run ends: its exit status, and what becomes of its output.

use crate::messages::note;
use crate::output::Output;
use std::fmt::Display;
use std::io;
use std::os::unix::process::ExitStatusExt;
use std::process::{ExitCode, ExitStatus};

/// As a shell would give it.
pub(super) fn passed_on(status: ExitStatus) -> u8 {
    status.signal().map(|signal| 128 + signal).or(status.code()).unwrap_or(1) as u8
}

/// A shell would say so, but it sees only that `pmu` has exited.
pub(super) fn note_if_killed(name: impl Display, status: ExitStatus) {
    if let Some(signal) = status.signal() {
        note(format_args!("{name} was killed by signal {signal}"));
    }
}

/// A shell's statuses for a program that it cannot start, and 1 for all else.
pub(crate) fn status_of_failure(error: &anyhow::Error) -> ExitCode {
    match error.downcast_ref() {
        Some(pmu_host::Error::Start { source, .. }) if source.kind() == io::ErrorKind::NotFound => {
            127.into()
        }
        Some(pmu_host::Error::Start { .. }) => 126.into(),
        _ => ExitCode::FAILURE,
    }
}

/// Ctrl-C may be the way to end a run or to give it up, so after it both results are kept.
pub(super) fn commit(output: &Output) -> io::Result<()> {
    if !pmu_host::internal::was_interrupted() {
        return output.commit();
    }
    if output.commit_and_keep()? {
        let name = &output.name;
        note(format_args!("the run was interrupted, so the earlier {name} is kept as {name}.old"));
    }
    Ok(())
}
