//! An event as an error names it.

use super::named::NamedEvent;
use core::fmt;

/// An event as an error names it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Label {
    pub(crate) named: Option<&'static NamedEvent>,
    pub(crate) config: u64,
}

impl fmt::Display for Label {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.named {
            Some(named) => f.write_str(named.name()),
            None => write!(f, "r{:x}", self.config),
        }
    }
}

/// A `main` that returns an error prints this, and not every encoding of the event.
impl fmt::Debug for Label {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
