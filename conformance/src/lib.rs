//! Checks that show where a processor's PMU differs from the simulator.
//!
//! A check knows no right answers. It programs registers, runs a [`Program`], and writes down what
//! it sees. [`examine`] runs each on a simulator that is built from the processor's own CPUID, then
//! on the processor, and reports where the two disagree.
//!
//! The processor is a [`Subject`]. In the example kernel `conformance` that is the real one, and in
//! tests it is [`Simulated`].

#![no_std]

extern crate alloc;

mod bench;
mod checks;
mod identity;
mod msr;
mod plan;
mod program;
mod report;
mod simulated;
mod subject;
mod text;

pub use program::Program;
pub use report::{Detail, Summary, examine};
pub use simulated::Simulated;
pub use subject::{MEMORY_BYTES, NmiHandler, Subject};
