//! A unikernel that draws a scene on all its CPUs, and writes its own profile on the console.
//!
//! It samples by PMI where there is a PMU, and else by its timer. `cpu=PRESET` on the command line
//! gives it a simulated PMU, and a far smaller picture.

#![no_std]
#![no_main]

mod picture;
mod profiling;
mod scene;
mod vector;

use kernel::traps::{self, Frame, RING_0_CODE, Trap};
use kernel::{StartInfo, apic, cpus, monitor};
use picture::Picture;
use pmu_core::{Event, ProfilerConfig};
use profiling::PROFILER;

/// Prime, so that it does not keep time with the work.
const TICKS_A_SECOND: u32 = 997;

static OFTEN: [Event; 1] = [Event::INSTRUCTIONS.period(5003)];

#[unsafe(no_mangle)]
extern "C" fn kernel_main(start: &StartInfo) -> ! {
    let machine = monitor::machine(start);
    let (picture, config) = match machine {
        None => (Picture::new(100, 32, 12), ProfilerConfig::new()),
        Some(_) => (Picture::new(32, 10, 1), ProfilerConfig::new().events(&OFTEN).simulated(true)),
    };
    let work = |cpu| {
        // SAFETY: this is ring 0, and interrupts are off until each has its handler.
        unsafe {
            traps::set_handler(Trap::Protection, RING_0_CODE, on_protection_fault);
            traps::set_handler(Trap::Nmi, RING_0_CODE, on_nmi);
            traps::set_handler(Trap::Timer, RING_0_CODE, on_timer);
            apic::start_timer(TICKS_A_SECOND);
            machine.iter().for_each(|machine| monitor::enter(machine, None));
            x86::irq::enable();
        }
        profiling::start(cpu, config.clone());
        picture.render();
        PROFILER.stop(cpu).expect("the profiler has started");
        // SAFETY: the profiler has stopped.
        unsafe { monitor::leave() };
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
