//! The least that a kernel needs to count. Beside `hello`, it shows what the driver adds in size.

#![no_std]
#![no_main]

use core::hint::black_box;
use kernel::traps::{self, Frame, Trap};
use kernel::{exit, println};
use pmu_bare::{Apic, Processor};
use pmu_core::{CountingPmu, Event, Options};

extern "C" fn on_protection_fault(frame: &mut Frame) {
    frame.rip = pmu_bare::recover(frame.rip).unwrap_or_else(|| exit(false));
}

#[unsafe(no_mangle)]
extern "C" fn kernel_main() -> ! {
    // SAFETY: this is the start of ring 0 on the only CPU, and the handler calls `recover`. With no
    // PMI, the driver never touches the APIC.
    let processor = unsafe {
        traps::init();
        traps::set_handler(Trap::Protection, on_protection_fault);
        Processor::new(Apic::X2Apic)
    };
    let work = || (0..1000).map(black_box).sum::<u64>();
    match CountingPmu::new(processor, &Options::new()) {
        Ok(mut counters) => match counters.measure([Event::INSTRUCTIONS, Event::CYCLES], work) {
            Ok((sum, [instructions, cycles])) => {
                println!("{sum}: {} instructions, {} cycles", instructions.raw(), cycles.raw())
            }
            Err(_) => exit(false),
        },
        Err(why) => println!("{why}"),
    }
    exit(true)
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo<'_>) -> ! {
    exit(false)
}
