//! The part of `pmu qemu` that runs inside QEMU's system emulator.
//!
//! QEMU cannot trap CPUID or an MSR, but it emulates AMD's SVM, which can. So the *monitor*, an
//! option ROM, makes the running machine its own guest just before the firmware boots the kernel.
//! It only enters the guest and reports each exit. The *plugin* sees that report, and passes it
//! over a socket to the *host*, the process with the simulator. While a counter or the LBRs are on,
//! it also sends a word for each block of code that the guest runs.

mod layout;
#[cfg(any(plugin, clippy, test))]
mod plugin;
#[cfg(not(plugin))]
mod rom;
mod wire;

#[cfg(not(plugin))]
pub use rom::option_rom;
pub use wire::{Answer, Cause, CodeAddress, Inbox, Message, Reply, Stop, Watch};

/// The plugin, as a shared library. Its argument is `socket=DESCRIPTOR`.
#[cfg(not(plugin))]
pub const PLUGIN: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/system.so"));
