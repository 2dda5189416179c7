//! Reading files as people save them, and writing them so that a failure destroys nothing.

use anyhow::{Context, Result, ensure};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use std::fs::{self, File, Permissions};
use std::io::{self, IsTerminal, Read, Seek};
use std::os::fd::AsFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use tempfile::NamedTempFile;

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
    // DOS tools end a file with Ctrl-Z.
    Ok(encoding_rs::UTF_8.decode(&bytes).0.trim_end_matches('\u{1A}').to_owned())
}

/// A file that is not text, or with `-` standard input.
pub(crate) fn open(path: &Path) -> Result<File> {
    if path != "-" {
        return Ok(File::open(path)?);
    }
    ensure!(!io::stdin().is_terminal(), "it is a terminal; pipe a recording in, or name a file");
    Ok(io::stdin().as_fd().try_clone_to_owned()?.into())
}

/// Like [`open`], but what comes through a pipe is first copied to a temporary file.
pub(crate) fn open_seekable(path: &Path) -> Result<File> {
    let mut file = open(path)?;
    if file.metadata()?.is_file() {
        return Ok(file);
    }
    let mut copy = tempfile::tempfile()?;
    io::copy(&mut file, &mut copy)?;
    copy.rewind()?;
    Ok(copy)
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

/// What to call a path that [`read_text`] takes.
pub(crate) fn name_of(path: &Path) -> String {
    if path == "-" { "standard input".into() } else { crate::printable(&path.to_string_lossy()) }
}

/// Whether two paths lead to one file that exists.
pub(crate) fn are_same(one: &Path, other: &Path) -> bool {
    let identity = |path: &Path| path.metadata().ok().map(|file| (file.dev(), file.ino()));
    identity(one).is_some_and(|one| Some(one) == identity(other))
}

/// An output file. What was there stays until the new contents are complete.
pub(crate) struct Output {
    path: PathBuf,
    /// A device or a pipe is written to, and not replaced.
    is_stream: bool,
}

impl Output {
    /// Checks that the file can be written, before any time is spent on its contents.
    pub(crate) fn new(path: &Path) -> Result<Self> {
        let check = || {
            let existing = path.metadata().ok();
            let names_directory = path.as_os_str().as_encoded_bytes().ends_with(b"/");
            ensure!(
                !names_directory && !existing.as_ref().is_some_and(|it| it.is_dir()),
                "it is a directory"
            );
            // A name such as /dev/stdout means the open file, whatever kind that is.
            let is_descriptor = ["/dev/stdout", "/dev/stderr", "/dev/fd", "/proc"]
                .iter()
                .any(|at| path.starts_with(at));
            if is_descriptor || existing.is_some_and(|it| !it.is_file()) {
                return Ok(Self { path: path.into(), is_stream: true });
            }
            // Through a link, it is the target that is replaced.
            let output = Self { path: link_target(path)?, is_stream: false };
            output.named_scratch().map_err(|error| io::Error::from(error.kind()))?;
            Ok(output)
        };
        check().with_context(|| format!("cannot write {}", path.display()))
    }

    /// A file for the contents. It has no name, so the program being measured does not see it, and
    /// it vanishes if this process is killed.
    pub(crate) fn scratch(&self) -> io::Result<File> {
        if self.is_stream { tempfile::tempfile() } else { tempfile::tempfile_in(self.directory()) }
    }

    /// Puts `contents` in place. With `keep_old`, an earlier file becomes NAME.old, as with perf.
    pub(crate) fn commit(&self, mut contents: impl Read + Seek, keep_old: bool) -> Result<()> {
        let mut write = || {
            contents.rewind()?;
            if self.is_stream {
                return io::copy(
                    &mut contents,
                    &mut File::options().append(true).open(&self.path)?,
                )
                .map(drop);
            }
            let mut new = self.named_scratch()?;
            io::copy(&mut contents, new.as_file_mut())?;
            new.as_file().sync_all()?;
            if let Ok(old) = self.path.metadata() {
                new.as_file().set_permissions(old.permissions())?;
                if keep_old && old.len() > 0 {
                    let mut name = self.path.clone().into_os_string();
                    name.push(".old");
                    fs::rename(&self.path, name)?;
                }
            }
            new.persist(&self.path).map(drop).map_err(|failure| failure.error)
        };
        write().with_context(|| format!("cannot write {}", self.path.display()))
    }

    fn named_scratch(&self) -> io::Result<NamedTempFile> {
        tempfile::Builder::new()
            .permissions(Permissions::from_mode(0o666))
            .tempfile_in(self.directory())
    }

    fn directory(&self) -> &Path {
        self.path.parent().unwrap_or(&self.path)
    }
}

/// Where a path leads, whether or not anything is there yet.
fn link_target(path: &Path) -> io::Result<PathBuf> {
    let mut path = std::path::absolute(path)?;
    // Linux gives up after as many.
    for _ in 0..40 {
        match fs::read_link(&path) {
            Ok(target) => path = path.parent().unwrap_or(&path).join(target),
            Err(_) => break,
        }
    }
    Ok(path)
}
