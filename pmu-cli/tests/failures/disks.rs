//! Outputs with no room.

use super::{CONVERTERS, GUEST, RUNNERS, assert_no_process, files, fixture, printers, with_guest};
use crate::fixture::Fixture;
use crate::guest::TRIPLE_FAULT;
use std::fs;

/// It must fail as `message` says, and leave all as it was.
#[track_caller]
pub(super) fn is_harmless(fixture: &Fixture, line: &str, message: &str) {
    let before = files(fixture);
    fixture.fail(line, 1, message);
    assert!(files(fixture) == before, "{line} has changed a file");
    assert_no_process(fixture, line);
}

#[test]
fn the_size_limit_is_an_error_that_names_the_output() {
    let fixture = fixture();
    for line in RUNNERS.iter().chain(&CONVERTERS) {
        is_harmless(
            &fixture,
            &format!("ulimit -f 0; {line}"),
            "pmu: cannot write out: File too large",
        );
    }
    // These get as far as the limit.
    for line in [RUNNERS[3], CONVERTERS[0], CONVERTERS[2]] {
        is_harmless(
            &fixture,
            &format!("ulimit -f 1; {line}"),
            "pmu: cannot write out: File too large",
        );
    }
    is_harmless(
        &fixture,
        "ulimit -f 0; pmu convert -f folded",
        "cannot write a temporary file in /",
    );
    fixture.fail(
        "ulimit -f 1; pmu pt dump >cut",
        1,
        "cannot write standard output: File too large",
    );
}

#[test]
fn the_program_still_dies_at_the_size_limit() {
    let line = "ulimit -c 0 -f 0; pmu stat --engine step ./echo <script >copy";
    fixture().build("echo.s", &[]).fail(line, 128 + 25, "killed by signal 25");
}

#[test]
fn a_report_that_its_file_cannot_take_is_shown_and_the_baseline_stays() {
    let fixture = fixture();
    fixture.out(RUNNERS[1]);
    let line = RUNNERS[1].replace("-o out", "-o out --baseline out --max-regression 0");
    is_harmless(&fixture, &format!("ulimit -f 0; {line}"), r#""count":504"#);
}

#[test]
fn a_full_device_is_an_error_wherever_results_go() {
    let fixture = fixture();
    for line in RUNNERS.iter().chain(&CONVERTERS) {
        let line = line.replace("-o out", "-o /dev/full");
        is_harmless(&fixture, &line, "pmu: cannot write /dev/full: No space left");
    }
    for line in printers() {
        let line = format!("{line} >/dev/full");
        is_harmless(&fixture, &line, "pmu: cannot write standard output: No space left");
    }
    assert_eq!(fixture.run("pmu stat --engine step ./loop 2>/dev/full").status, 1);
}

#[test]
fn a_message_with_no_room_changes_no_status() {
    let fixture = fixture();
    for (line, status) in [(RUNNERS[3], 0), ("pmu report absent", 1), ("pmu nonsense", 2)] {
        assert_eq!(fixture.run(&format!("{line} 2>/dev/full")).status, status, "{line}");
    }
}

#[test]
fn what_would_destroy_an_input_or_could_not_be_kept_is_refused_at_the_start() {
    let fixture = fixture();
    for command in ["stat", "record"] {
        is_harmless(&fixture, &format!("pmu {command} -o loop ./loop"), "loop is also an input");
    }
    is_harmless(
        &fixture,
        "pmu stat -o absent/out touch ran",
        "absent/out: No such file or directory",
    );
    fixture.out("rm out.old; mkdir out.old");
    is_harmless(&fixture, "pmu record -o out touch ran", "out.old, which is a directory");
}

/// Runs `line` with its output on a disk of its own, which has the earlier outputs and so many free
/// pages. What the disk then has is copied back.
fn on_small_disk(line: &str, free_pages: usize) -> String {
    let line = line.replace(" out", " disk/out");
    format!(
        "mkdir disk; unshare --map-root-user --mount bash -c '
            mount -t tmpfs -o nr_blocks={} none disk && mv out out.old disk || exit 99
            {line}; status=$?; cp -a disk/. .; exit $status'; status=$?; rmdir disk; exit $status",
        2 + free_pages
    )
}

#[test]
#[ignore = "needs unshare, and leave to mount a tmpfs"]
fn a_full_disk_keeps_the_earlier_outputs_and_room_for_one_copy_is_enough() {
    let fixture = fixture();
    for line in RUNNERS.iter().chain(&CONVERTERS) {
        is_harmless(&fixture, &on_small_disk(line, 0), "pmu: cannot write disk/out: No space left");
    }
    let picture = fixture.out("pmu convert -f flamegraph");
    fixture.out(&on_small_disk(CONVERTERS[2], picture.len().div_ceil(4096)));
    assert_eq!(fs::read_to_string(fixture.path("out")).unwrap(), picture);
}

/// Without /proc the draft cannot be linked, as on other systems.
#[test]
#[ignore = "needs unshare, and leave to mount a tmpfs"]
fn a_draft_that_must_be_copied_needs_its_room_twice_and_is_as_safe() {
    let (fixture, line) = (fixture(), format!("mount -t tmpfs none /proc; {}", CONVERTERS[2]));
    let picture = fixture.out("pmu convert -f flamegraph");
    let pages = picture.len().div_ceil(4096);
    is_harmless(&fixture, &on_small_disk(&line, pages), "cannot write disk/out: No space left");
    fixture.out(&on_small_disk(&line, 2 * pages));
    assert_eq!(fs::read_to_string(fixture.path("out")).unwrap(), picture);
}

#[test]
#[ignore = "needs unshare, leave to mount a tmpfs"]
fn a_disk_that_fills_during_a_run_ends_the_program_and_its_children() {
    let fixture = fixture();
    fixture.compile("failures/programs/twins.s", &[]);
    for engine in ["step", "translate"] {
        let line = format!("pmu record --engine {engine} -c 5 -o out ./twins >&-");
        is_harmless(&fixture, &on_small_disk(&line, 1), "cannot write disk/out: No space left");
    }
}

#[test]
#[ignore = "needs unshare, leave to mount a tmpfs, translated-system-x86 and gcc"]
fn a_guest_with_no_room_for_its_trace_keeps_the_earlier_one() {
    let fixture = with_guest(TRIPLE_FAULT);
    is_harmless(&fixture, &on_small_disk(GUEST, 1), "pmu: cannot write disk/out: No space left");
    is_harmless(&fixture, &GUEST.replace(" out", " /dev/full"), "cannot write /dev/full: No space");
    is_harmless(&fixture, &format!("ulimit -f 1; {GUEST}"), "File too large");
}
