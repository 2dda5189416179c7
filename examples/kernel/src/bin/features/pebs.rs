//! Precise samples of a loop that fills an array, with their data addresses and registers.

use crate::{Cpu, let_others_run, say};
use core::arch::naked_asm;
use core::sync::atomic::{AtomicU64, Ordering::Relaxed};
use kernel::cpus;
use pmu_core::{Details, Error, Event, PinnedMemory, Precision, builtin};

/// The size of each CPU's debug store.
pub const MEMORY: usize = 64 << 10;
const WORDS: usize = 16_384;
/// Prime, so that the samples of instructions go round the loop.
const PERIOD: u64 = 2003;
/// RSI's place among a sample's registers.
const RSI: usize = 6;

#[unsafe(no_mangle)]
static ARRAYS: [[AtomicU64; WORDS]; cpus::MOST] = [const { [const { AtomicU64::new(0) }; _] }; _];

/// Stores to each word of the array, from the last to the first, with three instructions for each.
#[unsafe(naked)]
#[unsafe(no_mangle)]
extern "C" fn fill(array: &[AtomicU64; WORDS]) {
    naked_asm!(
        "mov esi, {words}",
        "2: mov [rdi + 8 * rsi - 8], rsi",
        "dec rsi",
        "jnz 2b",
        "ret",
        words = const WORDS,
    )
}

pub fn run(cpu: &Cpu, debug_store: PinnedMemory) -> Result<(), Error> {
    cpu.pmu.enable_pebs(debug_store)?;
    sample(cpu, "instruction", Event::INSTRUCTIONS.exact())?;
    let stores = builtin::find("mem-stores").expect("the event is built in");
    sample(cpu, "store", Event::named(stores).with_memory())
}

fn sample(cpu: &Cpu, name: &str, event: Event) -> Result<(), Error> {
    cpu.pmis.store(0, Relaxed);
    let event = cpu.pmu.open(event.period(PERIOD).precise(Precision::ExactIp).with_registers())?;
    let_others_run();
    fill(&ARRAYS[cpus::current()]);
    let totals = cpu.pmu.close(event)?.samples;
    say!("{name}s: {} samples, {} lost, {} PMIs", totals.kept, totals.lost, cpu.pmis.load(Relaxed));

    let mut details = Details::new();
    while let Some(sample) = cpu.pmu.next_sample(&mut details) {
        let Some((state, registers)) = sample.interrupted.zip(details.registers()) else {
            continue;
        };
        let (ip, rsi) = (state.ip, registers.general[RSI]);
        match sample.access.and_then(|access| access.address) {
            Some(address) => say!("{name} at {ip:#x}, with RSI {rsi}, to {address:#x}"),
            None => say!("{name} at {ip:#x}, with RSI {rsi}"),
        }
    }
    Ok(())
}
