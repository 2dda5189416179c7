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
//! [`pt`] decodes the Intel PT or the BTS in a file.
//!
//! A type with the name of one of the driver's, such as [`Sample`] or [`BranchEntry`], is the same
//! thing as a file keeps it: owned, and in the terms of Linux's perf.
//!
//! All but the types of the records is behind the default feature `files`. A crate that only produces
//! records can turn it off, and then builds no compressor, symbolizer or decoder. The feature `symbols`
//! brings back only [`Symbolizer`] and [`Profile`].

#![forbid(unsafe_code)]
#![cfg_attr(
    not(feature = "files"),
    allow(dead_code, unreachable_pub, unused_imports, reason = "some parts are only for files")
)]

mod branch;
mod data_source;
mod description;
mod driver;
/// It is public for `pmu-host`, and is not promised.
#[doc(hidden)]
pub mod function_pattern;
mod identity;
mod record;
mod sample;
mod trace;

pub use branch::{BranchEntry, BranchFilter};
pub use data_source::DataSource;
pub use description::{Description, EventCount, EventInfo, Fields, Panic};
pub use record::{Mapping, Record, Thread, What};
pub use sample::{ExtendedRegisters, GroupCount, Sample};
pub use trace::{
    CodeBytes, CodeVersion, KernelPatch, TimeBase, TraceChunk, TraceFormat, TraceInfo, TracePlace,
};

#[cfg(feature = "files")]
mod baseline;
#[cfg(feature = "symbols")]
mod build_id;
#[cfg(feature = "symbols")]
mod error;
#[cfg(feature = "files")]
pub mod export;
#[cfg(feature = "files")]
mod format_reader;
#[cfg(feature = "files")]
mod input;
#[cfg(feature = "files")]
#[doc(hidden)]
pub mod internal;
#[cfg(feature = "files")]
mod log;
#[cfg(feature = "files")]
pub mod perf_data;
#[cfg(feature = "files")]
mod perfetto;
#[cfg(feature = "symbols")]
mod profile;
#[cfg(feature = "files")]
pub mod pt;
#[cfg(feature = "files")]
mod read_options;
#[cfg(feature = "files")]
mod recording;
#[cfg(feature = "files")]
mod report;
#[cfg(feature = "symbols")]
mod symbols;
#[cfg(feature = "symbols")]
mod text;

#[cfg(feature = "files")]
pub use {error::ReadError, read_options::ReadOptions, recording::Recording};
#[cfg(feature = "symbols")]
pub use {
    error::WrongElf,
    profile::{Profile, ProfileRow},
    symbols::{Frame, Location, NameProblem, Symbolizer},
};
