//! What comes after a recording: perf.data files, symbols and profiles.
//!
//! A recording is a [`Description`] and a stream of [`Record`]s. Give them to a
//! [`perf_data::Writer`] for perf and the tools that read its files, or to a [`Profile`] for a
//! table of functions.

mod branch;
mod data_source;
mod description;
mod driver;
pub mod perf_data;
pub mod perfetto;
mod profile;
pub mod pt;
mod record;
mod recording;
mod sample;
mod symbols;
mod trace;

pub use branch::{Branch, BranchFilter};
pub use data_source::DataSource;
pub use description::{Description, EventInfo, Fields};
pub use profile::{Profile, Row};
pub use record::{Mapping, Record, Thread, What};
pub use recording::{ReadError, Recording};
pub use sample::Sample;
pub use symbols::{Frame, Location, Symbolizer, WrongElf};
pub use trace::{Clock, CodeBytes, CodeVersion, TraceChunk, TraceInfo, TracePlace};
