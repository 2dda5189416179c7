//! A kernel that counts and samples its own code.
//!
//! Where CPUID shows a PMU, `payload` runs in ring 0 on the real one. Elsewhere the very same code
//! runs under `monitor`, which answers its instructions from the simulator.
//!
//! On the command line, `cpu=PRESET` picks the simulated processor, `cpu=real` refuses to simulate,
//! and `x2apic` makes the driver reach a simulated APIC through MSRs.

#![no_std]
#![no_main]

mod heap;
mod monitor;
mod payload;

use core::ptr::NonNull;
use kernel::traps::{self, Frame, RING_0_CODE, Trap};
use kernel::{StartInfo, exit, println};
use pmu_bare::{Apic, Processor};
use pmu_core::{Capabilities, Enumeration, Hardware};
use pmu_sim::Machine;

const SPURIOUS_VECTOR: usize = 0xF0;
const APIC_ENABLED: u32 = 1 << 8;

#[unsafe(no_mangle)]
extern "C" fn kernel_main(start: &StartInfo) -> ! {
    // SAFETY: this is the start of ring 0. Physical memory is mapped to itself, and firmware leaves
    // the APIC in xAPIC mode.
    let (xapic, processor) = unsafe {
        traps::init();
        let apic = Apic::detect(|address| {
            NonNull::new(address as *mut u8).expect("the APIC has an address")
        });
        let Apic::XApic(xapic) = apic else { panic!("firmware has turned x2APIC on") };
        // Until it is enabled, an APIC keeps its entries masked.
        xapic.add(SPURIOUS_VECTOR).cast::<u32>().write_volatile(APIC_ENABLED | 0xFF);
        (xapic, Processor::new(apic))
    };
    let real =
        Capabilities::expected(Enumeration::read(&|leaf, subleaf| processor.cpuid(leaf, subleaf)));
    let preset = match (start.command_line().find_map(|word| word.strip_prefix("cpu=")), real) {
        (Some("real"), _) | (None, Ok(_)) => on_real_pmu(Apic::XApic(xapic)),
        (Some(preset), _) => preset,
        (None, Err(why)) => {
            println!("No PMU: {why}.");
            "icelake"
        }
    };
    let Some(machine) = Machine::preset(preset) else {
        println!("There is no preset `{preset}`. There are: {:?}", Machine::PRESETS);
        exit(false)
    };
    println!("Running in ring 1, on a simulated {preset}.");
    let apic = if start.command_line().any(|word| word == "x2apic") {
        Apic::X2Apic
    } else {
        Apic::XApic(xapic)
    };
    // SAFETY: this is ring 0, and `xapic` is the enabled APIC's page.
    unsafe { monitor::run(machine, xapic, apic) }
}

fn on_real_pmu(apic: Apic) -> ! {
    extern "C" fn on_protection_fault(frame: &mut Frame) {
        frame.rip = pmu_bare::recover(frame.rip).unwrap_or_else(|| panic!("#GP: {frame:x?}"));
    }
    println!("Running in ring 0, on the real processor.");
    // SAFETY: nothing traps yet, and everything runs in ring 0.
    unsafe {
        traps::set_handler(Trap::Protection, RING_0_CODE, on_protection_fault);
        traps::set_handler(Trap::Nmi, RING_0_CODE, payload::on_nmi);
        payload::run(apic)
    }
}

#[panic_handler]
fn panic(info: &core::panic::PanicInfo<'_>) -> ! {
    println!("{info}");
    exit(false)
}
