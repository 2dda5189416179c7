//! The name by which a kernel, and each sample, refers to an open event.

/// Names an open event. No two events get the same one, on any CPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct EventId(pub(crate) u64);

impl EventId {
    /// That of the samples which a timer takes.
    pub(crate) const TIMER: Self = Self(u64::MAX);
}
