//! What a recording knows of a mapped file besides its path. It shows whether the file that is at
//! that path today is the one that ran.

use std::path::Path;
use std::time::SystemTime;

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Identity {
    /// The id in the mapping's own record. Most recordings have a table of ids instead.
    pub(crate) build_id: Option<Vec<u8>>,
    /// Our own recordings have these for a file with no build id.
    pub(crate) checksums: Option<Checksums>,
    /// The recordings of Linux's perf have this.
    pub(crate) inode: Option<Inode>,
    /// When the recording was last written.
    pub(crate) recorded: Option<SystemTime>,
}

/// Checksums of an ELF file that `strip` and `objcopy` do not change. One is 0 if the file lacks
/// that part.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Checksums {
    pub(crate) code: u64,
    /// The checksum of the names and addresses of its functions.
    pub(crate) symbols: u64,
}

/// As a `PERF_RECORD_MMAP2` has it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Inode {
    pub(crate) major: u32,
    pub(crate) minor: u32,
    pub(crate) number: u64,
    pub(crate) generation: u64,
}

impl Checksums {
    /// A stripped file has only the code, and a file of debugging information only the symbols.
    pub(crate) fn agree_with(self, other: Self) -> bool {
        let parts = [(self.code, other.code), (self.symbols, other.symbols)];
        let mut shared =
            parts.into_iter().filter(|&(one, other)| one != 0 && other != 0).peekable();
        shared.peek().is_some() && shared.all(|(one, other)| one == other)
    }
}

impl Identity {
    /// Whether it has a value that follows from the file's contents.
    pub(crate) fn is_conclusive(&self) -> bool {
        self.build_id.is_some() || self.checksums.is_some()
    }

    /// Whether the file system shows that the file at `path` was written after the recording, or is
    /// another file on the same device.
    pub(crate) fn was_replaced(&self, path: &Path) -> bool {
        let Ok(file) = path.metadata() else { return false };
        let is_newer =
            self.recorded.is_some_and(|recorded| file.modified().is_ok_and(|it| it > recorded));
        let is_another = cfg_select! {
            target_os = "linux" => {
                self.inode.is_some_and(|inode| {
                    use std::os::unix::fs::MetadataExt;
                    file.dev() == libc::makedev(inode.major, inode.minor) && file.ino() != inode.number
                })
            }
            _ => { false }
        };
        is_newer || is_another
    }
}
