//! What a recording is made of.

use std::ffi::OsString;
use std::ops::Range;
use std::path::PathBuf;

/// A thread of a process.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Thread {
    /// The process.
    pub pid: u32,
    /// The thread; for a process's first thread, the same number.
    pub tid: u32,
}

/// One thing that happened.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Record {
    /// When, in nanoseconds. It never goes back.
    pub time: u64,
    /// In which thread.
    pub thread: Thread,
    /// What it was.
    pub what: What,
}

/// The kinds of [`Record`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum What {
    /// An event overflowed.
    Sample(Sample),
    /// Samples of an event were lost.
    Lost {
        /// The event's position in the recording's list.
        event: usize,
        /// How many.
        samples: u64,
    },
    /// The process began to run the program with this name, and has nothing mapped.
    Exec(OsString),
    /// Code was mapped, over whatever was there.
    Map(Mapping),
    /// The thread was started by this one.
    Fork(Thread),
    /// The thread ended.
    Exit,
}

/// One overflow.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Sample {
    /// The event's position in the recording's list.
    pub event: usize,
    /// The number of events that it stands for.
    pub period: u64,
    /// Where it landed, if that is known.
    pub ip: Option<u64>,
    /// Whether it landed in the kernel.
    pub in_kernel: bool,
    /// The return addresses, innermost first, if the event has call stacks.
    pub stack: Vec<u64>,
}

impl Sample {
    /// A sample in user code.
    pub const fn new(event: usize, period: u64, ip: Option<u64>) -> Self {
        Self { event, period, ip, in_kernel: false, stack: Vec::new() }
    }
}

/// Executable memory.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Mapping {
    /// Its addresses.
    pub addresses: Range<u64>,
    /// The file behind it, a name such as `[vdso]`, or empty.
    pub path: PathBuf,
    /// The offset in the file of its first address.
    pub offset: u64,
}
