//! Call stacks, from the calls and returns that an engine sees. No frame pointer is needed.

use pmu_core::Interrupted;
use pmu_sim::{Access, Branch};
use std::cell::RefCell;

/// A thread's calls that have not returned, outermost first.
#[derive(Clone, Default)]
pub(crate) struct CallStack(Vec<Frame>);

#[derive(Clone, Copy)]
struct Frame {
    /// Where on the stack the return address lies.
    slot: u64,
    return_address: u64,
}

thread_local! {
    /// The stack of the code that the simulator may interrupt.
    static INTERRUPTIBLE: RefCell<CallStack> = RefCell::default();
}

impl CallStack {
    /// Follows a branch, which is the cause of the last of `accesses`.
    ///
    /// Frames are matched by their place on the stack, and not by counting. So those that `longjmp`
    /// or an exception has skipped go at the next call or return.
    #[inline]
    pub(crate) fn follow(
        &mut self,
        branch: Option<Branch>,
        following_ip: u64,
        accesses: &[Access],
    ) {
        let is_call = matches!(branch, Some(Branch::Call | Branch::IndirectCall));
        let Some(slot) = accesses
            .last()
            .filter(|_| is_call || branch == Some(Branch::Return))
            .map(|it| it.address())
        else {
            return;
        };
        while self.0.pop_if(|frame| frame.slot <= slot).is_some() {}
        if is_call {
            self.0.push(Frame { slot, return_address: following_ip });
        }
    }

    /// Lets [`unwind`] see this stack while `interruptible` runs.
    pub(crate) fn lend<R>(&mut self, interruptible: impl FnOnce() -> R) -> R {
        INTERRUPTIBLE.with_borrow_mut(|lent| std::mem::swap(lent, self));
        let result = interruptible();
        INTERRUPTIBLE.with_borrow_mut(|lent| std::mem::swap(lent, self));
        result
    }
}

/// The driver's unwinder.
pub(crate) fn unwind(_: &Interrupted, wants: &mut dyn FnMut(u64) -> bool) {
    INTERRUPTIBLE
        .with_borrow(|stack| stack.0.iter().rev().all(|frame| wants(frame.return_address)));
}
