//! A source of records, whatever its format.

use crate::description::Description;
use crate::record::Record;
use std::io;

/// A recording that is being read. It gives its records in the order of their times, and those
/// without a time as it finds them. An error is its last item, and comes after every whole record.
pub trait Recording: Iterator<Item = Result<Record, ReadError>> {
    /// What it says about itself. It has every event that a record has referred to so far.
    fn description(&self) -> &Description;

    /// How much of the input has been read, and how much there is if that is known.
    fn progress(&self) -> (u64, Option<u64>);
}

/// Why a recording could not be read to its end. Offsets are in the file as it is uncompressed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ReadError {
    /// The system could not read it.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// It has no bytes.
    #[error("it is empty")]
    Empty,
    /// It is something else.
    #[error("it is not a perf.data")]
    Unrecognised,
    /// It is of a kind that cannot be read, or past a limit.
    #[error("{0}")]
    Unsupported(&'static str),
    /// It ends too soon.
    #[error("it is cut short at byte {offset}")]
    Cut {
        /// Where it ends.
        offset: u64,
    },
    /// Its recorder stopped before it had completed the header.
    #[error("its recorder did not finish it")]
    Unfinished,
    /// Nothing after some place makes sense.
    #[error("it is damaged at byte {offset}: {cause}")]
    Damaged {
        /// The place.
        offset: u64,
        /// What is wrong there.
        cause: &'static str,
    },
    /// Some parts made no sense, and the others were read.
    #[error("{count} of its parts are damaged, the first at byte {offset}")]
    Skipped {
        /// How many records and optional sections.
        count: u64,
        /// The place of the first.
        offset: u64,
    },
}

impl ReadError {
    /// Whether the fault is the file's, so that the records before it are all that it has to give.
    pub const fn is_damage(&self) -> bool {
        matches!(
            self,
            Self::Cut { .. } | Self::Unfinished | Self::Damaged { .. } | Self::Skipped { .. }
        )
    }
}
