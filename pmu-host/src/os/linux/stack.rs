//! Call stacks, from the calls and returns that an engine sees. No frame pointer is needed.

use pmu_sim::Branch;
use pmu_sim::internal::Access;

/// A thread's calls that have not returned, outermost first.
#[derive(Clone, Default)]
pub(super) struct CallStack(Vec<Frame>);

#[derive(Clone, Copy)]
struct Frame {
    /// Where on the stack the return address lies.
    slot: u64,
    return_address: u64,
}

impl CallStack {
    /// Follows a branch, which is the cause of the last of `accesses`.
    ///
    /// Frames are matched by their place on the stack, and not by counting. So those that `longjmp`
    /// or an exception has skipped go at the next call or return.
    #[inline]
    pub(super) fn follow(
        &mut self,
        branch: Option<Branch>,
        following_ip: u64,
        accesses: &[Access],
    ) {
        let is_call = matches!(branch, Some(Branch::Call | Branch::IndirectCall));
        if !is_call && branch != Some(Branch::Return) {
            return;
        }
        let Some(slot) = accesses.last().map(|it| it.address()) else { return };
        while self.0.pop_if(|frame| frame.slot <= slot).is_some() {}
        if is_call {
            self.0.push(Frame { slot, return_address: following_ip });
        }
    }

    /// Innermost first.
    pub(super) fn return_addresses(&self) -> impl Iterator<Item = u64> {
        self.0.iter().rev().map(|frame| frame.return_address)
    }
}
