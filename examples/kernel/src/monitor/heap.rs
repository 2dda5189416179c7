//! A heap that never frees. The simulator allocates only at its start, and the driver never.

use core::alloc::{GlobalAlloc, Layout};
use core::sync::atomic::{AtomicUsize, Ordering::Relaxed};

const SIZE: usize = 4 << 20;

static mut MEMORY: [u8; SIZE] = [0; SIZE];

struct Heap {
    used: AtomicUsize,
}

#[global_allocator]
static HEAP: Heap = Heap { used: AtomicUsize::new(0) };

// SAFETY: each call takes its own part of `MEMORY`, with room to align the block inside it.
unsafe impl GlobalAlloc for Heap {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let padded = layout.size() + layout.align();
        let start = self.used.fetch_add(padded, Relaxed);
        if start + padded > SIZE {
            return core::ptr::null_mut();
        }
        let block = (&raw mut MEMORY).cast::<u8>().wrapping_add(start);
        block.wrapping_add(block.align_offset(layout.align()))
    }

    unsafe fn dealloc(&self, _: *mut u8, _: Layout) {}
}
