//! Why a guest cannot run.

use std::io;
use std::path::PathBuf;

const HOW_TO_INSTALL: &str = "install a dynamically linked QEMU 7.2 or later, such as Debian's \
                      qemu-system-x86, or name one in PMU_QEMU_SYSTEM";

/// Why a guest could not run.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum GuestError {
    /// The kernel or its RAM disk is not a file that can be read.
    #[error("cannot read {path:?}")]
    Unreadable {
        /// The file.
        path: PathBuf,
        /// Why not.
        source: io::Error,
    },
    /// The file is in no format that QEMU boots.
    #[error("{0:?} is no kernel: it is not a bzImage, a Multiboot kernel or a PVH ELF file")]
    NoKernel(PathBuf),
    /// One of QEMU's options, and why it cannot be used.
    #[error("QEMU's -{0} cannot be used: {1}")]
    Option(&'static str, &'static str),
    /// The machine could have so many CPUs.
    #[error("a guest can have only one CPU, and QEMU's arguments ask for {0}")]
    SeveralCpus(u32),
    /// There is no such program.
    #[error("{0:?} was not found; {HOW_TO_INSTALL}")]
    NoQemu(PathBuf),
    /// The program is a static build, has no plugin support, or is no QEMU.
    #[error("{0:?} cannot load our plugin; {HOW_TO_INSTALL}")]
    NoPlugin(PathBuf),
    /// The processor has no PMU to give.
    #[error(transparent)]
    Pmu(Box<dyn std::error::Error + Send + Sync>),
    /// The script of accesses could not be written.
    #[error("cannot write the script of accesses")]
    Script(#[source] io::Error),
    /// QEMU could not be started, or stopped answering.
    #[error("cannot run QEMU")]
    Io(#[from] io::Error),
}

impl GuestError {
    pub(super) fn pmu(error: impl std::error::Error + Send + Sync + 'static) -> Self {
        Self::Pmu(Box::new(error))
    }
}
