//! The state of one traced thread.

use super::answers::Answers;
use super::call::Call;
use super::requests::{self, Resume, Stop};
use super::restart::Restarter;
use super::signals::{Postponer, TrapSignal};
use super::space::Space;
use super::stepping::Stepping;
use crate::job::{Error, Outcome};
use crate::os::linux::System;
use crate::source::translator::Detail;
use libc::{c_int, pid_t};
use pmu_trace::Thread;
use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;

/// What the threads of a run share.
pub(super) struct Run<'a, 'b> {
    pub(super) system: &'a mut System<'b>,
    pub(super) outcome: Outcome,
    /// What translated code logs, if there is to be any.
    pub(super) detail: Option<Detail>,
    /// The stops that have been reported and not dealt with.
    pub(super) stops: VecDeque<(pid_t, Stop)>,
    /// The threads that are in a restartable sequence. Only the first may run.
    pub(super) in_sections: VecDeque<pid_t>,
    /// Whether each thread is to be let go at its next stop.
    pub(super) is_ending: bool,
}

pub(super) struct Tracee {
    pub(super) thread: Thread,
    pub(super) space: Rc<RefCell<Space>>,
    pub(super) stepping: Stepping,
    pub(super) trap: TrapSignal,
    pub(super) answers: Option<Answers>,
    /// The address of the field that tells Linux which restartable sequence the thread is in.
    pub(super) rseq_pointer: Option<u64>,
    /// The system call that it is in, unless translated code has made that.
    pub(super) call: Option<Call>,
    /// Whether it has had its last stop, and so runs nothing more.
    pub(super) has_exited: bool,
    pub(super) postponer: Postponer,
    pub(super) restarter: Restarter,
    /// How it was last resumed. It is in translated code if that is `Run`.
    pub(super) last: Resume,
    /// Where the signal that is being delivered has interrupted it, and its stack pointer there.
    pub(super) interrupted: [u64; 2],
}

impl Tracee {
    pub(super) fn new(
        thread: Thread,
        space: Rc<RefCell<Space>>,
        trap: TrapSignal,
        answers: Option<Answers>,
    ) -> Self {
        let (stepping, postponer, restarter, interrupted) = Default::default();
        let (rseq_pointer, call, last) = (None, None, Resume::Step);
        Self {
            thread,
            space,
            stepping,
            trap,
            answers,
            rseq_pointer,
            call,
            has_exited: false,
            postponer,
            restarter,
            last,
            interrupted,
        }
    }

    pub(super) fn tid(&self) -> pid_t {
        self.thread.tid as pid_t
    }

    pub(super) fn is_detached(&self) -> bool {
        self.last == Resume::Detach
    }

    pub(super) fn resume(&mut self, how: Resume, signal: c_int) -> Result<(), Error> {
        self.last = how;
        let could_tell = how == Resume::Detach || signal != 0 && !self.postponer.holds(signal);
        let holds_signal =
            self.postponer.holds_on(self.tid(), could_tell).map_err(Error::Engine)?;
        // No system call may wait with a signal blocked that the program has not blocked.
        let how = if holds_signal && how == Resume::Run { Resume::Syscall } else { how };
        requests::resume(self.tid(), how, signal).map_err(Error::Engine)
    }

    /// Lets it go on as it was last told to.
    pub(super) fn resume_again(&mut self) -> Result<(), Error> {
        self.resume(self.last, 0)
    }
}
