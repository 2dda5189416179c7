//! Tests a driver that is not ours: its real RDMSR and WRMSR are answered by the simulator.

use pmu_core::Ring;
use pmu_sim::{Machine, Simulator};
use x86::msr::{IA32_A_PMC0, IA32_PERFEVTSEL0, rdmsr, wrmsr};

const COUNT_USER_INSTRUCTIONS: u64 = 0x41_00C0;

/// Counts from `start` while `work` runs.
///
/// # Safety
/// It must run in ring 0, or where its instructions are trapped.
unsafe fn count_from(start: u64, work: impl FnOnce()) -> u64 {
    // SAFETY: the caller says that these instructions may run.
    unsafe {
        wrmsr(IA32_A_PMC0, start);
        wrmsr(IA32_PERFEVTSEL0, COUNT_USER_INSTRUCTIONS);
        work();
        rdmsr(IA32_A_PMC0)
    }
}

fn main() {
    // The second start is a common bug: a negative value that is not masked to the counter's width.
    for (preset, start) in [("skylake", 0), ("skylake", 1000u64.wrapping_neg()), ("nehalem", 0)] {
        let cpu = Simulator::new(Machine::preset(preset).expect("it is a preset"));
        // SAFETY: `trap` answers the instructions.
        let driver = || unsafe { count_from(start, || cpu.run(42, Ring::User)) };
        match pmu_host::trap(&cpu, |_| None, driver) {
            Ok(count) => println!("{preset}: counted {count}"),
            Err(fault) => println!("{preset}: #GP {fault}"),
        }
    }
}
