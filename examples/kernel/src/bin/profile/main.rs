//! A kernel that counts and samples its own code.
//!
//! Where CPUID shows a PMU, `payload` runs in ring 0 on the real one. Elsewhere the very same code
//! runs under `monitor`, which answers its instructions from the simulator.
//!
//! On the command line, `cpu=PRESET` picks the simulated processor, `cpu=real` refuses to simulate,
//! and `x2apic` makes the driver reach a simulated APIC through MSRs.

#![no_std]
#![no_main]

mod payload;

use kernel::traps::{self, Frame, RING_0_CODE, Trap};
use kernel::{StartInfo, apic, monitor, println};
use pmu_bare::{Apic, Processor};
use pmu_core::{Capabilities, Enumeration, Hardware};
use pmu_sim::Machine;

#[unsafe(no_mangle)]
extern "C" fn kernel_main(start: &StartInfo) -> ! {
    // SAFETY: this is the start of ring 0, and physical memory is mapped to itself.
    let (xapic, processor) = unsafe {
        traps::init();
        traps::set_handler(Trap::Protection, RING_0_CODE, on_protection_fault);
        traps::set_handler(Trap::Nmi, RING_0_CODE, payload::on_nmi);
        let xapic = Apic::detect_at_offset(0);
        (xapic, Processor::new(xapic))
    };
    apic::enable();
    let real =
        Capabilities::expected(Enumeration::read(&|leaf, subleaf| processor.cpuid(leaf, subleaf)));
    let machine = match (start.value("cpu"), real) {
        (None, Err(why)) => {
            println!("No PMU: {why}.");
            Machine::preset("icelake")
        }
        _ => monitor::machine(start),
    };
    match machine {
        Some(_) => {
            println!(
                "Running in ring 1, on a simulated {}.",
                start.value("cpu").unwrap_or("icelake")
            )
        }
        None => println!("Running in ring 0, on the real processor."),
    }
    let apic = if machine.is_some() && start.has("x2apic") { Apic::X2Apic } else { xapic };
    // SAFETY: the APIC is enabled, both handlers are in place, and the payload's only privileged
    // instructions are the driver's.
    unsafe {
        machine.iter().for_each(|machine| monitor::enter(machine, None));
        payload::run(apic)
    }
}

extern "C" fn on_protection_fault(frame: &mut Frame) {
    frame.rip = pmu_bare::recover(frame.rip).unwrap_or_else(|| panic!("#GP: {frame:x?}"));
}

#[panic_handler]
fn panic(info: &core::panic::PanicInfo<'_>) -> ! {
    kernel::fail(info)
}
