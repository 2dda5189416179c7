//! The fast source of instructions: a plugin for QEMU's user mode, and the channel from it.
//!
//! The plugin does as little as it can. For each block of code that runs, it writes one word to a
//! ring in shared memory, and on request one for each access to memory to another. Another process reads
//! the rings and runs the simulator, on another core. So nothing is lost when the program crashes,
//! is killed, or calls exec, on none of which QEMU tells a plugin.

mod channel;
mod launch;
mod message;
#[cfg(any(plugin, clippy, test))]
mod plugin;

pub use channel::{Channel, Detail, Reader};
pub use launch::{Launch, Unfit};
pub use message::{Hazard, Mark, Message, Word};

/// The plugin, as a shared library.
#[cfg(not(plugin))]
pub const PLUGIN: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/user.so"));

/// With this argument, the plugin ends QEMU with [`PROBE_STATUS`] as soon as it is loaded.
pub const PROBE_ARGUMENT: &str = "probe=on";
/// See [`PROBE_ARGUMENT`].
pub const PROBE_STATUS: i32 = 42;

/// Whether a system call with this number and fourth argument may remove or split pages.
pub const fn may_unmap(number: i64, fourth: u64) -> bool {
    const MMAP: i64 = 9;
    const MAP_FIXED: u64 = 0x10;
    match number {
        MMAP => fourth & MAP_FIXED != 0,
        // mprotect, munmap, brk, mremap, madvise, shmat and shmdt.
        10..=12 | 25 | 28 | 30 | 67 => true,
        // execve, exit, exit_group and execveat; and kill and tgkill, with which a program aborts.
        59 | 60 | 231 | 322 | 62 | 234 => true,
        _ => false,
    }
}
