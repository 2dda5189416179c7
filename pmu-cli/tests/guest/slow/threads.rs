//! Threaded programs on four CPUs, under Debian's perf and rr.

use crate::guest::console::{Console, releases_and_cpus};
use crate::guest::distribution::Linux;

fn boot(linux: &Linux, cpu: &str) -> Console {
    Console::of(linux, "nmi_watchdog=0", &["--cpu", cpu, "--smp", "4"], &[])
}

#[test]
#[ignore = "needs qemu-system-x86, gcc, and apt for Debian's kernel"]
fn the_counts_of_four_cpus_are_exact_in_sum() {
    for (release, cpu) in releases_and_cpus("6.1", "skylake") {
        let console = boot(&Linux::new(&release, "threads").with_program("threads.s", &[]), &cpu);
        assert_eq!(console.counts("stat"), [16_000_268, 8_000_061]);
        // Each CPU runs 40 periods. Each of the four threads may end with a part of one left over.
        let (samples, cpus): (Vec<_>, Vec<_>) = console.tallies("samples").into_iter().unzip();
        assert_eq!(cpus, ["[000]", "[001]", "[002]", "[003]"]);
        assert!(samples.iter().all(|count| (36..=40).contains(count)), "{samples:?}");
    }
}

/// rr compares the count of branches and all registers at each event, and stops if one differs.
#[test]
#[ignore = "needs qemu-system-x86, gcc, and apt for Debian's kernel and rr"]
fn rr_replays_a_race_as_it_was_recorded() {
    for (release, cpu) in releases_and_cpus("6.12", "skylake") {
        let linux = Linux::new(&release, "rr")
            .with_debian(&format!("rr-{release}"))
            .with_program("racing.c", &["-O1", "-pthread", "-Wall", "-Wextra", "-Werror"]);
        let console = boot(&linux, &cpu);
        assert!(console.results("recorded").eq(console.results("replayed")));
        // Four threads that were never preempted would make four switches.
        let switches = console.counts("recorded");
        assert!(switches.len() == 2 && switches.iter().all(|&count| count > 4), "{switches:?}");
    }
}
