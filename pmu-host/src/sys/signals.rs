//! Signal handlers for the whole process.

use libc::{c_int, c_void, siginfo_t};
use nix::sys::signal::{self, SaFlags, SigAction, SigHandler, SigSet, Signal};
use nix::unistd::Pid;
use std::sync::atomic::{AtomicBool, AtomicI32, Ordering};
use std::{mem, ptr};

pub(crate) type Handler = extern "C" fn(c_int, *mut siginfo_t, *mut c_void);

/// The program that a session started last and is still running, or 0.
pub(crate) static RUNNING_PROGRAM: AtomicI32 = AtomicI32::new(0);

/// The last signal that asked this process to end, or 0.
static INTERRUPTION: AtomicI32 = AtomicI32::new(0);

static STARTED_IGNORING_SIGPIPE: AtomicBool = AtomicBool::new(false);

/// Runs before Rust's runtime, which sets SIGPIPE to be ignored.
#[used]
#[unsafe(link_section = ".init_array")]
static NOTE_SIGPIPE: extern "C" fn() = {
    extern "C" fn note() {
        STARTED_IGNORING_SIGPIPE.store(is_ignored(Signal::SIGPIPE), Ordering::Relaxed);
    }
    note
};

/// What this process was started with, and so what a program that it starts should have.
pub(crate) fn inherited_sigpipe() -> SigHandler {
    if STARTED_IGNORING_SIGPIPE.load(Ordering::Relaxed) {
        SigHandler::SigIgn
    } else {
        SigHandler::SigDfl
    }
}

/// Whether one of the signals of [`outlive_programs`] has come.
pub fn was_interrupted() -> bool {
    INTERRUPTION.load(Ordering::SeqCst) != 0
}

/// Sends the signal with this number to a process, unless it is 0. A signal handler may call this.
fn send(pid: i32, number: c_int) {
    if let Ok(signal) = Signal::try_from(number) {
        _ = signal::kill(Pid::from_raw(pid), signal);
    }
}

/// Sets a signal's handler, and returns the one that it had.
///
/// # Safety
/// The handler must be sound wherever the signal can interrupt a thread.
pub(crate) unsafe fn install(signal: Signal, handler: Handler, flags: SaFlags) -> SigHandler {
    let action = SigAction::new(SigHandler::SigAction(handler), flags, SigSet::empty());
    // SAFETY: the caller vouches for the new handler, and the old one was installed by `sigaction`.
    unsafe { signal::sigaction(signal, &action) }.map_or(SigHandler::SigDfl, |old| old.handler())
}

/// nix can read a signal's action only by replacing it, which would open a window for the signal.
fn is_ignored(signal: Signal) -> bool {
    // SAFETY: zeros are a valid `sigaction`, and with no new action the call only fills in the old.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        libc::sigaction(signal as c_int, ptr::null(), &mut action);
        action.sa_sigaction == libc::SIG_IGN
    }
}

/// Lets a signal take its default action, once the running handler has returned.
pub(crate) fn raise_unhandled(number: c_int) {
    if let Ok(signal) = Signal::try_from(number) {
        // SAFETY: the default action runs no code in this process.
        _ = unsafe { signal::signal(signal, SigHandler::SigDfl) };
        _ = signal::raise(signal);
    }
}

/// Makes Ctrl-C, and the other signals that ask this process to end, end the program of a running
/// [`Session`](crate::Session) instead. The session then finishes as usual, and its results are
/// whole. This changes the handlers of the whole process, so it is for a command's `main`.
pub fn outlive_programs() {
    extern "C" fn pass_on(signal: c_int, info: *mut siginfo_t, _: *mut c_void) {
        // SAFETY: the kernel passes a valid `siginfo_t` to a handler installed with SA_SIGINFO.
        let from_terminal = unsafe { (*info).si_code } == libc::SI_KERNEL;
        INTERRUPTION.store(signal, Ordering::SeqCst);
        match RUNNING_PROGRAM.load(Ordering::SeqCst) {
            0 => raise_unhandled(signal),
            // The terminal has sent it to the whole process group.
            _ if from_terminal => {}
            pid => send(pid, signal),
        }
    }
    for signal in [Signal::SIGINT, Signal::SIGQUIT, Signal::SIGTERM, Signal::SIGHUP] {
        // A signal that is ignored, as under nohup, must stay so for the program.
        if !is_ignored(signal) {
            // SAFETY: the handler uses only atomics and calls that are async-signal-safe.
            unsafe { install(signal, pass_on, SaFlags::SA_RESTART) };
        }
    }
}
