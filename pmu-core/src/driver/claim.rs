//! Who has the LBR, which serves one user at a time.

use crate::lbr::BranchFilter;
use crate::refusal::Refusal;

#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
pub(super) enum Claim {
    Free = 0,
    /// Whoever needs the hardware to record just this.
    Filter(BranchFilter),
    Trace,
    Guest,
}

impl Claim {
    pub(super) fn by(filter: Option<BranchFilter>) -> Self {
        filter.map_or(Self::Free, Self::Filter)
    }

    /// Why an event that needs this `filter` cannot run beside it.
    pub(super) fn refuses(self, filter: Option<BranchFilter>) -> Option<Refusal> {
        match (self, filter?) {
            (Self::Filter(held), filter) if held != filter => Some(Refusal::OtherBranchFilter),
            (Self::Trace | Self::Guest, _) => Some(Refusal::TraceIsOn),
            _ => None,
        }
    }
}
