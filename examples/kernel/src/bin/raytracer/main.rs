//! A unikernel that draws a scene on all its CPUs, and writes its own profile on the console.
//!
//! It samples by PMI where there is a PMU, and else by its timer. On a simulated PMU it casts
//! fewer rays.

#![no_std]
#![no_main]

mod picture;
mod profiling;
mod scene;
mod vector;

use kernel::traps::{self, Frame, Trap};
use kernel::{apic, cpus};
use picture::Picture;
use pmu_bare::{Apic, Processor};
use pmu_core::{Event, Hardware, ProfilerConfig};
use profiling::PROFILER;

/// Prime, so that it does not keep time with the work.
const TICKS_A_SECOND: u32 = 997;

static OFTEN: [Event; 1] = [Event::CYCLES.period(100_003)];

#[unsafe(no_mangle)]
extern "C" fn kernel_main() -> ! {
    // SAFETY: this is ring 0, and only CPUID is used.
    let (picture, config) = match unsafe { Processor::new(Apic::X2Apic) }.is_simulated() {
        false => (Picture::new(100, 32, 12), ProfilerConfig::new()),
        true => (Picture::new(100, 32, 2), ProfilerConfig::new().events(&OFTEN)),
    };
    let work = |cpu| {
        // SAFETY: this is ring 0, and interrupts are off until each has its handler.
        unsafe {
            traps::set_handler(Trap::Protection, on_protection_fault);
            traps::set_handler(Trap::Nmi, on_nmi);
            traps::set_handler(Trap::Timer, on_timer);
            apic::start_timer(TICKS_A_SECOND);
            x86::irq::enable();
        }
        profiling::start(cpu, config.clone());
        picture.render();
        PROFILER.stop(cpu).expect("the profiler has started");
    };
    // SAFETY: this is the start of ring 0.
    unsafe { cpus::run_on_all(&work) };
    picture.print();
    profiling::finish();
    kernel::exit(true)
}

extern "C" fn on_timer(frame: &mut Frame) {
    PROFILER.tick(cpus::current(), profiling::state(frame));
    apic::end_interrupt();
}

extern "C" fn on_nmi(frame: &mut Frame) {
    PROFILER.handle_pmi(cpus::current(), profiling::state(frame));
}

extern "C" fn on_protection_fault(frame: &mut Frame) {
    frame.rip = pmu_bare::recover(frame.rip).unwrap_or_else(|| panic!("#GP: {frame:x?}"));
}

#[panic_handler]
fn panic(info: &core::panic::PanicInfo<'_>) -> ! {
    kernel::fail(info)
}
