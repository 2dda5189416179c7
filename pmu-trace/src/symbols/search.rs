//! Finds the file that a recording means, and the debugging information that goes with it.

use super::elf::Elf;
use super::problem::NameProblem;
use crate::build_id::hex;
use crate::identity::Identity;
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

const DEBUG_FILES: &str = "/usr/lib/debug";

#[derive(Default)]
pub(super) struct Search {
    /// The directory that stands for `/`.
    pub(super) root: Option<PathBuf>,
}

/// A directory that is to stand for `/`, if it can be read.
pub(crate) fn root(directory: &Path) -> io::Result<PathBuf> {
    directory.read_dir()?;
    std::path::absolute(directory)
}

/// `.build-id/ab/cdef`, below a directory.
fn by_id(directory: &Path, id: &[u8]) -> PathBuf {
    let (first, rest) = id.split_at(id.len().min(1));
    directory.join(".build-id").join(hex(first)).join(hex(rest))
}

impl Search {
    pub(super) fn rooted(&self, path: impl AsRef<Path>) -> PathBuf {
        let path = path.as_ref();
        let inside = |root: &PathBuf| root.join(path.strip_prefix("/").unwrap_or(path));
        self.root.as_ref().map_or_else(|| path.into(), inside)
    }

    /// The file at a recorded path, unless something shows that it is not the one that ran.
    pub(super) fn at_path(&self, path: &Path, recorded: &Identity) -> Result<Elf, NameProblem> {
        // A name such as `[vdso]` is no path.
        let elf = path.has_root().then(|| Elf::open(&self.rooted(path)).ok()).flatten();
        let elf = elf.ok_or(NameProblem::Missing)?;
        match elf.is(recorded) {
            Some(false) if recorded.checksums.is_none() => Err(NameProblem::OtherBuildId),
            Some(false) => Err(NameProblem::Changed),
            // The files below another root are copies, with times and inodes of their own.
            None if self.root.is_none() && recorded.was_replaced(path) => Err(NameProblem::Changed),
            _ => Ok(elf),
        }
    }

    /// Where `perf record` keeps copies of what it has recorded.
    pub(super) fn cached(&self, id: &[u8], name: &str) -> Option<PathBuf> {
        let cache = match &self.root {
            Some(root) => root.join(".debug"),
            None => std::env::home_dir()?.join(".debug"),
        };
        Some(by_id(&cache, id).join(name))
    }

    /// A copy of a file that has gone or changed.
    pub(super) fn copy_of(&self, id: &[u8]) -> Option<Elf> {
        let copies = ["elf", "vdso"].into_iter().filter_map(|name| self.cached(id, name));
        first(copies, |elf| elf.has_id(id))
    }

    /// The same, or failing that its debugging information.
    pub(super) fn symbols_of(&self, id: &[u8]) -> Option<Elf> {
        self.copy_of(id).or_else(|| first(self.debug_files_by_id(id), |elf| elf.has_id(id)))
    }

    fn debug_files_by_id(&self, id: &[u8]) -> impl Iterator<Item = PathBuf> {
        let installed = by_id(&self.rooted(DEBUG_FILES), id).with_extension("debug");
        std::iter::once(installed).chain(self.cached(id, "debug"))
    }

    /// The file that has the debugging information which was stripped from one that ran at `path`.
    pub(super) fn debug_file(&self, elf: &Elf, path: &Path) -> Option<Elf> {
        let by_id = elf.build_id.iter().flat_map(|id| self.debug_files_by_id(id));
        let beside = elf.path.parent()?;
        let installed =
            path.parent()?.strip_prefix("/").map(|it| self.rooted(DEBUG_FILES).join(it));
        let directories = [beside.into(), beside.join(".debug")].into_iter().chain(installed);
        let by_link = directories.filter_map(|it| Some(it.join(&elf.debug_link.as_ref()?.0)));
        first(by_id.chain(by_link), |debug| match (&elf.build_id, &elf.debug_link) {
            _ if debug.path == elf.path => false,
            (Some(id), _) => debug.has_id(id),
            (None, link) => link.as_ref().is_some_and(|it| checksum(&debug.path) == Some(it.1)),
        })
    }

    pub(super) fn supplement(&self, debug: &Elf) -> Option<Elf> {
        let (name, id) = debug.supplement.as_ref()?;
        let named = [self.rooted(name), debug.path.parent()?.join(name)];
        first(named.into_iter().chain(self.debug_files_by_id(id)), |elf| elf.has_id(id))
    }
}

fn checksum(path: &Path) -> Option<u32> {
    let mut file = flate2::CrcReader::new(File::open(path).ok()?);
    io::copy(&mut file, &mut io::sink()).ok().map(|_| file.crc().sum())
}

fn first(paths: impl Iterator<Item = PathBuf>, fits: impl Fn(&Elf) -> bool) -> Option<Elf> {
    paths.filter_map(|path| Elf::open(&path).ok()).find(fits)
}
