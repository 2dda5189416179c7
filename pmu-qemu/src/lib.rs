//! What runs inside QEMU for `pmu-host`: a plugin, and a monitor.
//!
//! This crate serves `pmu-host` alone. None of its interface is promised: any release may change it.

#![cfg(all(target_os = "linux", target_arch = "x86_64"))]
#![cfg_attr(
    not(plugin),
    allow(dead_code, reason = "outside the plugin, its half is compiled only to be checked")
)]

mod mapping;
#[cfg(any(plugin, clippy, test))]
mod qemu;
#[doc(hidden)]
pub mod system;
