//! A kernel that counts and samples its own code, and checks the results. It fails with no PMU.
//!
//! With `x2apic` on the command line, it reaches its APIC through MSRs.

#![no_std]
#![no_main]

use core::arch::naked_asm;
use core::sync::atomic::{AtomicU64, Ordering::Relaxed};
use kernel::traps::{self, Frame, Trap};
use kernel::{StartInfo, apic, exit, println};
use pmu_bare::{Apic, Processor};
use pmu_core::{Error, Event, Hardware, Interrupted, Options, Pmi, Pmu};

/// Prime, so that it does not keep time with the loops.
const PERIOD: u64 = 2003;
const LOOP_BYTES: u64 = 8;

static PMU: Pmu<Processor, 4, 256> = Pmu::new();
static OUR_NMIS: AtomicU64 = AtomicU64::new(0);

#[unsafe(no_mangle)]
extern "C" fn kernel_main(start: &StartInfo) -> ! {
    // SAFETY: this is the start of ring 0, both handlers are in place before the driver starts, and
    // physical memory is mapped to itself.
    let processor = unsafe {
        traps::init();
        traps::set_handler(Trap::Protection, on_protection_fault);
        traps::set_handler(Trap::Nmi, on_nmi);
        apic::enable();
        apic::choose_mode(start);
        Processor::new(Apic::detect_at_offset(0))
    };
    if processor.is_simulated() {
        println!("The PMU is simulated.");
    }
    let passed = PMU.init(processor, Options::new().pmi(Pmi::Nmi)).and_then(|found| {
        println!(
            "{:?}, perfmon version {}, counters {}",
            found.microarch,
            found.cpuid.perfmon_version,
            found.usable_counters()
        );
        let passed = count()? & sample()?;
        match PMU.request_freeze(true) {
            Ok(form) => println!("Freeze-on-PMI: {form:?}"),
            Err(error) => println!("{error}"),
        }
        Ok(passed)
    });
    match passed {
        Ok(true) => println!("PASS"),
        Ok(false) => println!("FAIL"),
        Err(error) => println!("{error}"),
    }
    exit(passed == Ok(true))
}

/// Runs two instructions, one of them a branch, `turns` times. Each `ID` makes a copy.
#[unsafe(naked)]
extern "C" fn spin<const ID: u8>(turns: u64) {
    naked_asm!("2: dec rdi", "jnz 2b", "mov al, {id}", "ret", id = const ID)
}

/// The difference between a long loop and a short one leaves out the cost of measuring.
fn count() -> Result<bool, Error> {
    let measure = |turns| PMU.measure([Event::INSTRUCTIONS, Event::BRANCHES], || spin::<0>(turns));
    let (((), short), ((), long)) = (measure(1000)?, measure(11_000)?);
    let [instructions, branches] =
        [0, 1].map(|event| long[event].raw().wrapping_sub(short[event].raw()));
    println!(
        "10000 more turns of a loop: {instructions} more instructions, {branches} more branches"
    );
    // Silicon adds a few for each interrupt of a host or of firmware.
    Ok(instructions.abs_diff(20_000) <= 20 && branches.abs_diff(10_000) <= 10)
}

fn sample() -> Result<bool, Error> {
    let (hot, warm): (extern "C" fn(u64), extern "C" fn(u64)) = (spin::<1>, spin::<2>);
    let event = PMU.open(Event::INSTRUCTIONS.period(PERIOD))?;
    hot(75_000);
    warm(25_000);
    let totals = PMU.close(event)?;

    let mut found = [0u64; 2];
    for ip in PMU.drain().filter_map(|sample| Some(sample.interrupted?.ip)) {
        for (samples, function) in found.iter_mut().zip([hot, warm]) {
            *samples += u64::from(ip.wrapping_sub(function as usize as u64) < LOOP_BYTES);
        }
    }
    let (kept, nmis) = (totals.samples.kept, OUR_NMIS.load(Relaxed));
    let [hot_share, warm_share] = found.map(|samples| (samples * 100 + kept / 2) / kept.max(1));
    println!(
        "{} instructions, {nmis} NMIs, {kept} samples: {hot_share}% hot, {warm_share}% warm",
        totals.count
    );
    let all_accounted_for = kept == totals.count.raw() / PERIOD && nmis + 1 >= kept;
    Ok(all_accounted_for && hot_share.abs_diff(75) <= 2 && warm_share.abs_diff(25) <= 2)
}

extern "C" fn on_nmi(frame: &mut Frame) {
    let handled = PMU.handle_pmi(Interrupted::from_frame(frame.rip, frame.cs, frame.rsp));
    OUR_NMIS.fetch_add(handled.is_ours().into(), Relaxed);
}

extern "C" fn on_protection_fault(frame: &mut Frame) {
    frame.rip = pmu_bare::recover(frame.rip).unwrap_or_else(|| panic!("#GP: {frame:x?}"));
}

#[panic_handler]
fn panic(info: &core::panic::PanicInfo<'_>) -> ! {
    kernel::fail(info)
}
