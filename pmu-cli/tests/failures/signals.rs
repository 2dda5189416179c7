//! Signals, at any moment.

use super::{CONVERTERS, GUEST, RUNNERS, assert_no_process, files, fixture, restore, with_guest};
use crate::fixture::Fixture;
use crate::guest::FOR_EVER;
use libc::{SIGHUP, SIGINT, SIGTERM, c_int};
use std::io::Read;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Stdio};
use std::time::{Duration, Instant};
use std::{fs, thread};

const SIGNALS: [c_int; 3] = [SIGINT, SIGTERM, SIGHUP];

/// With `to_group`, it goes to the child's children too, as from a terminal.
fn send(signal: c_int, child: &Child, to_group: bool) {
    let pid = child.id() as c_int;
    // SAFETY: it takes no pointers.
    assert_eq!(unsafe { libc::kill(if to_group { -pid } else { pid }, signal) }, 0);
}

fn start(fixture: &Fixture, line: &str) -> Child {
    restore(fixture);
    let line = format!("exec env {line}");
    fixture.command(&line).stdin(Stdio::null()).process_group(0).spawn().unwrap()
}

/// Waits for the end of `line`, and returns whether it has replaced `out`, with a whole file.
#[track_caller]
fn check_end(fixture: &Fixture, child: Child, line: &str) -> bool {
    let output = child.wait_with_output().unwrap();
    let said = String::from_utf8_lossy(&output.stderr);
    assert!(!said.contains("panicked") && output.status.code() != Some(1), "{line}: {said}");
    assert_no_process(fixture, line);
    let strays =
        files(fixture).into_keys().filter(|name| name.as_encoded_bytes().starts_with(b"."));
    assert_eq!(strays.count(), 0, "{line}");

    let [out, old] = ["out", "out.old"].map(|name| fs::read(fixture.path(name)).unwrap());
    if out == b"earlier" {
        assert_eq!(old, b"earliest", "{line}");
        return false;
    }
    let is_whole = match line.split(' ').find(|it| ["stat", "record", "qemu"].contains(it)) {
        Some("stat") => out.ends_with(b"\n") && String::from_utf8_lossy(&out).contains("icelake"),
        Some("record") => fixture.succeed("pmu report --stats out").err.is_empty(),
        Some(_) => out.ends_with(b"\n") && fixture.run("pmu msr out").status == 0,
        None => {
            fixture.out(&line.replace("-o out", "-o whole"));
            out == fs::read(fixture.path("whole")).unwrap()
        }
    };
    assert!(is_whole, "{line}");
    true
}

/// Sends each signal in turn, to the process or to its group.
fn signal_after(
    fixture: &Fixture,
    line: &str,
    delays: impl IntoIterator<Item = Duration>,
    runs: Runs,
) {
    for (turn, delay) in delays.into_iter().enumerate() {
        let child = start(fixture, line);
        thread::sleep(delay);
        send(SIGNALS[turn % 3], &child, turn % 2 == 1);
        if check_end(fixture, child, line) && runs == Runs::ForEver {
            assert_eq!(fs::read(fixture.path("out.old")).unwrap(), b"earlier", "{line}");
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Runs {
    Briefly,
    ForEver,
}

/// From the start of `pmu` to well into the run, most of them early.
fn early_and_late() -> impl Iterator<Item = Duration> {
    [1, 3, 5, 8, 12, 18, 27, 40, 60, 200].into_iter().map(Duration::from_millis)
}

#[test]
fn a_conversion_leaves_the_earlier_output_or_a_whole_one() {
    let fixture = fixture();
    for line in CONVERTERS {
        let began = Instant::now();
        fixture.out(line);
        let length = began.elapsed();
        signal_after(&fixture, line, (1..=6).map(|sixths| length * sixths / 6), Runs::Briefly);
    }
}

fn a_run_keeps_the_earlier_output_and_leaves_no_orphan(engine: &str) {
    let fixture = fixture();
    fixture.build("forever.s", &[]);
    for command in ["stat --json", "record"] {
        let line = format!("pmu {command} --engine {engine} -o out ./forever");
        signal_after(&fixture, &line, early_and_late(), Runs::ForEver);
    }
}

#[test]
fn a_stepped_run_keeps_the_earlier_output_and_leaves_no_orphan() {
    a_run_keeps_the_earlier_output_and_leaves_no_orphan("step");
}

#[test]
fn so_does_a_translated_run() {
    a_run_keeps_the_earlier_output_and_leaves_no_orphan("translate");
}

#[test]
#[ignore = "needs qemu-system-x86 and gcc"]
fn so_does_a_guest() {
    let delays = early_and_late().chain([Duration::from_secs(1)]);
    signal_after(&with_guest(FOR_EVER), GUEST, delays, Runs::ForEver);
}

/// `line` gets SIGTERM just after it forks, and before the child has done anything.
fn a_signal_at_the_fork_leaves_no_orphan(fixture: &Fixture, line: &str) {
    fixture.compile("failures/programs/late_child.c", &["-shared", "-fPIC"]);
    let mut child = start(fixture, &format!("LD_PRELOAD=./late_child {line}"));
    assert!(!child.wait().unwrap().success(), "{line}");
    assert_no_process(fixture, line);
}

#[test]
fn a_signal_as_a_program_starts_leaves_no_orphan() {
    let line = "pmu record -o out ./forever";
    a_signal_at_the_fork_leaves_no_orphan(fixture().build("forever.s", &[]), line);
}

#[test]
#[ignore = "needs qemu-system-x86 and gcc"]
fn nor_does_one_as_qemu_starts() {
    a_signal_at_the_fork_leaves_no_orphan(&with_guest(FOR_EVER), GUEST);
}

#[test]
fn a_signal_waits_for_as_long_as_the_new_file_has_a_name_of_its_own() {
    let fixture = fixture();
    // The first comes just before that, and the others within it.
    let moments = [("fsync", false), ("chmod", true), ("rename", true)];
    for ((function, is_replaced), signal) in moments.into_iter().zip(SIGNALS) {
        let (at, number) = (format!("-DAT={function}"), format!("-DSIGNAL={signal}"));
        fixture.compile("failures/programs/signal.c", &["-shared", "-fPIC", &at, &number]);
        let renames = |line: &&str| function != "rename" || line.contains("record");
        for line in RUNNERS.into_iter().chain(CONVERTERS).filter(renames) {
            let mut child = start(&fixture, &format!("LD_PRELOAD=./signal {line}"));
            assert_eq!(child.wait().unwrap().signal(), Some(signal), "{function}: {line}");
            assert_eq!(check_end(&fixture, child, line), is_replaced, "{function}: {line}");
        }
    }
}

#[test]
fn an_interrupted_run_neither_passes_a_baseline_nor_replaces_it() {
    let fixture = fixture();
    let stat = "pmu stat --engine step --json -o base";
    fixture
        .compile("failures/programs/calm.s", &[])
        .out(&format!("mkdir short && cp loop short/calm && {stat} short/calm && rm -r short"));
    let before = files(&fixture);
    let mut child = start(&fixture, &format!("{stat} --baseline base --max-regression 0 ./calm"));
    child.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
    send(SIGINT, &child, false);
    let output = child.wait_with_output().unwrap();
    let said = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.code() == Some(1) && said.contains("was interrupted"), "{said}");
    assert!(files(&fixture) == before);
}
