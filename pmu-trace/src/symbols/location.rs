//! What is known of one address.

use super::FunctionId;
use std::fmt;
use std::path::Path;
use std::sync::Arc;

/// What is at an address. It shows as `function+0x1f`, or as the address.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Location {
    /// The function that holds it, or failing that the address, in hexadecimal.
    pub function: Arc<str>,
    /// How far into the function it is, if that is known.
    pub offset: Option<u64>,
    /// The file that was mapped there.
    pub file: Option<Arc<Path>>,
    /// The functions that were inlined there, innermost first, and last `function` itself.
    pub frames: Vec<Frame>,
    /// Which function each of the `frames` is.
    pub(crate) ids: Vec<FunctionId>,
    /// Which of the things that were mapped it is in.
    pub(crate) mapped: Option<u32>,
    /// The address for which it was linked, or failing that the one that it had.
    pub(crate) address: u64,
}

/// A function, and a place in its source.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Frame {
    /// Its demangled name.
    pub function: Arc<str>,
    /// The file and the line, which is 0 for code that belongs to no line.
    pub source: Option<(Arc<str>, u32)>,
}

impl Location {
    /// Whether `function` is more than the address.
    pub(crate) fn is_named(&self) -> bool {
        self.offset.is_some() || !self.function.starts_with("0x")
    }

    /// Which function `function` is.
    pub(crate) fn id(&self) -> FunctionId {
        *self.ids.last().expect("a location has at least one frame")
    }
}

impl Frame {
    /// The source file's last component and the line, as in `main.c:12`.
    pub fn line(&self) -> Option<String> {
        let (file, line) = self.source.as_ref()?;
        Some(format!("{}:{line}", file.rsplit('/').next().unwrap_or(file)))
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.offset {
            Some(offset) => f.pad(&format!("{}+{offset:#x}", self.function)),
            None => f.pad(&self.function),
        }
    }
}
