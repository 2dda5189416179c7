//! Debian's kernel and perf, unmodified, as judges.

use super::distribution::{COMMAND_LINE, Linux};
use super::{pmu, replay};
use crate::fixture::Ran;

const LOOP: u64 = 20_000_000;
/// As in `programs/init`.
const PERIOD: u64 = 40_009;
const LOOP_BRANCH: &str = "0x401007/0x401005";

/// PMU_GUEST_CPUS names other processors, between spaces.
#[test]
#[ignore = "needs qemu-system-x86, gcc, linux-perf, and apt for Debian's kernel"]
fn debian_counts_and_samples_with_its_own_driver() {
    let scratch = tempfile::tempdir().unwrap();
    let (linux, trace) = (Linux::assemble(scratch.path()), scratch.path().join("trace"));
    for cpu in std::env::var("PMU_GUEST_CPUS").unwrap_or("skylake".into()).split_whitespace() {
        let mut command = pmu();
        command
            .args(["qemu", "--cpu", cpu, "--append", COMMAND_LINE])
            .arg("--trace-msr")
            .arg(&trace);
        let ran =
            Ran::of(command.arg("--kernel").arg(&linux.kernel).arg("--initrd").arg(&linux.initrd));
        let is_dull =
            |line: &&str| line.starts_with("dmesg") && !line.to_lowercase().contains("perf");
        ran.out.lines().filter(|line| !is_dull(line)).for_each(|line| println!("{cpu} {line}"));
        print!("{}", ran.err);
        assert_eq!(ran.status, 0);
        check_log(&ran);
        check_counts(&ran);
        check_samples(&ran);
        assert!(replay(cpu, &trace).len() > 1000);
    }
}

fn results<'a>(ran: &'a Ran, name: &'a str) -> impl Iterator<Item = &'a str> {
    ran.out.lines().filter_map(move |line| line.strip_prefix(name)?.strip_prefix(": "))
}

/// The lines of `uniq -c`.
fn tallies<'a>(ran: &'a Ran, name: &'a str) -> Vec<(u64, &'a str)> {
    let tally = |line: &'a str| {
        let (count, what) = line.trim().split_once(' ')?;
        Some((count.parse().ok()?, what.trim()))
    };
    results(ran, name).map(|line| tally(line).expect(line)).collect()
}

fn check_log(ran: &Ran) {
    let logged = |text: &str| results(ran, "dmesg").find(|line| line.contains(text));
    let announcement = logged("Intel PMU driver").expect("Linux found no Intel PMU");
    assert!(announcement.contains("full-width counters") && announcement.contains("LBR"));
    for complaint in ["unchecked MSR access", "NMI received for unknown reason", "WARNING: CPU"] {
        assert_eq!(logged(complaint), None);
    }
}

fn check_counts(ran: &Ran) {
    let count = |line: &str| line.split(',').next().unwrap().parse().expect(line);
    let counts: Vec<u64> = results(ran, "stat").map(count).collect();
    let [all, user, kernel] = counts[..] else { panic!("perf stat gave {counts:?}") };
    assert!(user.abs_diff(LOOP) <= LOOP / 100_000, "{user} instructions");
    assert!(kernel > 0);
    assert_eq!(user + kernel, all);
}

fn check_samples(ran: &Ran) {
    let in_loop = |(_, ip): &(u64, &str)| ip.starts_with("4010");
    let samples: u64 = tallies(ran, "samples").into_iter().filter(in_loop).map(|it| it.0).sum();
    assert!(samples.abs_diff(LOOP / PERIOD) * 100 <= LOOP / PERIOD, "{samples} samples");
    let hottest = tallies(ran, "branches").into_iter().max();
    assert_eq!(hottest.map(|(_, branch)| branch), Some(LOOP_BRANCH));
}
