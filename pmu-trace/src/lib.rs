//! What comes after a recording: perf.data files, kernels' logs, symbols and other tools' formats.
//!
//! A recording is a [`Description`] and a stream of [`Record`]s, which come from the driver or from
//! a file that a [`Recording`] reads.
//!
//! | For | Give the records to |
//! |---|---|
//! | a table of functions | a [`Profile`] |
//! | the names and source lines of addresses | a [`Symbolizer`] |
//! | a flame graph, pprof or Perfetto | the types of [`export`] |
//! | perf, and the tools that read its files | a [`perf_data::Writer`] |
//!
//! [`pt`] decodes the Intel PT in a file.
//!
//! A type with the name of one of the driver's, such as [`Sample`] or [`BranchEntry`], is the same
//! thing as a file keeps it: owned, and in the terms of Linux's perf.

#![forbid(unsafe_code)]

mod branch;
mod build_id;
mod data_source;
mod description;
mod driver;
mod error;
pub mod export;
mod identity;
mod input;
#[doc(hidden)]
pub mod internal;
mod log;
pub mod perf_data;
mod perfetto;
mod profile;
pub mod pt;
mod record;
mod recording;
mod report;
mod sample;
mod source;
mod symbols;
mod text;
mod trace;

pub use branch::{BranchEntry, BranchFilter};
pub use data_source::DataSource;
pub use description::{Description, EventCount, EventInfo, Fields, Panic};
pub use error::{ReadError, WrongElf};
pub use profile::{Profile, ProfileRow};
pub use record::{Mapping, Record, Thread, What};
pub use recording::{ReadOptions, Recording};
pub use sample::Sample;
pub use symbols::{Frame, Location, NameProblem, Symbolizer};
pub use trace::{CodeBytes, CodeVersion, TimeBase, TraceChunk, TraceInfo, TracePlace};
