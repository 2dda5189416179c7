//! The least that a kernel needs to sample. Beside `hello`, it shows the whole driver's size.

#![no_std]
#![no_main]

use core::hint::black_box;
use kernel::traps::{self, Frame, Trap};
use kernel::{exit, println};
use pmu_bare::{Apic, Processor};
use pmu_core::{Error, Event, Interrupted, Options, Pmi, Pmu};

static PMU: Pmu<Processor, 4, 64> = Pmu::new();

extern "C" fn on_nmi(frame: &mut Frame) {
    PMU.handle_pmi(Interrupted::from_frame(frame.rip, frame.cs, frame.rsp));
}

extern "C" fn on_protection_fault(frame: &mut Frame) {
    frame.rip = pmu_bare::recover(frame.rip).unwrap_or_else(|| exit(false));
}

fn sample(processor: Processor) -> Result<(), Error> {
    PMU.init(processor, Options::new().pmi(Pmi::Nmi))?;
    let event = PMU.open(Event::CYCLES.period(100_003))?;
    black_box((0..1_000_000).map(black_box).sum::<u64>());
    PMU.close(event)?;
    PMU.drain().filter_map(|sample| sample.interrupted).for_each(|state| println!("{}", state.ip));
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn kernel_main() -> ! {
    // SAFETY: this is the start of ring 0 on the only CPU, both handlers are in place, and physical
    // memory is mapped to itself.
    let processor = unsafe {
        traps::init();
        traps::set_handler(Trap::Protection, on_protection_fault);
        traps::set_handler(Trap::Nmi, on_nmi);
        Processor::new(Apic::detect_at_offset(0))
    };
    match sample(processor) {
        Ok(()) => {}
        Err(Error::NoPmu(why)) => println!("{why}"),
        Err(_) => exit(false),
    }
    exit(true)
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo<'_>) -> ! {
    exit(false)
}
