//! Which events may be opened, which of them get counters, and moving them on and off those.

pub(super) mod admission;
pub(super) mod choice;
pub(super) mod guard;
pub(super) mod reschedule;
pub(super) mod resolve;
