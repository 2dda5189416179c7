//! Keeping the effects of tracing on signals from the program.

use super::requests;
use crate::sys::process::SignalSets;
use crate::sys::registers::{NO_SYSCALL, Registers};
use libc::{c_int, pid_t};
use std::cell::Cell;
use std::io;
use std::rc::Rc;
use std::time::{Duration, Instant};

pub(super) const fn bit(signal: c_int) -> u64 {
    1 << (signal - 1)
}

pub(super) const TRAP: u64 = bit(libc::SIGTRAP);
/// The signals that an instruction raises if it does not retire.
pub(super) const FAULTS: u64 =
    bit(libc::SIGSEGV) | bit(libc::SIGBUS) | bit(libc::SIGFPE) | bit(libc::SIGILL);

/// The results of a system call that Linux will start again, unless a handler runs first.
const RESTARTS: [i64; 4] = [-512, -513, RESTART_UNLESS_HANDLED, -516];
const RESTART_UNLESS_HANDLED: i64 = -514;

/// What the program has asked of SIGTRAP.
///
/// Each step and each INT3 raises that signal, and Linux resets its action if it is blocked or ignored then. So
/// it is blocked only during the system calls that look at the mask.
#[derive(Clone)]
pub(super) struct TrapSignal {
    pub(super) is_blocked: bool,
    /// The threads of a process share it.
    pub(super) is_ignored: Rc<Cell<bool>>,
}

impl TrapSignal {
    pub(super) fn of(tid: pid_t) -> Self {
        Self {
            is_blocked: false,
            is_ignored: Rc::new(Cell::new(SignalSets::of(tid).ignored & TRAP != 0)),
        }
    }

    pub(super) fn for_child(&self, is_thread: bool) -> Self {
        let is_ignored =
            if is_thread { self.is_ignored.clone() } else { Rc::new((*self.is_ignored).clone()) };
        Self { is_blocked: false, is_ignored }
    }

    /// Takes the signal out of a mask that may have gained it.
    pub(super) fn unblock(&mut self, tid: pid_t) -> io::Result<()> {
        let mask = requests::signal_mask(tid)?;
        self.is_blocked |= mask & TRAP != 0;
        if mask & TRAP == 0 { Ok(()) } else { requests::set_signal_mask(tid, mask & !TRAP) }
    }

    /// Gives the thread the mask that it has asked for.
    pub(super) fn block_again(&mut self, tid: pid_t) -> io::Result<()> {
        if !std::mem::take(&mut self.is_blocked) {
            return Ok(());
        }
        requests::set_signal_mask(tid, requests::signal_mask(tid)? | TRAP)
    }
}

/// Keeps a fast timer from starving the program.
///
/// A signal takes several stops to deliver, so the next may be due before its handler has returned. That one is
/// blocked until the thread has got on a little, as if the timer had been late.
#[derive(Default)]
pub(super) struct Postponer {
    /// Where the last handler has returned to.
    pub(super) returned_to: u64,
    /// The signal that is blocked, and for how many more stops.
    held: Option<(c_int, u32)>,
}

impl Postponer {
    /// Blocks a signal that is about to be delivered at `ip`, if that is called for. Linux then queues it again.
    pub(super) fn postpones(
        &mut self,
        tid: pid_t,
        signal: c_int,
        cause: c_int,
        ip: u64,
    ) -> io::Result<bool> {
        const STOPS: u32 = 64;
        let is_interval_timer = matches!(signal, libc::SIGALRM | libc::SIGVTALRM | libc::SIGPROF);
        let is_timer = cause == libc::SI_TIMER || cause == libc::SI_KERNEL && is_interval_timer;
        if !is_timer || self.held.is_some() || std::mem::take(&mut self.returned_to) != ip {
            return Ok(false);
        }
        self.held = Some((signal, STOPS));
        requests::set_signal_mask(tid, requests::signal_mask(tid)? | bit(signal)).map(|()| true)
    }

    /// Whether a signal is still blocked after one more stop. It is not if the thread `could_tell`.
    pub(super) fn holds_on(&mut self, tid: pid_t, could_tell: bool) -> io::Result<bool> {
        self.held = match self.held.take() {
            Some((signal, stops @ 1..)) if !could_tell => Some((signal, stops - 1)),
            Some((signal, _)) => {
                return requests::set_signal_mask(tid, requests::signal_mask(tid)? & !bit(signal))
                    .map(|()| false);
            }
            None => None,
        };
        Ok(self.held.is_some())
    }

    pub(super) fn holds(&self, signal: c_int) -> bool {
        self.held.is_some_and(|(held, _)| held == signal)
    }
}

/// Whether Linux will move the thread back to its last system call, unless a handler runs.
pub(super) fn will_restart(registers: &Registers) -> bool {
    registers.orig_rax != NO_SYSCALL && RESTARTS.contains(&(registers.rax as i64))
}

/// A few system calls fail with EINTR whenever a tracer stops their thread, even for a signal that is ignored.
/// This has them started again, as other calls are.
#[derive(Default)]
pub(super) struct Restarter {
    /// When the present call was first interrupted.
    since: Option<Instant>,
}

impl Restarter {
    /// Looks at a thread that may be at the end of a system call. Returns whether it has changed the registers.
    pub(super) fn review(&mut self, registers: &mut Registers) -> bool {
        let (number, is_first) = (registers.orig_rax as i64, self.since.is_none());
        if registers.orig_rax == NO_SYSCALL || registers.rax as i64 != -i64::from(libc::EINTR) {
            self.since = self.since.filter(|_| will_restart(registers));
            return false;
        }
        // A timeout starts afresh, so signals that keep coming must not make it endless.
        let waited = self.since.get_or_insert_with(Instant::now).elapsed();
        let has_timed_out = |milliseconds: i32| {
            u64::try_from(milliseconds).is_ok_and(|it| waited >= Duration::from_millis(it))
        };
        registers.rax = match number {
            libc::SYS_epoll_wait | libc::SYS_epoll_pwait
                if !is_first && has_timed_out(registers.r10 as i32) =>
            {
                0
            }
            libc::SYS_epoll_wait | libc::SYS_epoll_pwait | libc::SYS_semop => {
                RESTART_UNLESS_HANDLED
            }
            libc::SYS_rt_sigtimedwait if is_first || registers.rdx == 0 => RESTART_UNLESS_HANDLED,
            libc::SYS_epoll_pwait2 | libc::SYS_semtimedop if is_first || registers.r10 == 0 => {
                RESTART_UNLESS_HANDLED
            }
            _ => -i64::from(libc::EINTR),
        } as u64;
        if !will_restart(registers) {
            (self.since, registers.orig_rax) = (None, NO_SYSCALL);
        }
        true
    }
}
