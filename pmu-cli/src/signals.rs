//! Keeping signals from leaving an output half made. Only Unix has them.

#[cfg(not(unix))]
pub(crate) use elsewhere::{defer, survive_the_size_limit};
#[cfg(unix)]
pub(crate) use unix::{defer, survive_the_size_limit};

#[cfg(unix)]
mod unix {
    use nix::sys::signal::Signal::{self, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGXFSZ};
    use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, raise, sigaction};
    use std::ffi::c_int;
    use std::sync::atomic::{AtomicI32, Ordering::SeqCst};

    /// Makes a write past `ulimit -f` an error like a full disk. A handler does that and, unlike
    /// ignoring the signal, is not handed down to a program.
    pub(crate) fn survive_the_size_limit() {
        extern "C" fn nothing(_: c_int) {}
        let earlier = replace(SIGXFSZ, &handled_by(nothing));
        if matches!(earlier.handler(), SigHandler::SigIgn) {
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
        for (signal, action) in &earlier {
            replace(*signal, action);
        }
        if let Ok(signal) = Signal::try_from(WAITING.swap(0, SeqCst)) {
            _ = raise(signal);
        }
        result
    }

    fn handled_by(handler: extern "C" fn(c_int)) -> SigAction {
        SigAction::new(SigHandler::Handler(handler), SaFlags::SA_RESTART, SigSet::empty())
    }

    /// Returns the action that the signal had.
    fn replace(signal: Signal, action: &SigAction) -> SigAction {
        // SAFETY: the action is one that the signal had before, or has one of the handlers above. Those
        // at most store to an atomic, which is async-signal-safe.
        unsafe { sigaction(signal, action) }.unwrap_or(*action)
    }
}

#[cfg(not(unix))]
mod elsewhere {
    pub(crate) fn survive_the_size_limit() {}

    pub(crate) fn defer<T>(work: impl FnOnce() -> T) -> T {
        work()
    }
}
