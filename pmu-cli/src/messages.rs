//! What the user is told on standard error, where that is a terminal too.

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
pub(crate) use pmu_trace::internal::printable;
use std::fmt::Display;
use std::io::{self, Write};
use std::path::Path;

/// Tells the user something.
pub(crate) fn note(message: impl Display) {
    say(format_args!("pmu: {message}"));
}

/// Unlike `eprintln!`, it does not panic if nobody is listening, and passes no control character
/// on to a terminal.
pub(crate) fn say(message: impl Display) {
    let lines: String = message.to_string().lines().map(|line| printable(line) + "\n").collect();
    _ = io::stderr().write_all(lines.as_bytes());
}

/// What to call a file, which with `-` is standard input.
pub(crate) fn name_of(path: &Path) -> String {
    if path == "-" { "standard input".into() } else { printable(&path.to_string_lossy()) }
}

/// Shows on a terminal how many bytes have been read, and goes when it is dropped.
pub(crate) fn progress_bar(length: Option<u64>) -> ProgressBar {
    let (bar, template) = match length {
        Some(length) => (ProgressBar::new(length), "{wide_bar} {bytes}/{total_bytes}, {eta} left"),
        None => (ProgressBar::no_length(), "{spinner} {bytes}, {bytes_per_sec}"),
    };
    let style = ProgressStyle::with_template(template).expect("the template is valid");
    bar.with_style(style).with_finish(ProgressFinish::AndClear)
}
