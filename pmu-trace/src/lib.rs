//! What comes after a recording: perf.data files, symbols, reports and other tools' formats.
//!
//! A [`Recording`] is a [`Description`] and a stream of [`Record`]s, which come from the driver or
//! from a file that [`open`] reads. Give them to:
//!
//! - a [`perf_data::Writer`], for perf and the tools that read its files;
//! - a [`Profile`], for a table of functions in three lines;
//! - a [`Symbolizer`], which names addresses, and then to the tables of [`report`] or the formats
//!   of [`export`].

mod branch;
mod data_source;
mod description;
mod driver;
pub mod export;
mod input;
pub mod log;
mod open;
pub mod perf_data;
pub mod perfetto;
mod profile;
pub mod pt;
mod record;
mod recording;
pub mod report;
mod sample;
mod symbols;
mod text;
mod trace;

pub use branch::{Branch, BranchFilter};
pub use data_source::DataSource;
pub use description::{Counted, Description, EventInfo, Fields, Panic};
pub use open::open;
pub use profile::{Profile, Row};
pub use record::{Mapping, Record, Thread, What};
pub use recording::{ReadError, Recording};
pub use sample::Sample;
pub use symbols::{Frame, Location, Symbolizer, WrongElf};
pub use text::printable;
pub use trace::{Clock, CodeBytes, CodeVersion, TraceChunk, TraceInfo, TracePlace};
