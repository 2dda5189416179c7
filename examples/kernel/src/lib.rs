//! What any small kernel has, and nothing about the PMU: booting, a console, and traps.
//!
//! A kernel defines `kernel_main`, which is entered in ring 0 with interrupts off and the first
//! 4 GiB mapped to themselves.

#![no_std]

mod boot;
pub mod console;
mod runtime;
pub mod traps;

pub use boot::StartInfo;

const DEBUG_EXIT_PORT: u16 = 0xF4;

/// Ends QEMU with status 33 if the kernel `passed`, and with 35 if not.
pub fn exit(passed: bool) -> ! {
    // SAFETY: the port is QEMU's `isa-debug-exit`, or nothing.
    unsafe { x86::io::outb(DEBUG_EXIT_PORT, if passed { 0x10 } else { 0x11 }) };
    loop {
        core::hint::spin_loop();
    }
}
