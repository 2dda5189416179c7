//! Signal handlers for the whole process.

use libc::{c_int, c_void, siginfo_t};
use std::process::{Child, Command};
use std::sync::atomic::{AtomicI32, Ordering};
use std::{io, mem, ptr};

pub(crate) type Handler = extern "C" fn(c_int, *mut siginfo_t, *mut c_void);

/// The program that a session started last and is still running, or 0.
pub(crate) static RUNNING_PROGRAM: AtomicI32 = AtomicI32::new(0);

/// In its place while a program is being started.
const STARTING: i32 = -1;
/// The last signal that asked this process to end, or 0.
static INTERRUPTION: AtomicI32 = AtomicI32::new(0);

/// Starts a program that would outlive this process. A signal that comes meanwhile is passed on
/// to it, and so leaves no orphan.
pub(crate) fn start_program(command: &mut Command) -> io::Result<Child> {
    RUNNING_PROGRAM.store(STARTING, Ordering::SeqCst);
    let started = command.spawn();
    let pid = started.as_ref().map_or(0, |child| child.id() as i32);
    RUNNING_PROGRAM.store(pid, Ordering::SeqCst);
    if let (signal @ 1.., 1..) = (INTERRUPTION.load(Ordering::SeqCst), pid) {
        // SAFETY: it takes no pointers.
        unsafe { libc::kill(pid, signal) };
    }
    started
}

/// Whether one of the signals of [`outlive_programs`] has come.
pub fn was_interrupted() -> bool {
    INTERRUPTION.load(Ordering::SeqCst) != 0
}

/// Sets a signal's handler, or with `None` changes nothing. Returns the action that it had.
pub(crate) fn install(signal: c_int, handler: Option<Handler>, flags: c_int) -> libc::sigaction {
    // SAFETY: zeros are a valid `sigaction`, both pointers are good for the call, and the handler
    // has the signature that SA_SIGINFO asks for.
    unsafe {
        let (mut action, mut previous): (libc::sigaction, libc::sigaction) =
            (mem::zeroed(), mem::zeroed());
        action.sa_sigaction = handler.map_or(0, |handler| handler as usize);
        action.sa_flags = libc::SA_SIGINFO | flags;
        libc::sigaction(
            signal,
            if handler.is_some() { &action } else { ptr::null() },
            &mut previous,
        );
        previous
    }
}

/// Lets `signal` do what it does by default, once the running handler has returned.
pub(crate) fn raise_unhandled(signal: c_int) {
    // SAFETY: both calls may be made in a signal handler, and take no pointers.
    unsafe {
        libc::signal(signal, libc::SIG_DFL);
        libc::raise(signal);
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
            STARTING => {}
            // The terminal has sent it to the whole process group.
            _ if from_terminal => {}
            // SAFETY: `kill` may be called in a signal handler, and takes no pointers.
            pid => _ = unsafe { libc::kill(pid, signal) },
        }
    }
    for signal in [libc::SIGINT, libc::SIGQUIT, libc::SIGTERM, libc::SIGHUP] {
        // What is ignored, as under nohup, must stay so for the program.
        if install(signal, None, 0).sa_sigaction != libc::SIG_IGN {
            install(signal, Some(pass_on), libc::SA_RESTART);
        }
    }
}
