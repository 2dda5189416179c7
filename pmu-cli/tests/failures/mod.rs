//! A full disk, a closed pipe or a signal destroys no earlier output, and leaves nothing behind.

mod disks;
mod outputs;
mod pipes;
mod signals;

use crate::fixture::Fixture;
use crate::guest::Tiny;
use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs;
use std::time::{Duration, Instant};

/// Each way to write the file `out` from a program.
const RUNNERS: [&str; 5] = [
    "pmu stat --engine step -o out ./loop",
    "pmu stat --engine step --json -o out ./loop",
    "pmu stat --engine step -x, -o out ./loop",
    "pmu record --engine step -c 10 -o out ./loop",
    "pmu record --engine step -e intel_pt//u -o out ./loop",
];

/// Each way to write it from a recording.
const CONVERTERS: [&str; 8] = [
    "pmu convert -f perf -o out",
    "pmu convert -f folded -o out",
    "pmu convert -f flamegraph -o out",
    "pmu convert -f pprof -o out",
    "pmu convert -f perfetto -o out",
    "pmu pt calls -f tree -o out",
    "pmu pt calls -f perfetto -o out",
    "pmu pt calls -f path -o out",
];

/// It needs [`with_guest`].
const GUEST: &str = "pmu qemu --cpu skylake --kernel tiny --trace-msr out";

/// Each way to write to standard output.
fn printers() -> impl Iterator<Item = String> {
    let others = [
        "--help",
        "--version",
        "help pt calls",
        "completions bash",
        "info",
        "info --json",
        "list",
        "list --emit-rust cycles",
        "encode cycles",
        "encode --json cycles",
        "msr script",
        "report",
        "report --stats",
        "pt dump",
        "pt dump --count",
        "pt flow",
        "pt flow --count",
    ];
    let converters = CONVERTERS.map(|line| line.replace(" -o out", ""));
    others.map(|line| format!("pmu {line}")).into_iter().chain(converters)
}

/// With the commands' inputs, and earlier outputs.
fn fixture() -> Fixture {
    let fixture = Fixture::with_shell();
    fixture
        .build_loop(100)
        .out("pmu record --engine step -e intel_pt//u,instructions -c 10 ./loop");
    fixture.write("script", "rdmsr 0xc1");
    restore(&fixture);
    fixture
}

fn restore(fixture: &Fixture) {
    fixture.write("out", "earlier").write("out.old", "earliest");
}

fn with_guest(ending: &str) -> Fixture {
    let fixture = fixture();
    fixture.compile(Tiny::SOURCE, &[&Tiny::FLAGS[..], &[ending]].concat());
    fixture
}

fn files(fixture: &Fixture) -> BTreeMap<OsString, Vec<u8>> {
    let entries = fs::read_dir(fixture.path("")).unwrap().map(Result::unwrap);
    entries.map(|it| (it.file_name(), fs::read(it.path()).unwrap_or_default())).collect()
}

/// Waits for every process that works in the folder to go. One that stays is an orphan.
#[track_caller]
fn assert_no_process(fixture: &Fixture, after: &str) {
    let (folder, start) = (fixture.path("").canonicalize().unwrap(), Instant::now());
    let is_here =
        |it: &fs::DirEntry| fs::read_link(it.path().join("cwd")).is_ok_and(|it| it == folder);
    while let Some(process) = fs::read_dir("/proc").unwrap().flatten().find(is_here) {
        assert!(start.elapsed() < Duration::from_secs(20), "{after} has left {process:?}");
        std::thread::sleep(Duration::from_millis(10));
    }
}
