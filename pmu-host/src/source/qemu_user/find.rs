//! Finding a QEMU that can load the plugin.

use crate::sys::launching::{SharedFile, program_in, search_path};
use pmu_qemu::user::{PLUGIN, PROBE_ARGUMENT, PROBE_STATUS};
use std::io;
use std::path::PathBuf;
use std::process::{Command, Stdio};

const PROGRAM: &str = "qemu-x86_64";
/// Names another QEMU than the one on the path.
const VARIABLE: &str = "PMU_QEMU";
const HOW_TO_INSTALL: &str =
    "install a dynamically linked QEMU 7.2, such as Debian 12's qemu-user, or name one in PMU_QEMU";

/// Why programs cannot run under QEMU.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum NoQemu {
    /// There is none.
    #[error("{PROGRAM} was not found; {HOW_TO_INSTALL}")]
    NotFound,
    /// It is a static build, has no plugin support, or has another version of the interface.
    #[error("{} cannot load our plugin ({reason}); {HOW_TO_INSTALL}", path.display())]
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

pub(crate) struct Qemu {
    pub(crate) path: PathBuf,
    pub(super) plugin: SharedFile,
}

impl Qemu {
    pub(crate) fn find() -> Result<Self, NoQemu> {
        let name = program_in(VARIABLE, PROGRAM);
        let path =
            search_path(&name).and_then(|path| path.canonicalize().ok()).ok_or(NoQemu::NotFound)?;
        let plugin = SharedFile::new(c"pmu-plugin", PLUGIN)?;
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
