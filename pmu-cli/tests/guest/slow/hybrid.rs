//! Linux on eight CPUs of two kinds.

use crate::guest::console::Console;
use crate::guest::distribution::Linux;

#[test]
#[ignore = "needs qemu-system-x86, gcc, and apt for Debian's kernel"]
fn each_cpu_of_a_hybrid_machine_counts_and_samples_with_its_own_pmu() {
    let linux = Linux::new("6.12", "hybrid").with_program("loop.s", &[]);
    let machine = ["--cpu", "alderlake-p", "--smp", "4", "--add-cpus", "4:alderlake-e"];
    let console = Console::of(&linux, "nmi_watchdog=0", &machine, &[]);
    assert_eq!(Vec::from_iter(console.results("cpus")), ["0-3", "4-7"]);
    assert_eq!(console.counts("counts"), [20_000_000; 2]);
    // The instructions before the loop decide whether a twentieth sample falls into it.
    let samples = console.tallies("samples");
    assert_eq!(samples.len(), 8, "{samples:?}");
    assert!(samples.iter().all(|(count, _)| (19..=20).contains(count)), "{samples:?}");
}
