//! A heap, for the simulator. The driver never allocates.

use spin::mutex::SpinMutex;
use talc::TalcLock;
use talc::source::Claim;

const SIZE: usize = 4 << 20;

static mut MEMORY: [u8; SIZE] = [0; SIZE];

#[global_allocator]
// SAFETY: nothing else uses the memory.
static HEAP: TalcLock<SpinMutex<()>, Claim> =
    TalcLock::new(unsafe { Claim::array(&raw mut MEMORY) });
