//! Errors that name the file, the event and the field.

use std::path::{Path, PathBuf};

/// Why events could not be read, found or written as Rust.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message says what its variant and fields mean")]
pub enum Error {
    #[error(
        "{} is not a directory with a mapfile.csv; name the top directory of a copy of \
         https://github.com/intel/perfmon",
        .directory.display()
    )]
    NoMapfile { directory: PathBuf },
    #[error("{}: {error}", .path.display())]
    Io { path: PathBuf, error: std::io::Error },
    #[error("{}: {problem}", .path.display())]
    File { path: PathBuf, problem: String },
    #[error("{}: event {event}: {field} {problem}", .path.display())]
    Field { path: PathBuf, event: String, field: &'static str, problem: String },
    #[error(
        "unknown event `{name}`{}{}",
        suggestion(.near),
        if *.only_builtins {
            " (only built-in events were searched; set PMU_EVENTS to Intel's files for the rest)"
        } else {
            ""
        }
    )]
    UnknownEvent { name: String, near: Vec<String>, only_builtins: bool },
    #[error("none of the chosen processors has `{name}`")]
    NotOnProcessors { name: String },
    #[error(
        "unknown processor `{name}`{} (give a code name such as `skylake-sp`, or a key such as \
         `GenuineIntel-6-55-4`)",
        suggestion(.near)
    )]
    UnknownProcessor { name: String, near: Vec<String> },
    #[error("the processor's vendor is {vendor}, and these events are Intel's")]
    NotIntel { vendor: String },
    #[error("no processor is chosen; name those that the code is to run on")]
    NoProcessor,
    #[error("`{first}` and `{second}` would both be the constant {constant}; leave one out")]
    SameConstant { first: String, second: String, constant: String },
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
