//! The software that owns the simulated CPUs and runs the driver on them.
//!
//! A program has no kernel that we can see, so [`linux`] does what its kernel would do with the PMU.
//! A guest brings its own kernel, so [`vm`] does what its hypervisor would do.

pub(crate) mod linux;
pub(crate) mod vm;
