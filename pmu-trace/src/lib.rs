//! What comes after a recording: perf.data files, symbols and profiles.
//!
//! A recording is a stream of [`Record`]s. Give them to a [`perf_data::Writer`] for perf and the
//! tools that read its files, or to a [`Profile`] for a table of functions.

pub mod perf_data;
mod profile;
pub mod pt;
mod record;
mod symbols;

pub use profile::{Profile, Row};
pub use record::{Mapping, Record, Sample, Thread, What};
