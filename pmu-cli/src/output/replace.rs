//! Putting a file in another's place, at once or not at all.

use crate::signals;
use std::fs::{self, File};
use std::io::{self, Seek};
use std::path::{Path, PathBuf};
use tempfile::{Builder, TempPath};

/// Where a path leads, whether or not anything is there yet.
pub(super) fn link_target(path: &Path) -> io::Result<PathBuf> {
    let mut path = std::path::absolute(path)?;
    // Linux gives up after as many.
    for _ in 0..40 {
        let Ok(target) = fs::read_link(&path) else { break };
        path = directory_of(&path).join(target);
    }
    Ok(path)
}

fn directory_of(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}

/// A file with no name, so a program that is being measured does not see it, and it vanishes if
/// this process is killed.
pub(super) fn draft_beside(path: &Path) -> io::Result<File> {
    #[cfg(target_os = "linux")]
    {
        use rustix::fs::{Mode, OFlags, open};
        use rustix::io::Errno;
        let flags = OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC;
        match open(directory_of(path), flags, Mode::from_raw_mode(0o666)) {
            // This file system or this kernel has no such files.
            Err(Errno::OPNOTSUPP | Errno::ISDIR) => {}
            opened => return Ok(opened?.into()),
        }
    }
    // Its errors would name a file that the user has never heard of.
    signals::defer(|| tempfile::tempfile_in(directory_of(path))).map_err(|it| it.kind().into())
}

/// Moves the earlier file to `keep_as`, if there are both, and says whether it did.
pub(super) fn replace(path: &Path, draft: &File, keep_as: Option<&Path>) -> io::Result<bool> {
    draft.sync_all()?;
    signals::defer(|| {
        let new = with_name(draft, directory_of(path))?;
        let earlier = path.metadata().ok();
        if let Some(earlier) = &earlier {
            // Some file systems have no permissions to set.
            _ = fs::set_permissions(&new, earlier.permissions());
        }
        let keep_as = keep_as.filter(|_| earlier.is_some_and(|it| it.len() > 0));
        keep_as.iter().try_for_each(|old| fs::rename(path, old))?;
        new.persist(path).map_err(|failure| {
            _ = keep_as.map(|old| fs::rename(old, path));
            failure.error
        })?;
        Ok(keep_as.is_some())
    })
}

/// The draft itself where it can be linked, since a copy needs its room twice.
fn with_name(mut draft: &File, directory: &Path) -> io::Result<TempPath> {
    #[cfg(target_os = "linux")]
    {
        use rustix::fs::{AtFlags, CWD, linkat};
        let open = format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(draft));
        let link = |name: &Path| Ok(linkat(CWD, &open, CWD, name, AtFlags::SYMLINK_FOLLOW)?);
        if let Ok(linked) = Builder::new().make_in(directory, link) {
            return Ok(linked.into_temp_path());
        }
    }
    let mut copy = Builder::new().make_in(directory, |name| File::create_new(name))?;
    draft.rewind()?;
    io::copy(&mut draft, copy.as_file_mut())?;
    copy.as_file().sync_all()?;
    Ok(copy.into_temp_path())
}
