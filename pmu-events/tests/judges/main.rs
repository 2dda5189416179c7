//! Outside judges: Intel's event files and CPUID dumps in `../shared`, and libpfm4.
//!
//! Run them with `cargo test -p pmu-events --test judges -- --ignored --nocapture`.

mod builtins;
mod files;
mod intel;
mod libpfm4;
mod libpfm4_differences;
mod misses;
mod precise;
mod signals;
