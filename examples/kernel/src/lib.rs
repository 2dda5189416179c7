//! What any small kernel has: booting, a console, traps, a timer, and a second CPU. None of it
//! knows of the PMU.
//!
//! A kernel defines `kernel_main`, which is entered in ring 0 with interrupts off and the first
//! 4 GiB mapped to themselves.

#![no_std]

pub mod apic;
mod boot;
pub mod console;
pub mod cpus;
mod runtime;
pub mod traps;

pub use boot::{StartInfo, build_id_note, map_device, readable_memory};

const DEBUG_EXIT_PORT: u16 = 0xF4;

/// Ends QEMU with status 33 if the kernel `passed`, and with 35 if not. It returns if QEMU has no
/// `isa-debug-exit` device.
pub fn try_exit(passed: bool) {
    // SAFETY: the port is QEMU's `isa-debug-exit`, or nothing.
    unsafe { x86::io::outb(DEBUG_EXIT_PORT, if passed { 0x10 } else { 0x11 }) };
}

/// Ends QEMU as [`try_exit`] does, or else waits for ever.
pub fn exit(passed: bool) -> ! {
    try_exit(passed);
    loop {
        core::hint::spin_loop();
    }
}

/// Prints why the kernel has panicked, even if the console is locked, and ends QEMU.
pub fn fail(info: &core::panic::PanicInfo<'_>) -> ! {
    _ = core::fmt::write(&mut console::Console, format_args!("{info}\n"));
    exit(false)
}
