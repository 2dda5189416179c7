//! What runs inside QEMU for `pmu-host`: a plugin for programs, and a plugin and a monitor for whole
//! machines.
//!
//! This crate serves `pmu-host` alone. None of its interface is promised: any release may change it.

#![cfg(all(target_os = "linux", target_arch = "x86_64"))]
#![cfg_attr(
    not(plugin),
    allow(dead_code, reason = "outside the plugins, their halves are compiled only to be checked")
)]

mod mapping;
#[cfg(any(plugin, clippy, test))]
mod qemu;
#[cfg(not(plugin = "user"))]
#[doc(hidden)]
pub mod system;
#[cfg(not(plugin = "system"))]
#[doc(hidden)]
pub mod user;
