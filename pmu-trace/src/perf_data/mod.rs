//! The files of Linux's perf.
//!
//! The layout is: header, event identifiers, event attributes, records, and last the optional
//! "features". In the format for pipes, attributes and features are records too.

pub(crate) mod format;
mod read;
mod write;

pub use crate::description::{Description, EventInfo};
pub use crate::input::recognises;
pub use read::Reader;
pub use write::Writer;
