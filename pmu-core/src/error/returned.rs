//! An error that gives back what the call had taken.

use super::Error;
use core::fmt;

/// An [`Error`], with the memory or the trace that the call had been given.
///
/// `?` turns it into the plain error, and drops the rest.
pub struct Returned<T> {
    /// Why the call failed.
    pub error: Error,
    /// What it had been given.
    pub value: T,
}

impl<T> From<Returned<T>> for Error {
    fn from(returned: Returned<T>) -> Self {
        returned.error
    }
}

impl<T> PartialEq<Error> for Returned<T> {
    fn eq(&self, other: &Error) -> bool {
        self.error == *other
    }
}

impl<T> fmt::Display for Returned<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

/// The value is left out, since it would show every word of its memory.
impl<T> fmt::Debug for Returned<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Returned").field("error", &self.error).finish_non_exhaustive()
    }
}

impl<T> core::error::Error for Returned<T> {}
