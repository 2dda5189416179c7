//! Why a guest cannot run.

use std::io;
use std::path::PathBuf;

const HOW_TO_INSTALL: &str = "install a dynamically linked QEMU from 7.2 to 11.1, such as Debian's \
                      qemu-system-x86, or name one in PMU_QEMU_SYSTEM";

pub(super) type Source = Box<dyn std::error::Error + Send + Sync>;

/// Why a guest could not run.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum GuestError {
    /// The kernel, its RAM disk, a disk or the firmware is not a file that can be read.
    #[error("cannot read {path:?}")]
    Unreadable {
        /// The file.
        path: PathBuf,
        /// Why not.
        source: io::Error,
    },
    /// The file is in no format that the firmware boots, and what it should be.
    #[error("{0:?} is no kernel: {1}")]
    NoKernel(PathBuf, &'static str),
    /// The file cannot be booted as a disk, and why not.
    #[error("{0:?} does not boot as a disk: {1}")]
    NoDisk(PathBuf, &'static str),
    /// There is no kernel, no disk, and no argument that could name one.
    #[error("there is nothing to boot; give --kernel or --disk")]
    NothingToBoot,
    /// OVMF is in none of its usual places.
    #[error("--uefi needs OVMF; install Debian's ovmf or its like, or name OVMF.fd in PMU_OVMF")]
    NoOvmf,
    /// One of QEMU's options, and why it cannot be used.
    #[error("QEMU's -{0} cannot be used: {1}")]
    Option(String, &'static str),
    /// The machine could have so many CPUs, and the most that the monitor has room for.
    #[error("a guest can have at most {1} CPUs, and this one could have {0}")]
    TooManyCpus(usize, u32),
    /// There is no such program.
    #[error("{0:?} was not found; {HOW_TO_INSTALL}")]
    NoQemu(PathBuf),
    /// The program is a static build, has no plugin support, or is no QEMU. It may have said why.
    #[error("{0:?} cannot load our plugin{1}; {HOW_TO_INSTALL}")]
    NoPlugin(PathBuf, String),
    /// The processor of a CPU has no PMU to give.
    #[error("CPU {cpu} cannot have a PMU")]
    Pmu {
        /// The CPU's number.
        cpu: usize,
        /// Why not.
        source: Source,
    },
    /// The virtual PMU has failed.
    #[error(transparent)]
    VirtualPmu(Source),
    /// The guest is in a state from which the monitor cannot go on.
    #[error("the guest cannot go on at {ip:#x}: {why}")]
    Stuck {
        /// Where it is.
        ip: u64,
        /// What has happened.
        why: String,
    },
    /// The script of accesses could not be written.
    #[error("cannot write the script of accesses")]
    Script(#[source] io::Error),
    /// QEMU could not be started, or stopped answering.
    #[error("cannot run QEMU")]
    Io(#[from] io::Error),
}
