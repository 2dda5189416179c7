//! Times Debian's kernel and perf under `pmu qemu`, against the same boot in plain QEMU.
//!
//! `cargo bench -p pmu-cli --bench guest -- [CPU...]`. It needs what the guest tests need. Plain QEMU
//! has no PMU, so there perf gives up at once, and the guest has less to do.

#[path = "../tests/guest/distribution.rs"]
mod distribution;

use distribution::{COMMAND_LINE, Linux, output_of};
use std::ffi::OsString;
use std::process::{Command, ExitCode};
use std::time::Instant;

const USUAL_CPUS: [&str; 3] = ["skylake", "icelake", "sapphirerapids"];
const MOST_RATIO: f64 = 3.0;
/// What `pmu qemu` gives QEMU, less the monitor and the plugin.
const PLAIN: &str = "-nodefaults -no-reboot -machine smm=off -m 512M -display none -serial stdio \
                     -cpu max,vendor=GenuineIntel,x2apic=off,la57=off -icount shift=0,sleep=off";

fn main() -> ExitCode {
    let (flags, mut cpus): (Vec<_>, Vec<_>) =
        std::env::args().skip(1).partition(|it| it == "--bench");
    // `cargo test --all-targets` runs this too, without the flag.
    if flags.is_empty() {
        return ExitCode::SUCCESS;
    }
    if cpus.is_empty() {
        cpus = USUAL_CPUS.map(String::from).into();
    }
    let scratch = tempfile::tempdir().unwrap();
    let linux = Linux::assemble(scratch.path());
    let boot = |command: &mut Command, dashes: &str| {
        command.arg(format!("{dashes}kernel")).arg(&linux.kernel);
        command.arg(format!("{dashes}initrd")).arg(&linux.initrd);
        let (start, cpu_before) = (Instant::now(), cpu_seconds_of_children());
        let console = output_of(command.arg(format!("{dashes}append")).arg(COMMAND_LINE));
        assert!(console.contains("dmesg: "), "the guest did not finish:\n{console}");
        (start.elapsed().as_secs_f64(), cpu_seconds_of_children() - cpu_before)
    };

    let qemu = std::env::var_os("PMU_QEMU_SYSTEM").unwrap_or(OsString::from("qemu-system-x86_64"));
    let (plain, plain_cpu) = boot(Command::new(qemu).args(PLAIN.split_whitespace()), "-");
    println!("{:16} {plain:5.1} s        {plain_cpu:5.1} s of CPU", "plain QEMU");
    let mut status = ExitCode::SUCCESS;
    for cpu in cpus {
        let mut pmu = Command::new(env!("CARGO_BIN_EXE_pmu"));
        let (ours, our_cpu) = boot(pmu.args(["qemu", "--cpu", &cpu]), "--");
        let (ratio, cpu_ratio) = (ours / plain, our_cpu / plain_cpu);
        println!("{cpu:16} {ours:5.1} s {ratio:5.2}x {our_cpu:5.1} s of CPU {cpu_ratio:5.2}x");
        if ratio > MOST_RATIO {
            status = ExitCode::FAILURE;
        }
    }
    status
}

fn cpu_seconds_of_children() -> f64 {
    const TICKS_PER_SECOND: f64 = 100.0;
    let stat = std::fs::read_to_string("/proc/self/stat").unwrap();
    // After the name come the state and twelve more fields, and then cutime and cstime.
    let fields = stat.rsplit_once(") ").unwrap().1.split(' ').skip(13).take(2);
    fields.map(|ticks| ticks.parse::<f64>().unwrap()).sum::<f64>() / TICKS_PER_SECOND
}
