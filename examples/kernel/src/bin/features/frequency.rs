//! Sampling at a frequency, for which the driver takes the time-stamp counter's rate from CPUID.

use crate::{Cpu, say};
use core::hint::black_box;
use core::sync::atomic::Ordering::Relaxed;
use pmu_core::{Error, Event};

const HZ: u32 = 4000;
/// The period settles during so many samples, and then as many are timed.
const SAMPLES: usize = 20;

pub fn run(cpu: &Cpu) -> Result<(), Error> {
    cpu.pmis.store(0, Relaxed);
    let event = cpu.pmu.open(Event::CYCLES.frequency(HZ))?;
    while cpu.pmis.load(Relaxed) <= 2 * SAMPLES as u64 {
        black_box(());
    }
    cpu.pmu.close(event)?;
    let mut times = cpu.pmu.drain().map(|sample| sample.time);
    if let (Some(first), Some(last)) = (times.nth(SAMPLES), times.nth(SAMPLES - 1)) {
        say!("at {HZ} Hz: {} ticks between samples", (last - first) / SAMPLES as u64);
    }
    Ok(())
}
