//! A kernel that panics three calls deep after an indirect jump, and dumps its flight recorder.
//!
//! No walk of the stack could show that jump, since `dispatch` leaves no frame. Each CPU has its own
//! recorder, and one of them panics.
//!
//! | On the command line | Does |
//! |---|---|
//! | `callback` | Panics inside the driver, from an overflow callback in the NMI's handler |
//! | `second` | Panics on the second CPU |
//! | `x2apic` | Reaches the APIC through MSRs |

#![no_std]
#![no_main]

use core::hint::black_box;
use core::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use kernel::traps::{self, Frame, Trap};
use kernel::{StartInfo, apic, console, cpus, println};
use pmu_bare::{Apic, Processor, Profiler, find_image};
use pmu_core::{Event, Interrupted, PhysicalAddress, PinnedMemory, ProfilerConfig};

static PROFILER: Profiler<{ cpus::MOST }, 64> = Profiler::new();
static COUNTED: [Event; 2] = [Event::INSTRUCTIONS, Event::BRANCHES];
static WITH_CALLBACK: [Event; 1] = [Event::INSTRUCTIONS
    .period(20_011)
    .on_overflow(&|_| _ = black_box(dispatch(black_box(READ), last_offset())))];
static PANICKING_CPU: AtomicUsize = AtomicUsize::new(0);

/// 16 KiB of trace, its table, and its log of changed code.
#[repr(align(4096))]
struct TraceMemory([AtomicU64; 6 * 512]);
static TRACES: [TraceMemory; cpus::MOST] =
    [const { TraceMemory([const { AtomicU64::new(0) }; _]) }; _];

const READ: usize = 1;
static SYSTEM_CALLS: [fn(usize) -> usize; 2] = [sys_size, sys_read];
static SECTORS: [usize; 8] = [17, 18, 19, 40, 41, 42, 43, 90];

#[unsafe(no_mangle)]
extern "C" fn kernel_main(start: &StartInfo) -> ! {
    PANICKING_CPU.store(start.has("second").into(), Relaxed);
    // SAFETY: this is the start of ring 0.
    unsafe { cpus::run_on_all(&|cpu| work(cpu, start)) };
    kernel::exit(false)
}

#[inline(never)]
fn work(cpu: usize, start: &StartInfo) {
    let has_callback = start.has("callback");
    // SAFETY: this is ring 0, and both handlers are in place before the driver starts. Physical
    // memory is mapped to itself, and this CPU alone uses its part of `TRACES`.
    let (processor, memory, image) = unsafe {
        traps::set_handler(Trap::Protection, on_protection_fault);
        traps::set_handler(Trap::Nmi, on_nmi);
        apic::choose_mode(start);
        let processor = Processor::new(Apic::detect_at_offset(0));
        let memory =
            PinnedMemory::new(&TRACES[cpu].0, PhysicalAddress(&raw const TRACES[cpu] as u64));
        (processor, memory, find_image(kernel::build_id_note()))
    };
    let config = ProfilerConfig::new().flight_recorder(true).image(image);
    let config = config.events(if has_callback { &WITH_CALLBACK } else { &COUNTED });
    // The CPU that panics starts last. So the other's recorder runs, and the console is free.
    let starts_last = cpu == PANICKING_CPU.load(Relaxed);
    starts_last.then(cpus::barrier);
    let started = PROFILER.start(cpu, processor, &config, Some(memory)).expect("it starts");
    println!("CPU {cpu}: {started}");
    (!starts_last).then(cpus::barrier);

    for offset in (0..4096).step_by(if has_callback { 1 } else { 512 }) {
        black_box(dispatch(black_box(READ), offset));
    }
    black_box(dispatch(black_box(READ), last_offset()));
}

/// On the CPU that panics, this is past the end of the file.
fn last_offset() -> usize {
    4095 + usize::from(cpus::current() == PANICKING_CPU.load(Relaxed))
}

#[inline(never)]
fn dispatch(call: usize, argument: usize) -> usize {
    SYSTEM_CALLS[call](argument)
}

fn sys_size(_: usize) -> usize {
    SECTORS.len() * 512
}

fn sys_read(offset: usize) -> usize {
    read_file(offset) + 1
}

#[inline(never)]
fn read_file(offset: usize) -> usize {
    read_block(offset / 512) + offset % 512
}

#[inline(never)]
fn read_block(block: usize) -> usize {
    find_sector(block) * 512
}

#[inline(never)]
fn find_sector(block: usize) -> usize {
    SECTORS[block]
}

extern "C" fn on_nmi(frame: &mut Frame) {
    PROFILER.handle_pmi(cpus::current(), Interrupted::from_frame(frame.rip, frame.cs, frame.rsp));
}

extern "C" fn on_protection_fault(frame: &mut Frame) {
    frame.rip = pmu_bare::recover(frame.rip).unwrap_or_else(|| panic!("#GP: {frame:x?}"));
}

#[panic_handler]
fn panic(info: &core::panic::PanicInfo<'_>) -> ! {
    PROFILER.dump(cpus::current(), info, console::write);
    println!("Bytes of stack: NMI {}", traps::stack_used(Trap::Nmi));
    // To panic is what this kernel is for.
    kernel::exit(true)
}
