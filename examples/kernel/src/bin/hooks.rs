//! The calls that a kernel puts on its hot paths, each in a function of its own so that a test can
//! read their machine code. It is for linking, and not for booting.

#![no_std]
#![no_main]

use core::hint::black_box;
use core::sync::atomic::AtomicU64;
use pmu_bare::Processor;
use pmu_core::{CodeChange, DebugStore, Pmu};

static PMU: Pmu<Processor, 4, 64> = Pmu::new();
static RECORDS: [AtomicU64; 8192] = [const { AtomicU64::new(0) }; _];
// SAFETY: this kernel has one address space, and uses the memory for nothing else.
static STORE: DebugStore = unsafe { DebugStore::new(&RECORDS) };

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn tracepoint() {
    black_box(PMU.snapshot_branches());
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn unmap_page() {
    _ = PMU.before_unmap(STORE);
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn free_code(bytes: &[u8; 64]) {
    _ = PMU.before_code_change(CodeChange::Free { address: bytes.as_ptr() as u64, bytes });
}

#[unsafe(no_mangle)]
extern "C" fn kernel_main() -> ! {
    black_box((&PMU, &STORE, [tracepoint, unmap_page], free_code as extern "C" fn(_)));
    kernel::exit(true)
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo<'_>) -> ! {
    kernel::exit(false)
}
