//! Calls and returns: from executed blocks to a stack of functions.
//!
//! Decoding gives [`Transfers`], on any number of threads. [`Calls`] takes them in order, keeps the
//! stack, and tells an [`CallObserver`]: a [`CallTree`] or a [`CallTimeline`].

mod describe;
mod names;
mod observer;
mod pace;
mod path;
mod selection;
mod stack;
mod timeline;
mod transfers;
mod tree;

pub use describe::Describer;
pub use names::Names;
pub use observer::{CallObserver, Pause};
pub use pace::Pace;
pub use path::CallPath;
pub use selection::{CallFilter, FunctionNames, Selection, ShownInstructions, Trigger};
pub use stack::Calls;
pub use timeline::CallTimeline;
pub use transfers::Transfers;
pub use tree::CallTree;

use super::{Layout, Options, Stream, Tally, TraceFile, decode_pieces};
use crate::error::ReadError;
use std::cell::Cell;
use std::num::NonZero;

/// Decodes a stream into the functions that it enters and leaves, and gives its totals.
///
/// Real code does not pair its calls and returns. A jump into another function counts as a call that
/// shares its caller's return. A return or a jump to a function lower on the stack, as `longjmp` and
/// exceptions make, leaves all above it. An interrupt or a signal counts as a call. A switch of coroutines leaves
/// the one stack, and enters the other again from its root.
///
/// ```
/// use pmu_trace::pt::{CallObserver, Program, TraceFile, follow_calls};
/// use std::{io, sync::Arc};
///
/// struct Entries(Vec<String>);
///
/// impl CallObserver for Entries {
///     fn enter(&mut self, at: u64, function: &Arc<str>) -> io::Result<()> {
///         self.0.push(format!("{function} after {at}"));
///         Ok(())
///     }
/// }
///
/// # let directory = pmu_trace::internal::example()?;
/// # let path = directory.path().join("perf.data");
/// let (file, mut entries) = (TraceFile::open(&path)?, Entries(Vec::new()));
/// for stream in file.streams() {
///     let layout = Program::default().layout(&file, stream, &file.options())?;
///     follow_calls(&file, stream, &layout, &file.options(), &mut entries)?;
/// }
/// assert_eq!(entries.0, ["0x1000 after 0", "0x1008 after 2"]);
/// # Ok::<(), pmu_trace::ReadError>(())
/// ```
pub fn follow_calls(
    file: &TraceFile,
    stream: Stream,
    layout: &Layout,
    options: &Options,
    observer: &mut impl CallObserver,
) -> Result<Tally, ReadError> {
    let (mut names, mut tally) = (Names::default(), Tally::default());
    let mut calls = Calls::new(layout, &mut names, observer);
    let (is_done, empty) = (Cell::new(false), Transfers::default());
    let pieces = file.pieces(stream, 1 << 20).take_while(|_| !is_done.get());
    decode_pieces(
        layout.image(),
        &layout.with_filters(options),
        NonZero::<usize>::MIN,
        pieces,
        &empty,
        |part| {
            tally.append(part.tally());
            Ok(calls.add(&part).map(|()| is_done.set(calls.is_done()))?)
        },
    )?;
    calls.finish()?;
    Ok(tally)
}
