//! What the reader of each format offers.

use crate::description::Description;
use crate::error::ReadError;
use crate::record::Record;

/// The reader behind a [`Recording`](crate::Recording). That documents the methods of the same names.
pub(crate) trait FormatReader: Iterator<Item = Result<Record, ReadError>> + Send {
    fn description(&self) -> &Description;

    fn keep_order(self: Box<Self>) -> Box<dyn FormatReader>;

    fn progress(&self) -> (u64, Option<u64>);
}
