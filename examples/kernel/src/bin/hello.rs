//! The `count` kernel without the driver.

#![no_std]
#![no_main]

use core::hint::black_box;
use kernel::traps::{self, Frame, Trap};
use kernel::{exit, println};

extern "C" fn on_protection_fault(_: &mut Frame) {
    exit(false)
}

#[unsafe(no_mangle)]
extern "C" fn kernel_main() -> ! {
    // SAFETY: this is the start of ring 0, and nothing traps yet.
    unsafe {
        traps::init();
        traps::set_handler(Trap::Protection, on_protection_fault);
    }
    println!("{}", (0..1000).map(black_box).sum::<u64>());
    exit(true)
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo<'_>) -> ! {
    exit(false)
}
