//! Errors that name the file, the event and the field.

use std::path::{Path, PathBuf};

/// Why events could not be read, found or written as Rust.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The directory is no copy of Intel's files.
    #[error(
        "{} is not a directory with a mapfile.csv; name the top directory of a copy of \
         https://github.com/intel/perfmon",
        .directory.display()
    )]
    #[non_exhaustive]
    NoMapfile {
        /// The directory.
        directory: PathBuf,
    },
    /// A file could not be read or written.
    #[error("{}: {error}", .path.display())]
    #[non_exhaustive]
    Io {
        /// The file.
        path: PathBuf,
        /// Why not.
        error: std::io::Error,
    },
    /// A file makes no sense as a whole, or is past a limit.
    #[error("{}: {problem}", .path.display())]
    #[non_exhaustive]
    File {
        /// The file.
        path: PathBuf,
        /// What is wrong.
        problem: String,
    },
    /// One field of one event makes no sense.
    #[error("{}: event {event}: {field} {problem}", .path.display())]
    #[non_exhaustive]
    Field {
        /// The file.
        path: PathBuf,
        /// Its name, or failing that its number.
        event: String,
        /// Intel's name for the field.
        field: &'static str,
        /// What is wrong.
        problem: String,
    },
    /// No event has the name.
    #[error(
        "unknown event `{name}`{}{}",
        suggestion(.near),
        if *.only_builtins {
            " (only built-in events were searched; set PMU_EVENTS to Intel's files for the rest)"
        } else {
            ""
        }
    )]
    #[non_exhaustive]
    UnknownEvent {
        /// The name that was given.
        name: String,
        /// Known names that are near it, nearest first.
        near: Vec<String>,
        /// Whether none of Intel's files was searched.
        only_builtins: bool,
    },
    /// It is one of perf's generic events, and the processors lack it.
    #[error("none of the chosen processors has `{name}`")]
    #[non_exhaustive]
    NotOnProcessors {
        /// The name that was given.
        name: String,
    },
    /// No processor has the name.
    #[error(
        "unknown processor `{name}`{} (give a code name such as `skylake-sp`, or a key such as \
         `GenuineIntel-6-55-4`)",
        suggestion(.near)
    )]
    #[non_exhaustive]
    UnknownProcessor {
        /// The name that was given.
        name: String,
        /// Known names that are near it, nearest first.
        near: Vec<String>,
    },
    /// The CPUID is another vendor's.
    #[error("the processor's vendor is {vendor}, and these events are Intel's")]
    #[non_exhaustive]
    NotIntel {
        /// The vendor's name.
        vendor: String,
    },
    /// [`Tables`](crate::Tables) were given none.
    #[error("no processor is chosen; name those that the code is to run on")]
    NoProcessor,
    /// Two events have names that differ only in their punctuation.
    #[error("`{first}` and `{second}` would both be the constant {constant}; leave one out")]
    #[non_exhaustive]
    SameConstant {
        /// The one's name.
        first: String,
        /// The other's.
        second: String,
        /// What both would be called.
        constant: String,
    },
}

impl Error {
    pub(crate) fn io(path: &Path) -> impl Fn(std::io::Error) -> Self {
        move |error| Self::Io { path: path.into(), error }
    }

    pub(crate) fn file(path: &Path, problem: impl ToString) -> Self {
        Self::File { path: path.into(), problem: problem.to_string() }
    }
}

fn suggestion(near: &[String]) -> String {
    match near {
        [] => String::new(),
        [only] => format!("; did you mean {only}?"),
        [others @ .., last] => format!("; did you mean {} or {last}?", others.join(", ")),
    }
}

/// What is wrong with the value of one of perf's options. It quotes the value as it was given.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct OptionError(pub(crate) String);
