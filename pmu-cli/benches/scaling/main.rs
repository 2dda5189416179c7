//! Gives each reader an input, and then ten times as much, and compares the processor times. It
//! fails if a ratio is above 20. Arguments choose cases by a part of their names.

mod cases;
#[path = "../../tests/limits/inputs.rs"]
mod inputs;

use cases::{CASES, Case};
use std::process::{Command, ExitCode, Stdio};

/// Linear work comes to 18 where a table outgrows the caches, and quadratic work to 100.
const WORST_RATIO: f64 = 20.0;
/// The smaller input grows until it takes so many seconds more than the smallest does.
const ENOUGH: f64 = 0.04;

/// The processor time, in seconds, of all the children that have ended.
fn children_time() -> f64 {
    // SAFETY: the structure holds only numbers, and the call writes nothing else.
    let usage = unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_CHILDREN, &raw mut usage);
        usage
    };
    [usage.ru_utime, usage.ru_stime]
        .iter()
        .map(|it| it.tv_sec as f64 + it.tv_usec as f64 / 1e6)
        .sum()
}

/// The least of so many runs.
fn time(case: &Case, size: u64, runs: usize) -> f64 {
    let directory = tempfile::tempdir().unwrap();
    for (name, bytes) in (case.files)(size) {
        let path = directory.path().join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, bytes).unwrap();
    }
    let run = |line: &str| {
        let mut shell = Command::new("bash");
        shell.args([
            "-c",
            &format!("pmu() {{ \"$0\" \"$@\"; }}; {line}"),
            env!("CARGO_BIN_EXE_pmu"),
        ]);
        let before = children_time();
        let output = shell.current_dir(&directory).stdout(Stdio::null()).output().unwrap();
        assert!(
            output.status.success(),
            "{}: {}",
            case.name,
            String::from_utf8_lossy(&output.stderr)
        );
        children_time() - before
    };
    let (preparation, line) = case.line.split_once(" && ").unwrap_or((":", case.line));
    run(preparation);
    (0..runs).map(|_| run(line)).fold(f64::MAX, f64::min)
}

fn main() -> ExitCode {
    let wanted: Vec<_> = std::env::args().skip(1).filter(|it| !it.starts_with('-')).collect();
    let is_wanted =
        |case: &&Case| wanted.is_empty() || wanted.iter().any(|it| case.name.contains(it));
    let mut status = ExitCode::SUCCESS;
    println!("{:48}{:>10}{:>9}{:>9}{:>7}", "Input", "N", "N, ms", "10 N, ms", "Ratio");
    for case in CASES.iter().filter(is_wanted) {
        let (start_up, mut size) = (time(case, 1, 2), 100);
        while size * 10 < case.most && time(case, size, 1) < start_up + ENOUGH {
            size = (size * 3).min(case.most / 10);
        }
        let measure = |runs| [size, 10 * size].map(|size| time(case, size, runs) - start_up);
        // Near its limit an input may still take too little time to measure.
        let ratio = |[small, large]: [f64; 2]| large / small.max(ENOUGH / 10.0);
        // Noise only ever adds time, so a bad ratio is measured again, with more care.
        let times =
            Some(measure(1)).filter(|&it| ratio(it) <= WORST_RATIO).unwrap_or_else(|| measure(3));
        let ([small, large], ratio) = (times.map(|it| 1000.0 * it), ratio(times));
        let flag = if ratio > WORST_RATIO { "  too slow" } else { "" };
        println!("{:48}{size:10}{small:9.0}{large:9.0}{ratio:7.1}{flag}", case.name);
        if ratio > WORST_RATIO {
            status = ExitCode::FAILURE;
        }
    }
    status
}
