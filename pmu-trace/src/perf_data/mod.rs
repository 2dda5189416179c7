//! The files of Linux's perf. A [`Writer`] writes them, and a [`Recording`](crate::Recording) reads
//! them.

// The layout is: header, event identifiers, event attributes, records, and last the optional
// "features". In the format for pipes, attributes and features are records too.

pub(crate) mod format;
mod read;
mod write;

pub(crate) use read::Reader;
pub use write::Writer;
