//! Reading files as people save them.

use anyhow::{Result, ensure};
use same_file::Handle;
use std::fs::{File, Metadata};
use std::io::{self, IsTerminal, Read};
use std::path::{Path, PathBuf};

/// A report of 512 processors has about 5 MiB.
const LARGEST_TEXT: u64 = 16 << 20;

/// The text of a file, or with `-` of standard input: UTF-8, or UTF-16 with a byte-order mark.
pub(crate) fn read_text(path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    let source: Box<dyn Read> =
        if path == "-" { Box::new(io::stdin()) } else { Box::new(File::open(path)?) };
    source.take(LARGEST_TEXT + 1).read_to_end(&mut bytes)?;
    ensure!(
        bytes.len() as u64 <= LARGEST_TEXT,
        "it is larger than the limit of {} MiB",
        LARGEST_TEXT >> 20
    );
    Ok(encoding_rs::UTF_8.decode(&bytes).0.into_owned())
}

/// A file that is not text, or with `-` standard input.
pub(crate) fn open(path: &Path) -> Result<File> {
    if path != "-" {
        return Ok(File::open(path)?);
    }
    ensure!(!io::stdin().is_terminal(), "it is a terminal; pipe a recording in, or name a file");
    Ok(Handle::stdin()?.as_file().try_clone()?)
}

/// That of a file, or with `-` of standard input.
pub(crate) fn metadata(path: &Path) -> io::Result<Metadata> {
    if path == "-" { Handle::stdin()?.as_file().metadata() } else { path.metadata() }
}

/// What tells a regular file from all others, whatever its name. `-` is standard input.
pub(crate) fn regular(path: &Path) -> Option<Handle> {
    // Opening a pipe would block until it has a writer, so the kind of file is checked first.
    if !metadata(path).ok()?.is_file() {
        return None;
    }
    if path == "-" { Handle::stdin().ok() } else { Handle::from_path(path).ok() }
}

/// Whether two names are of one regular file.
pub(crate) fn are_same(one: &Path, other: &Path) -> bool {
    regular(one).is_some_and(|one| Some(one) == regular(other))
}

/// A recording, and if that is a directory such as `perf record --threads` makes, perf's files in it.
pub(crate) fn parts_of(recording: &Path) -> Vec<PathBuf> {
    let mut parts = vec![recording.to_owned()];
    if recording == "-" {
        return parts;
    }
    let is_part = |path: &Path| {
        let is_numbered =
            path.extension().is_none_or(|it| it.as_encoded_bytes().iter().all(u8::is_ascii_digit));
        path.file_stem().is_some_and(|stem| stem == "data") && is_numbered
    };
    let entries = |directory: &Path| directory.read_dir().into_iter().flatten().flatten();
    parts.extend(entries(recording).map(|entry| entry.path()).filter(|path| is_part(path)));
    parts.extend(entries(&recording.join("kcore_dir")).map(|entry| entry.path()));
    parts
}
