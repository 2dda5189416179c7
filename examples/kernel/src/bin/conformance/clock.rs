//! Waits that end.

use core::time::Duration;

/// For a processor that does not state its rate. No wait here needs to be exact.
const USUAL_HZ: u64 = 3_000_000_000;

/// Waits for a condition for at most some time, and says whether it came.
pub fn wait(most: Duration, has_come: &dyn Fn() -> bool) -> bool {
    static HZ: spin::Once<u64> = spin::Once::new();
    let hz = HZ.call_once(|| crate::silicon::enumeration().tsc_hz.unwrap_or(USUAL_HZ));
    // SAFETY: every x86-64 processor has the instruction, and it has no effect.
    let now = || unsafe { x86::time::rdtsc() };
    let (start, ticks) = (now(), hz / 1000 * most.as_millis() as u64);
    while !has_come() {
        if now().wrapping_sub(start) > ticks {
            return has_come();
        }
        core::hint::spin_loop();
    }
    true
}
