//! Finding the guest's RIP in QEMU's memory.
//!
//! QEMU uses one translation for the same physical code at every linear address, as for a library in two
//! processes, but tells a plugin only the first of those addresses. QEMU 7.2 has no way to ask for RIP, and
//! that of later versions is too slow to use for each block. So the plugin reads RIP from the CPU's state,
//! where it is up to date at the start of each block. It writes nothing there, and assumes no layout.

use crate::qemu::fail;
use std::fs::File;
use std::os::unix::fs::FileExt;

/// RIP follows the general registers, which are at the start of the state.
const WORDS_SEARCHED: usize = 64;

/// Where RIP is in the `state` of a CPU that is about to run the block at `rip`. No other register may
/// hold that value.
pub(super) fn find(state: u64, rip: u64) -> *const u64 {
    // Unlike a load, a read of this file fails cleanly if the address is not what it should be.
    let mut words = [[0; 8]; WORDS_SEARCHED];
    let memory = File::open("/proc/self/mem");
    let read = memory.and_then(|memory| memory.read_exact_at(words.as_flattened_mut(), state));
    let mut places = (0..WORDS_SEARCHED).filter(|&index| words[index] == rip.to_le_bytes());
    match (read, places.next(), places.next()) {
        (Ok(()), Some(index), None) => (state as *const u64).wrapping_add(index),
        _ => fail("this QEMU does not keep RIP where the plugin can find it; 7.2, 10.0 and 11.1 do"),
    }
}
