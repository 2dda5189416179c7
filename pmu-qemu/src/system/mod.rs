//! The part of `pmu qemu` that runs inside QEMU's system emulator.
//!
//! QEMU cannot trap CPUID or an MSR, but it emulates AMD's SVM, which can. So the [`monitor`] makes each
//! CPU its own SVM guest, from the first block of code that the CPU runs. It only enters the guest, and
//! saves the state at each exit. The *plugin* sees those exits, and tells the *host*, the process with
//! the simulator, which handles them. While the PMU observes a CPU, the plugin also reports each block
//! of code that the CPU runs.

mod link;
pub mod monitor;
#[cfg(any(plugin, clippy, test))]
mod plugin;
mod wire;

pub use link::Reader;
pub use wire::{Allowance, Definition, Message, Question, Reply, Watch, Word};

/// The environment variable that gives the plugin the version of QEMU's interface to ask for.
pub const VERSION_VARIABLE: &str = "PMU_PLUGIN_VERSION";

/// The plugin, as a shared library. Its arguments are `socket=DESCRIPTOR` and `link=FILE`, the two
/// that its [`Reader`] has.
#[cfg(not(plugin))]
pub const PLUGIN: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/system.so"));
