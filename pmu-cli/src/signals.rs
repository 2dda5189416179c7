//! Keeping signals from leaving an output half made. Only Unix has them.

#[cfg(not(unix))]
pub(crate) use elsewhere::{defer, survive_the_size_limit};
#[cfg(unix)]
pub(crate) use unix::{defer, survive_the_size_limit};

#[cfg(unix)]
mod unix {
    use libc::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGXFSZ, c_int};
    use std::sync::atomic::{AtomicI32, Ordering::SeqCst};

    /// Makes a write past `ulimit -f` an error like a full disk. A handler does that and, unlike
    /// ignoring the signal, is not handed down to a program.
    pub(crate) fn survive_the_size_limit() {
        extern "C" fn nothing(_: c_int) {}
        let earlier = replace(SIGXFSZ, &handled_by(nothing));
        if earlier.sa_sigaction == libc::SIG_IGN {
            replace(SIGXFSZ, &earlier);
        }
    }

    /// Makes Ctrl-C and its like take effect only after `work`.
    pub(crate) fn defer<T>(work: impl FnOnce() -> T) -> T {
        static WAITING: AtomicI32 = AtomicI32::new(0);
        extern "C" fn remember(signal: c_int) {
            WAITING.store(signal, SeqCst);
        }
        let earlier = [SIGINT, SIGQUIT, SIGTERM, SIGHUP]
            .map(|signal| (signal, replace(signal, &handled_by(remember))));
        let result = work();
        earlier.iter().for_each(|(signal, action)| _ = replace(*signal, action));
        if let signal @ 1.. = WAITING.swap(0, SeqCst) {
            // SAFETY: it takes no pointers.
            unsafe { libc::raise(signal) };
        }
        result
    }

    fn handled_by(handler: extern "C" fn(c_int)) -> libc::sigaction {
        // SAFETY: zeros are a valid `sigaction`.
        let mut action: libc::sigaction = unsafe { std::mem::zeroed() };
        (action.sa_sigaction, action.sa_flags) = (handler as usize, libc::SA_RESTART);
        action
    }

    /// Returns the action that the signal had.
    fn replace(signal: c_int, action: &libc::sigaction) -> libc::sigaction {
        let mut earlier = *action;
        // SAFETY: both pointers are good for the call. The action is one that the signal had, or
        // has a handler above, which does nothing that a handler may not.
        unsafe { libc::sigaction(signal, action, &mut earlier) };
        earlier
    }
}

#[cfg(not(unix))]
mod elsewhere {
    pub(crate) fn survive_the_size_limit() {}

    pub(crate) fn defer<T>(work: impl FnOnce() -> T) -> T {
        work()
    }
}
