//! Real code on the simulated PMU, under Linux on x86-64.
//!
//! | To | Use |
//! |---|---|
//! | count or sample a whole program | [`Session`] |
//! | count or sample a closure in this process | [`step`], or [`step_modelled`] |
//! | run a driver's real RDMSR, WRMSR and RDPMC against the simulator | [`trap`] |
//!
//! Instructions, branches, loads and stores are exact, and a repeated string instruction counts
//! once. What Linux itself runs is not seen.
//!
//! On any other system this crate is empty.

#![cfg(all(target_os = "linux", target_arch = "x86_64"))]

mod engine;
mod guest;
mod in_process;
mod kernel;
mod launching;
mod maps;
mod needs;
mod outcome;
mod process;
mod processor;
mod ptrace;
mod qemu;
mod run_loop;
mod session;
mod signals;

pub use engine::Engine;
pub use in_process::{step, step_modelled, trap, with_handlers_in_place, xapic_page};
pub use maps::own_mappings;
pub use outcome::{Error, Job, Outcome};
pub use processor::Driver;
pub use qemu::NoQemu;
pub use session::Session;

/// What the `pmu` command needs. None of it is promised: any release may change it.
#[doc(hidden)]
pub mod internal {
    pub use crate::guest::{Guest, GuestError};
    pub use crate::launching::search_path;
    pub use crate::signals::{outlive_programs, was_interrupted};
}
