//! What the tests and benchmarks share.

pub mod costs;
mod paging;
mod rig;
/// The tests run guests by the example's own wiring.
#[path = "../../examples/hypervisor/vcpu.rs"]
pub mod vcpu;

pub use paging::AddressSpace;
pub use rig::{
    Driver, Rig, WORKING_PRESETS, machine, with_lbr_format, with_pebs_format, with_version,
};

use pmu_core::PinnedMemory;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicU64;

/// The contents of memory that a simulator pinned.
pub fn contents(memory: &PinnedMemory) -> &'static [AtomicU64] {
    // SAFETY: no real processor follows the tables in it, and the simulator checks each address.
    unsafe { memory.words() }
}

/// The top of the workspace.
pub fn workspace() -> &'static Path {
    Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/.."))
}

/// A file of the outside data that lies beside the workspace. It panics if that is missing.
pub fn shared(path: &str) -> PathBuf {
    let path = workspace().join("../shared").join(path);
    assert!(path.exists(), "{} is missing", path.display());
    path
}
