//! Debian's kernel and perf, unmodified, as judges of counting, sampling and the LBR.

use super::console::{Console, releases_and_cpus};
use super::distribution::Linux;

#[test]
#[ignore = "needs qemu-system-x86, gcc, and apt for Debian's kernel"]
fn debian_counts_and_samples_with_its_own_driver() {
    for (release, cpu) in releases_and_cpus("6.1", "skylake") {
        let linux = Linux::new(&release, "counting").with_program("loop.s", &[]);
        let console = Console::of(&linux, "", &["--cpu", &cpu], &[]);
        assert_eq!(console.counts("stat")[1], 20_000_000);
        assert_eq!(console.tallies("samples"), [(250, "401005"), (249, "401007")]);
    }
}
