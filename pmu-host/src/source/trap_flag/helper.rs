//! The threads on which interrupt handlers run.
//!
//! Safe Rust assumes that nothing else runs on a thread between two of its instructions: a `Cell` is
//! written in several, and so is the allocator's cache. So a signal handler never calls safe code of
//! the user's. It hands that to a helper thread and waits, which is no more than `Sync` allows.

use std::cell::OnceCell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};

type Job = &'static (dyn Fn() + Sync);

/// A driver's handler in a debug build, with the frames of the signals that it raises.
const STACK_BYTES: usize = 8 << 20;

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    job: Option<Job>,
    is_closed: bool,
}

/// The owner's end. On Linux, its lock and its waits are bare futexes, which a signal handler may use.
struct Helper(Arc<Shared>);

thread_local! {
    static HELPER: OnceCell<Helper> = const { OnceCell::new() };
}

/// Gives this thread a helper, and that one a helper, to this `depth`. Threads cannot be started
/// later, from the signal handler.
pub(super) fn prepare(depth: u32) {
    if let Some(rest) = depth.checked_sub(1) {
        HELPER.with(|helper| _ = helper.get_or_init(Helper::spawn));
        run(&|| prepare(rest));
    }
}

/// Runs `job` on this thread's helper, and waits for it. With no helper, it is not run.
pub(super) fn run(job: &(dyn Fn() + Sync)) {
    // SAFETY: the helper drops the reference before it clears `job`, which is waited for below.
    let job = unsafe { std::mem::transmute::<&(dyn Fn() + Sync), Job>(job) };
    HELPER.with(|helper| {
        if let Some(Helper(shared)) = helper.get() {
            shared.change(|state| state.job = Some(job));
            drop(shared.wait_until(|state| state.job.is_none()));
        }
    });
}

impl Helper {
    fn spawn() -> Self {
        let shared = Arc::new(Shared::default());
        let own = shared.clone();
        let thread = std::thread::Builder::new().name("pmu-interrupts".into());
        thread.stack_size(STACK_BYTES).spawn(move || own.serve()).expect("cannot start a thread");
        Self(shared)
    }
}

impl Drop for Helper {
    fn drop(&mut self) {
        self.0.change(|state| state.is_closed = true);
    }
}

impl Shared {
    fn serve(&self) {
        loop {
            let job = self.wait_until(|state| state.job.is_some() || state.is_closed).job;
            let Some(job) = job else { return };
            // The owner is stopped between two instructions, from where it cannot unwind.
            if catch_unwind(AssertUnwindSafe(job)).is_err() {
                std::process::abort();
            }
            self.change(|state| state.job = None);
        }
    }

    fn change(&self, change: impl FnOnce(&mut State)) {
        change(&mut self.state.lock().unwrap_or_else(PoisonError::into_inner));
        self.changed.notify_all();
    }

    fn wait_until(&self, is_so: impl Fn(&State) -> bool) -> MutexGuard<'_, State> {
        let state = self.state.lock().unwrap_or_else(PoisonError::into_inner);
        self.changed.wait_while(state, |it| !is_so(it)).unwrap_or_else(PoisonError::into_inner)
    }
}
