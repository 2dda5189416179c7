//! Finding a QEMU that can load the plugin.

use pmu_qemu::user::{PLUGIN, PROBE_ARGUMENT, PROBE_STATUS};
use std::ffi::{CStr, OsStr};
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

const PROGRAM: &str = "qemu-x86_64";
/// Names another QEMU than the one on the path.
const VARIABLE: &str = "PMU_QEMU";
const REMEDY: &str =
    "install a dynamically linked QEMU 7.2, such as Debian 12's qemu-user, or name one in PMU_QEMU";

/// Why programs cannot run under QEMU.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum NoQemu {
    /// There is none.
    #[error("{PROGRAM} was not found; {REMEDY}")]
    NotFound,
    /// It is a static build, has no plugin support, or has another version of the interface.
    #[error("{} cannot load our plugin ({reason}); {REMEDY}", path.display())]
    NoPlugin {
        /// The program.
        path: PathBuf,
        /// What it said.
        reason: String,
    },
    /// The plugin could not be put where QEMU would find it.
    #[error("cannot hand the plugin to QEMU: {0}")]
    Io(#[from] io::Error),
}

/// A file in memory, which other processes reach through this one's `/proc`. So nothing is left
/// behind, and no directory has to allow execution.
pub(super) struct SharedFile {
    pub(super) file: File,
    pub(super) path: String,
}

impl SharedFile {
    pub(super) fn new(name: &CStr) -> io::Result<Self> {
        // SAFETY: the name is a C string, and the descriptor is new and nobody else's.
        let file = match unsafe { libc::memfd_create(name.as_ptr(), libc::MFD_CLOEXEC) } {
            -1 => return Err(io::Error::last_os_error()),
            // SAFETY: as above.
            descriptor => unsafe { File::from_raw_fd(descriptor) },
        };
        Ok(Self { path: format!("/proc/{}/fd/{}", std::process::id(), file.as_raw_fd()), file })
    }
}

pub(crate) struct Qemu {
    pub(super) path: PathBuf,
    pub(super) plugin: SharedFile,
}

impl Qemu {
    pub(crate) fn find() -> Result<Self, NoQemu> {
        let name =
            std::env::var_os(VARIABLE).filter(|name| !name.is_empty()).unwrap_or(PROGRAM.into());
        let path =
            search_path(&name).and_then(|path| path.canonicalize().ok()).ok_or(NoQemu::NotFound)?;
        let mut plugin = SharedFile::new(c"pmu-plugin")?;
        plugin.file.write_all(PLUGIN)?;
        // The plugin ends QEMU before that looks at the program.
        let mut probe = Command::new(&path);
        probe.args(["-plugin", &format!("file={},{PROBE_ARGUMENT}", plugin.path), "/dev/null"]);
        let reason = match probe.env_clear().stdin(Stdio::null()).output() {
            Ok(output) if output.status.code() == Some(PROBE_STATUS) => {
                return Ok(Self { path, plugin });
            }
            Ok(output) => String::from_utf8_lossy(&output.stderr)
                .lines()
                .next()
                .map_or(output.status.to_string(), String::from),
            Err(error) => error.to_string(),
        };
        Err(NoQemu::NoPlugin { path, reason })
    }
}

/// Finds a program as a shell would.
pub(super) fn search_path(name: &OsStr) -> Option<PathBuf> {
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
