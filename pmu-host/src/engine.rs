//! The choice of how a program's instructions are found.

/// A way of running a program. Both need nothing installed, and give the same counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Engine {
    pub(crate) translates: bool,
}

impl Engine {
    /// Translates the program's code into code that logs what it runs, at about a billion instructions a second.
    pub fn translate() -> Self {
        Self { translates: true }
    }

    /// Single steps, at about a hundred thousand instructions a second. It is what the translator is checked
    /// against.
    #[doc(alias = "ptrace")]
    pub fn step() -> Self {
        Self { translates: false }
    }

    /// `translate` or `step`.
    pub fn name(&self) -> &'static str {
        if self.translates { "translate" } else { "step" }
    }
}
