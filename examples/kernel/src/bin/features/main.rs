//! A kernel that uses PEBS, Intel PT and freeze-on-PMI on all its CPUs at once, each on code whose
//! behaviour is known, and prints what it gets. Then the first CPU samples at a frequency.
//!
//! A feature that the processor lacks is named and left out. With `x2apic` on the command line, the
//! kernel reaches its APICs through MSRs.

#![no_std]
#![no_main]

mod freeze;
mod frequency;
mod pebs;
mod trace;

use core::sync::atomic::{AtomicU64, Ordering::Relaxed};
use kernel::traps::{self, Frame, Trap};
use kernel::{StartInfo, apic, cpus, println};
use pmu_bare::{Apic, Processor};
use pmu_core::{Error, Interrupted, Options, PhysicalAddress, PinnedMemory, Pmi, Pmu};

/// What each CPU has for itself.
struct Cpu {
    pmu: Pmu<Processor, 4, 1024>,
    /// The PMIs since this was last set to 0.
    pmis: AtomicU64,
}

static CPUS: [Cpu; cpus::MOST] = [const { Cpu { pmu: Pmu::new(), pmis: AtomicU64::new(0) } }; _];

/// So many words for the processor to write to, from the start of a page.
#[repr(align(4096))]
struct Pages<const WORDS: usize>([AtomicU64; WORDS]);

impl<const WORDS: usize> Pages<WORDS> {
    const fn new() -> Self {
        Self([const { AtomicU64::new(0) }; _])
    }

    /// # Safety
    /// Call it once, and use the pages for nothing else.
    unsafe fn pin(&'static self) -> PinnedMemory {
        // SAFETY: physical memory is mapped to itself, and the caller says the rest.
        unsafe { PinnedMemory::new(&self.0, PhysicalAddress(&raw const *self as u64)) }
    }
}

/// Prints a line that starts with this CPU's number.
macro_rules! say {
    ($($arguments:tt)*) => {
        kernel::println!("CPU {}: {}", kernel::cpus::current(), format_args!($($arguments)*))
    };
}
use say;

#[unsafe(no_mangle)]
extern "C" fn kernel_main(start: &StartInfo) -> ! {
    // SAFETY: this is the start of ring 0.
    unsafe { cpus::run_on_all(&|number| work(number, start)) };
    // An emulator's CPUs share one clock, which is this one's alone only once the others have halted.
    report("frequency", frequency::run(&CPUS[0]));
    kernel::exit(true)
}

fn work(number: usize, start: &StartInfo) {
    static DEBUG_STORES: [Pages<{ pebs::MEMORY / 8 }>; cpus::MOST] = [const { Pages::new() }; _];
    static TRACES: [Pages<{ trace::MEMORY / 8 }>; cpus::MOST] = [const { Pages::new() }; _];
    // SAFETY: this is ring 0, both handlers are in place before the driver starts, and physical
    // memory is mapped to itself. Each CPU comes here once, and takes its own pages.
    let (processor, debug_store, trace) = unsafe {
        traps::set_handler(Trap::Protection, on_protection_fault);
        traps::set_handler(Trap::Nmi, on_nmi);
        apic::choose_mode(start);
        let processor = Processor::new(Apic::detect_at_offset(0));
        (processor, DEBUG_STORES[number].pin(), TRACES[number].pin())
    };
    let cpu = &CPUS[number];
    match cpu.pmu.init(processor, Options::new().pmi(Pmi::Nmi)) {
        Ok(found) => {
            say!("{:?}, by {}", found.microarch, if apic::is_x2apic() { "x2APIC" } else { "xAPIC" })
        }
        Err(why) => {
            println!("{why}");
            kernel::exit(false)
        }
    }
    cpus::barrier();
    report("PEBS", pebs::run(cpu, debug_store));
    cpus::barrier();
    report("trace", trace::run(cpu, trace));
    cpus::barrier();
    report("freeze", freeze::run(cpu));
}

fn report(feature: &str, result: Result<(), Error>) {
    if let Err(why) = result {
        say!("left out {feature}: {why}");
    }
}

/// An emulator that runs its CPUs in turns goes on to the next one here.
fn let_others_run() {
    core::hint::spin_loop();
}

extern "C" fn on_nmi(frame: &mut Frame) {
    let cpu = &CPUS[cpus::current()];
    let handled = cpu.pmu.handle_pmi(Interrupted::from_frame(frame.rip, frame.cs, frame.rsp));
    cpu.pmis.fetch_add(handled.is_ours().into(), Relaxed);
}

extern "C" fn on_protection_fault(frame: &mut Frame) {
    frame.rip = pmu_bare::recover(frame.rip).unwrap_or_else(|| panic!("#GP: {frame:x?}"));
}

#[panic_handler]
fn panic(info: &core::panic::PanicInfo<'_>) -> ! {
    kernel::fail(info)
}
