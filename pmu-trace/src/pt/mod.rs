//! Intel PT in files: the decoder of `pmu-pt`, and what it needs from a recording.
//!
//! ```no_run
//! use pmu_trace::pt::{Count, Decoder, Program, TraceFile};
//!
//! let file = TraceFile::open(std::fs::File::open("perf.data")?)?;
//! let program = Program::default();
//! for stream in file.streams() {
//!     let layout = program.layout(&file, stream, &file.options())?;
//!     let mut decoder = Decoder::new(layout.image(), &file.options());
//!     let mut count = Count::default();
//!     for piece in file.pieces(stream, 1 << 20) {
//!         decoder.take(&piece?, &mut count);
//!     }
//!     decoder.finish(&mut count);
//!     println!("{stream}: {} instructions", count.instructions);
//! }
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod binary;
mod calls;
mod file;
mod layout;
mod moments;
mod pieces;
mod sideband;

pub use calls::{CallTree, Calls, Names, Observer, Path, Timeline, Transfers};
pub use file::{Stream, TraceFile};
pub use layout::{Layout, Program};
pub use pmu_pt::*;
