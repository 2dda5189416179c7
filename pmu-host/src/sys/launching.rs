//! What it takes to find a program, and to start QEMU.

use nix::sys::memfd::{MFdFlags, memfd_create};
use std::ffi::{CStr, OsStr, OsString};
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

/// A file in memory, which other processes reach through this one's `/proc`. So nothing is left
/// behind, and no directory has to allow execution.
pub(crate) struct SharedFile {
    pub(crate) file: File,
    pub(crate) path: String,
}

impl SharedFile {
    pub(crate) fn new(name: &CStr, contents: &[u8]) -> io::Result<Self> {
        let mut file = File::from(memfd_create(name, MFdFlags::MFD_CLOEXEC)?);
        file.write_all(contents)?;
        Ok(Self { path: format!("/proc/{}/fd/{}", std::process::id(), file.as_raw_fd()), file })
    }
}

/// The program that an environment variable names, or failing that the usual one.
pub(crate) fn program_in(variable: &str, usual: &str) -> OsString {
    std::env::var_os(variable).filter(|name| !name.is_empty()).unwrap_or(usual.into())
}

/// Finds a program as a shell would.
pub fn search_path(name: &OsStr) -> Option<PathBuf> {
    if name.as_encoded_bytes().contains(&b'/') {
        return Some(name.into());
    }
    let is_program = |path: &Path| {
        path.metadata().is_ok_and(|it| it.is_file() && it.permissions().mode() & 0o111 != 0)
    };
    let directories = std::env::var_os("PATH").unwrap_or("/bin:/usr/bin".into());
    std::env::split_paths(&directories)
        .map(|directory| directory.join(name))
        .find(|path| is_program(path))
}
