//! The simulator also runs in signal handlers, where it must not allocate.

use crate::pebs::Store;
use crate::program::Program;
use crate::trace_registers::*;
use crate::{DEBUGCTL, Registers};
use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

thread_local!(static ALLOCATIONS: Cell<u64> = const { Cell::new(0) });

struct Counting;

// SAFETY: the system's allocator does the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promises are the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn no_recorder_allocates() {
    let store = Store::on(pmu_tests::machine("icelake"));
    let (ring, mut program) = (store.cpu.pin(4096), Program::user(1));
    let instructions = Vec::from_iter((0..20_000).map(|_| program.step()));
    let before = ALLOCATIONS.get();
    store.cpu.set(&[(DEBUGCTL, 1), (0x3F2, 31 << 24 | 0xF), (BASE, ring.physical().0)]);
    store.sample(1, 1 << 34 | 0xC0, 999).cpu.set(&[(CTL, USER | BRANCHES | TSC | MTC | CYC | ON)]);
    instructions.iter().for_each(|&instruction| store.cpu.execute(instruction));
    stop(&store.cpu);
    assert_eq!((ALLOCATIONS.get() - before, store.cpu.truth().records), (0, 20));
}
