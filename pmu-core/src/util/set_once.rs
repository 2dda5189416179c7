//! A cell that is written once. `spin::Once` would do, but it can spin and it can panic.

use core::cell::UnsafeCell;
use core::mem::MaybeUninit;
use core::sync::atomic::{AtomicBool, Ordering};

pub(crate) struct SetOnce<T> {
    claimed: AtomicBool,
    ready: AtomicBool,
    value: UnsafeCell<MaybeUninit<T>>,
}

// SAFETY: the one write happens before `ready` is released, and afterwards the value is only
// shared. It may be dropped by another thread than its writer, hence `Send`.
unsafe impl<T: Send + Sync> Sync for SetOnce<T> {}

impl<T> SetOnce<T> {
    pub(crate) const fn new() -> Self {
        Self {
            claimed: AtomicBool::new(false),
            ready: AtomicBool::new(false),
            value: UnsafeCell::new(MaybeUninit::uninit()),
        }
    }

    /// Returns whether this was the first call.
    pub(crate) fn set(&self, value: T) -> bool {
        if self.claimed.swap(true, Ordering::Relaxed) {
            return false;
        }
        // SAFETY: the swap lets one caller through, and no reader looks until `ready` is set.
        unsafe { (*self.value.get()).write(value) };
        self.ready.store(true, Ordering::Release);
        true
    }

    #[inline(always)]
    pub(crate) fn get(&self) -> Option<&T> {
        // SAFETY: `ready` is set after the only write.
        self.ready.load(Ordering::Acquire).then(|| unsafe { (*self.value.get()).assume_init_ref() })
    }
}

impl<T> Drop for SetOnce<T> {
    fn drop(&mut self) {
        if *self.ready.get_mut() {
            // SAFETY: `ready` says that the value was written, and nothing uses it after this.
            unsafe { self.value.get_mut().assume_init_drop() }
        }
    }
}
