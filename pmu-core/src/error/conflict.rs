//! The error for events that cannot all run.

use crate::event::Label;
use core::fmt;

/// How many rivals a [`Conflict`] names. More would make every `Result` of the driver large.
const NAMED_RIVALS: usize = 6;

/// Events that cannot all run: together they need more counters, or extra registers, than they
/// can use. Without any one of the rivals, the refused event would fit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Conflict {
    refused: Label,
    named_rivals: [Label; NAMED_RIVALS],
    rivals: u8,
    over_extra_register: bool,
}

impl Conflict {
    pub(crate) const fn new(refused: Label, over_extra_register: bool) -> Self {
        Self { refused, named_rivals: [refused; _], rivals: 0, over_extra_register }
    }

    pub(crate) fn add_rival(&mut self, rival: Label) {
        if let Some(next) = self.named_rivals.get_mut(usize::from(self.rivals)) {
            *next = rival;
        }
        self.rivals = self.rivals.saturating_add(1);
    }

    /// The event that did not fit.
    pub const fn refused(&self) -> Label {
        self.refused
    }

    /// The first few of the events that hold what it needs.
    pub fn rivals(&self) -> impl Iterator<Item = Label> {
        self.named_rivals.into_iter().take(self.rivals.into())
    }
}

impl fmt::Display for Conflict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let what = if self.over_extra_register { "extra register" } else { "counter" };
        write!(f, "cannot open {}: every {what} that it can use is needed by ", self.refused)?;
        let mut separator = "";
        for rival in self.rivals() {
            write!(f, "{}{rival}", core::mem::replace(&mut separator, ", "))?;
        }
        if let unnamed @ 1.. = usize::from(self.rivals).saturating_sub(NAMED_RIVALS) {
            write!(f, " and {unnamed} more")?;
        }
        f.write_str("; leave one out, or let them take turns, unpinned and in separate groups")
    }
}
