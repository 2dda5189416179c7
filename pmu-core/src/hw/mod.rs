//! The processor as the driver sees it: instructions, registers, counters and pinned memory.

pub(crate) mod counter;
pub(crate) mod hardware;
pub(crate) mod memory;
pub(crate) mod msr;
pub(crate) mod probe;
