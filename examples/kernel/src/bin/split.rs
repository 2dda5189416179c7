//! A kernel whose profile is known: on each CPU, `hot` has 75% of the work and `warm` 25%.
//!
//! | On the command line | Does |
//! |---|---|
//! | `x2apic` | Reaches the APIC through MSRs |
//! | `vector` | Takes the PMI as an ordinary vector |
//! | `lbr` | Takes stacks from the LBR, and has no other unwinder |
//! | `precise` | Samples by PEBS |
//! | `binary` | Writes the log in binary |
//! | `cli` | Runs `warm` with interrupts off, where the timer cannot see it |
//! | `ticks=N` | Ends after so many ticks of the timer on each CPU |
//!
//! A simulated PMU is exact, so on one of those a single round of the work is enough.

#![no_std]
#![no_main]

use core::arch::asm;
use core::hint::black_box;
use core::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};
use kernel::traps::{self, Frame, Trap};
use kernel::{StartInfo, apic, console, cpus, println};
use pmu_bare::{Apic, Processor, Profiler, find_image, walk_frames};
use pmu_core::{Event, Hardware, Interrupted, LogFormat, Pmi, Precision, ProfilerConfig};
use pmu_core::{PhysicalAddress, PinnedMemory};

static PROFILER: Profiler<{ cpus::MOST }> = Profiler::new();
static EVENTS: [Event; 2] = [Event::INSTRUCTIONS.period(2003), Event::BRANCHES];
static PRECISE: [Event; 1] = [Event::INSTRUCTIONS.period(2003).precise(Precision::ExactIp)];
static RECORDS: [[AtomicU64; 8192]; cpus::MOST] = [const { [const { AtomicU64::new(0) }; _] }; _];
static TICKS: [AtomicU32; cpus::MOST] = [const { AtomicU32::new(0) }; _];

#[unsafe(no_mangle)]
extern "C" fn kernel_main(start: &StartInfo) -> ! {
    let (config, is_precise) = (config(start), start.has("precise"));
    let ticks = start.value("ticks").map_or(1000, |it| it.parse().expect("ticks is a number"));
    let hides_warm = start.has("cli");
    let work = |cpu: usize| {
        // SAFETY: this is ring 0, and interrupts are off until each has its handler. Physical
        // memory is mapped to itself, and this CPU alone uses its part of `RECORDS`.
        let (processor, memory) = unsafe {
            traps::set_handler(Trap::Protection, on_protection_fault);
            traps::set_handler(Trap::Nmi, on_nmi);
            traps::set_handler(Trap::Performance, on_vector);
            traps::set_handler(Trap::Timer, on_timer);
            apic::choose_mode(start);
            let processor = Processor::new(Apic::detect_at_offset(0));
            let memory =
                PinnedMemory::new(&RECORDS[cpu], PhysicalAddress(&raw const RECORDS[cpu] as u64));
            apic::start_timer(997);
            x86::irq::enable();
            (processor, memory)
        };
        let is_simulated = processor.is_simulated();
        let config = match config.clone() {
            config if is_precise => config.events(&PRECISE),
            config if is_simulated => config.events(&EVENTS),
            config => config,
        };
        let started =
            PROFILER.start(cpu, processor, &config, Some(memory)).expect("the profiler starts");
        let is_exact = is_simulated && started.why_timer.is_none();
        if is_exact {
            round(25_000, hides_warm);
        }
        TICKS[cpu].store(0, Relaxed);
        while !is_exact && TICKS[cpu].load(Relaxed) < ticks {
            // Rounds of one length could keep time with the timer.
            round(20_000 + u64::from(TICKS[cpu].load(Relaxed) % 101) * 200, hides_warm);
        }
        PROFILER.stop(cpu).expect("the profiler has started");
        println!("CPU {cpu}: {started}");
    };
    // SAFETY: this is the start of ring 0.
    unsafe { cpus::run_on_all(&work) };
    PROFILER.finish(console::write);
    let [timer, nmi, vector] = [Trap::Timer, Trap::Nmi, Trap::Performance].map(traps::stack_used);
    println!("Bytes of stack: timer {timer}, NMI {nmi}, vector {vector}");
    kernel::exit(true)
}

fn config(start: &StartInfo) -> ProfilerConfig {
    let pmi = if start.has("vector") { Pmi::Vector(Trap::Performance as u8) } else { Pmi::Nmi };
    let format = if start.has("binary") { LogFormat::Binary } else { LogFormat::Text };
    // SAFETY: the note stays mapped.
    let image = unsafe { find_image(kernel::build_id_note()) };
    let config = ProfilerConfig::new().options(|it| it.pmi(pmi)).format(format).image(image);
    if start.has("lbr") {
        return config.stacks_by_lbr(true);
    }
    // SAFETY: the kernel's code and stacks stay mapped.
    config
        .stacks(&|state, frame| unsafe { walk_frames(state, |_| kernel::readable_memory(), frame) })
}

#[inline(never)]
fn round(turns: u64, hides_warm: bool) {
    hot(turns);
    if hides_warm {
        // SAFETY: this is ring 0, and the handlers are in place.
        unsafe { asm!("cli") };
    }
    warm(turns);
    // SAFETY: as above.
    unsafe { asm!("sti", "nop") };
}

#[inline(never)]
fn hot(turns: u64) {
    spin(black_box(3 * turns));
}

#[inline(never)]
fn warm(turns: u64) {
    spin(black_box(turns));
}

/// An emulator runs a loop more slowly if it crosses a page, so this one is aligned.
#[inline(always)]
fn spin(turns: u64) {
    // SAFETY: it changes only its own register and the flags.
    unsafe { asm!(".p2align 4", "2: dec {0}", "jnz 2b", inout(reg) turns => _, options(nostack)) };
}

fn state(frame: &Frame) -> Interrupted {
    Interrupted::from_frame(frame.rip, frame.cs, frame.rsp).with_frame_pointer(frame.rbp())
}

extern "C" fn on_timer(frame: &mut Frame) {
    TICKS[cpus::current()].fetch_add(1, Relaxed);
    PROFILER.tick(cpus::current(), state(frame));
    apic::end_interrupt();
}

extern "C" fn on_nmi(frame: &mut Frame) {
    PROFILER.handle_pmi(cpus::current(), state(frame));
}

extern "C" fn on_vector(frame: &mut Frame) {
    PROFILER.handle_pmi(cpus::current(), state(frame));
    apic::end_interrupt();
}

extern "C" fn on_protection_fault(frame: &mut Frame) {
    frame.rip = pmu_bare::recover(frame.rip).unwrap_or_else(|| panic!("#GP: {frame:x?}"));
}

#[panic_handler]
fn panic(info: &core::panic::PanicInfo<'_>) -> ! {
    kernel::fail(info)
}
