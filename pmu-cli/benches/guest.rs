//! Times `gzip -9` under Debian's kernel and perf in `pmu qemu`, against the same job in plain QEMU.
//!
//! `cargo bench -p pmu-cli --bench guest -- [CPU...]`. It needs what the guest tests need. The time is that
//! which QEMU and `pmu` together spend on a processor while the job runs.

#[path = "../tests/guest/distribution.rs"]
#[expect(dead_code, reason = "the benchmark builds no program")]
mod distribution;

use distribution::{COMMAND_LINE, Linux};
use procfs_core::FromRead;
use procfs_core::process::Stat;
use std::ffi::OsString;
use std::io::{BufRead, BufReader};
use std::process::{Command, ExitCode, Stdio};

/// The jobs of `scripts/speed`, each with the most that it is meant to take, as a multiple of plain QEMU's time.
const JOBS: [(&str, f64); 4] = [("stat", 2.0), ("record", 3.0), ("branches", 8.0), ("trace", 10.0)];
/// Each job runs so many times, and the shortest counts. The first also has to translate its code.
const RUNS: usize = 3;
/// gzip takes about 700 million instructions for so much.
const BYTES: u32 = 800_000;
/// The memory may grow by this factor from the end of a job's first run to the end of its last.
const MOST_GROWTH: f64 = 1.1;
/// What `pmu qemu` gives QEMU, less the monitor and the plugin.
const PLAIN: &str = "-nodefaults -no-reboot -machine smm=off -m 512M -display none -serial stdio \
                     -cpu max,vendor=GenuineIntel,la57=off -icount shift=0,sleep=off";
const TICKS_PER_SECOND: f64 = 100.0;
const PAGES_PER_MIB: f64 = 256.0;

/// What a process and its children have used so far.
#[derive(Clone, Copy, Default)]
struct Usage {
    seconds: f64,
    mebibytes: f64,
}

fn usage_of(pid: u32) -> Usage {
    let stat = Stat::from_file(format!("/proc/{pid}/stat")).unwrap();
    let own = Usage {
        seconds: (stat.utime + stat.stime) as f64 / TICKS_PER_SECOND,
        mebibytes: stat.rss as f64 / PAGES_PER_MIB,
    };
    let children = std::fs::read_to_string(format!("/proc/{pid}/task/{pid}/children")).unwrap();
    children.split_whitespace().map(|child| usage_of(child.parse().unwrap())).fold(
        own,
        |all, child| Usage {
            seconds: all.seconds + child.seconds,
            mebibytes: all.mebibytes + child.mebibytes,
        },
    )
}

/// Boots, and gives the time of each run of each job, with the memory at its end.
fn measure(linux: &Linux, mut command: Command, dashes: &str, jobs: &[&str]) -> Vec<[Usage; RUNS]> {
    let list = Vec::from_iter(jobs.iter().flat_map(|job| [*job; RUNS])).join(",");
    command.arg(format!("{dashes}kernel")).arg(&linux.kernel);
    command.arg(format!("{dashes}initrd")).arg(linux.initrd());
    command.arg(format!("{dashes}append")).arg(format!("{COMMAND_LINE} BYTES={BYTES} JOBS={list}"));
    let mut child = command.stdin(Stdio::null()).stdout(Stdio::piped()).spawn().unwrap();
    let (mut runs, mut start) = (Vec::new(), Usage::default());
    for line in BufReader::new(child.stdout.take().unwrap()).lines().map(Result::unwrap) {
        match line.trim() {
            "@begin" => start = usage_of(child.id()),
            "@end" => {
                let end = usage_of(child.id());
                runs.push(Usage { seconds: end.seconds - start.seconds, ..end });
            }
            line => assert!(!line.starts_with("@failed"), "{line}"),
        }
    }
    assert!(
        child.wait().unwrap().success() && runs.len() == jobs.len() * RUNS,
        "the guest did not finish"
    );
    runs.as_chunks().0.to_vec()
}

fn shortest(runs: &[Usage]) -> f64 {
    runs.iter().map(|run| run.seconds).fold(f64::INFINITY, f64::min)
}

fn main() -> ExitCode {
    let (flags, mut cpus): (Vec<_>, Vec<_>) =
        std::env::args().skip(1).partition(|it| it == "--bench");
    // `cargo test --all-targets` runs this too, without the flag.
    if flags.is_empty() {
        return ExitCode::SUCCESS;
    }
    if cpus.is_empty() {
        cpus.push("skylake".into());
    }
    let linux = Linux::new("6.12", "speed");
    let qemu = std::env::var_os("PMU_QEMU_SYSTEM").unwrap_or(OsString::from("qemu-system-x86_64"));
    let mut plain = Command::new(qemu);
    plain.args(PLAIN.split_whitespace());
    let plain = shortest(&measure(&linux, plain, "-", &["plain"])[0]);
    println!("{:26} {plain:6.2} s", "plain QEMU");

    let mut status = ExitCode::SUCCESS;
    for cpu in cpus {
        let mut pmu = Command::new(env!("CARGO_BIN_EXE_pmu"));
        pmu.args(["qemu", "--cpu", &cpu]);
        for ((job, most), runs) in
            JOBS.iter().zip(measure(&linux, pmu, "--", &JOBS.map(|job| job.0)))
        {
            let (seconds, [first, .., last]) = (shortest(&runs), runs.map(|run| run.mebibytes));
            let ratio = seconds / plain;
            println!(
                "{cpu:16} {job:9} {seconds:6.2} s {ratio:5.1}x of {most:2}   {first:4.0} MiB, then {last:4.0}{}",
                if ratio > *most { "  too slow" } else { "" }
            );
            if last > first * MOST_GROWTH {
                status = ExitCode::FAILURE;
            }
        }
    }
    status
}
