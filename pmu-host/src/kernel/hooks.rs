//! The driver's hooks. They are plain functions, and find the thread that is on the processor
//! through a loan.

use super::space::Space;
use super::stack::CallStack;
use pmu_core::{Interrupted, Options};
use pmu_trace::Thread;
use std::cell::RefCell;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

/// What the hooks know of a thread.
pub(super) struct Context {
    pub(super) thread: Thread,
    pub(super) stack: CallStack,
    /// The threads of a process share it.
    pub(super) space: Arc<Mutex<Space>>,
}

impl Context {
    pub(super) fn space(&self) -> MutexGuard<'_, Space> {
        self.space.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

thread_local! {
    static LENT: RefCell<Option<Box<Context>>> = const { RefCell::new(None) };
}

/// Lets the hooks see `context` while `call` runs the driver.
pub(super) fn lend<R>(context: &mut Option<Box<Context>>, call: impl FnOnce() -> R) -> R {
    LENT.set(context.take());
    let result = call();
    *context = LENT.take();
    result
}

pub(crate) fn install(options: Options) -> Options {
    options.unwinder(&unwind).page_sizes(&page_size).code_reader(&read_code)
}

fn with_lent<R>(f: impl FnOnce(&Context) -> R) -> Option<R> {
    LENT.with_borrow(|context| context.as_deref().map(f))
}

fn unwind(_: &Interrupted, wants: &mut dyn FnMut(u64) -> bool) {
    with_lent(|context| context.stack.return_addresses().all(wants));
}

fn page_size(address: u64) -> Option<u64> {
    with_lent(|context| context.space().page_size(context.thread.tid, address)).flatten()
}

fn read_code(address: u64, bytes: &mut [u8]) -> usize {
    with_lent(|context| context.space().read_code(context.thread.tid, address, bytes)).unwrap_or(0)
}
