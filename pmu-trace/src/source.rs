//! What the reader of each format offers.

use crate::description::Description;
use crate::error::ReadError;
use crate::record::Record;

/// The inside of a [`Recording`](crate::Recording), whose methods say what these do.
pub(crate) trait Source: Iterator<Item = Result<Record, ReadError>> + Send {
    fn description(&self) -> &Description;

    fn keep_order(self: Box<Self>) -> Box<dyn Source>;

    fn progress(&self) -> (u64, Option<u64>);
}
