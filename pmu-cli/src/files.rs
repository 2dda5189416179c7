//! Reading files as people save them.

use anyhow::{Result, ensure};
use same_file::Handle;
use std::fs::File;
use std::io::{self, IsTerminal, Read};
use std::path::Path;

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

/// Whether `input`, which may be `-`, is the regular file `output`.
pub(crate) fn are_same(input: &Path, output: &Path) -> bool {
    // To open a pipe would be to wait for its writer.
    let handle = |path: &Path| path.is_file().then(|| Handle::from_path(path).ok()).flatten();
    let input = if input == "-" { Handle::stdin().ok() } else { handle(input) };
    input.is_some() && input == handle(output)
}
