//! Adding records up: tables like those of `perf report`, and totals.

mod column;
mod table;
mod totals;

pub use column::{Column, UnknownColumn};
pub use table::{Row, Table, View};
pub use totals::Totals;
