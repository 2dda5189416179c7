//! Putting a file in another's place, at once or not at all.

use super::Permissions;
use crate::signals;
use std::fs::{self, File};
use std::io::{self, Seek};
use std::path::{Path, PathBuf};
use tempfile::{Builder, TempPath};

/// A path, and then the target of each symbolic link in turn, whether or not the last exists.
pub(super) fn links(path: &Path) -> io::Result<impl Iterator<Item = PathBuf>> {
    let target = |link: &PathBuf| Some(directory_of(link).join(fs::read_link(link).ok()?));
    // Linux gives up after 40 links.
    Ok(std::iter::successors(Some(std::path::absolute(path)?), target).take(41))
}

fn directory_of(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}

/// A file with no name, so a program that is being measured does not see it, and it vanishes if
/// this process is killed.
#[cfg_attr(
    not(target_os = "linux"),
    expect(unused_variables, reason = "tempfile makes it private")
)]
pub(super) fn draft_beside(path: &Path, permissions: Permissions) -> io::Result<File> {
    #[cfg(target_os = "linux")]
    {
        use rustix::fs::{Mode, OFlags, open};
        use rustix::io::Errno;
        let flags = OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC;
        match open(directory_of(path), flags, Mode::from_raw_mode(permissions.mode())) {
            // This file system or this kernel has no such files.
            Err(Errno::OPNOTSUPP | Errno::ISDIR) => {}
            opened => return Ok(opened?.into()),
        }
    }
    // Its errors would name a file that the user has never heard of.
    signals::defer(|| tempfile::tempfile_in(directory_of(path))).map_err(|it| it.kind().into())
}

/// Moves the earlier file to `keep_as`, if there are both, and says whether it did.
pub(super) fn replace(
    path: &Path,
    draft: &File,
    keep_as: Option<&Path>,
    permissions: Permissions,
) -> io::Result<bool> {
    draft.sync_all()?;
    signals::defer(|| {
        let new = with_name(draft, directory_of(path), permissions)?;
        let earlier = path.metadata().ok();
        // Some file systems have no permissions to set.
        _ = permissions.apply(&new, earlier.as_ref());
        let keep_as = if earlier.is_some_and(|it| it.len() > 0) { keep_as } else { None };
        keep_as.iter().try_for_each(|old| fs::rename(path, old))?;
        new.persist(path).map_err(|failure| {
            _ = keep_as.map(|old| fs::rename(old, path));
            failure.error
        })?;
        Ok(keep_as.is_some())
    })
}

/// The draft itself where it can be linked, since a copy needs its room twice.
fn with_name(mut draft: &File, directory: &Path, permissions: Permissions) -> io::Result<TempPath> {
    #[cfg(target_os = "linux")]
    {
        use rustix::fs::{AtFlags, CWD, linkat};
        let open = format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(draft));
        let link = |name: &Path| Ok(linkat(CWD, &open, CWD, name, AtFlags::SYMLINK_FOLLOW)?);
        if let Ok(linked) = Builder::new().make_in(directory, link) {
            return Ok(linked.into_temp_path());
        }
    }
    let mut copy = Builder::new().make_in(directory, |name| permissions.create_new(name))?;
    draft.rewind()?;
    io::copy(&mut draft, copy.as_file_mut())?;
    copy.as_file().sync_all()?;
    Ok(copy.into_temp_path())
}
