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
    assert_eq!(console.counts("counts"), [20_000_000; 8]);
    let samples = console.tallies("samples");
    let expected = Vec::from_iter((0..8).map(|cpu| format!("[00{cpu}]")));
    assert_eq!(samples, Vec::from_iter(expected.iter().map(|cpu| (19, &**cpu))));
}
