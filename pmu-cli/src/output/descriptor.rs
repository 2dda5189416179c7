//! Outputs such as `/dev/stderr`, which name a file that this process has open.
//!
//! To open such a name would give a second position in the file, and what is written at one would
//! overwrite what was written at the other. A socket cannot be opened by its name at all.

use std::fs::File;
use std::io;
use std::path::Path;

/// A duplicate of the descriptor that `path` names, if it names one.
#[cfg(unix)]
pub(super) fn duplicate(path: &Path) -> io::Result<Option<File>> {
    let listings = ["/dev/fd", "/proc/self/fd", "/proc/thread-self/fd"];
    let listings = listings.map(|listing| Path::new(listing).canonicalize().ok());
    let number = super::replace::links(path)?.find_map(|link| {
        let directory = link.parent()?.canonicalize().ok()?;
        if !listings.contains(&Some(directory)) || !link.exists() {
            return None;
        }
        link.file_name()?.to_str()?.parse().ok()
    });
    let Some(number) = number else { return Ok(None) };
    // SAFETY: the system has just listed the descriptor as open. Outputs are set up before any
    // thread is started, so nothing closes it during this borrow.
    let descriptor = unsafe { std::os::fd::BorrowedFd::borrow_raw(number) };
    Ok(Some(descriptor.try_clone_to_owned()?.into()))
}

#[cfg(not(unix))]
pub(super) fn duplicate(_: &Path) -> io::Result<Option<File>> {
    Ok(None)
}
