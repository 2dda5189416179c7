//! What is left when a run ends.

use crate::desk::Desk;

#[test]
fn a_child_that_outlives_the_program_is_named_and_runs_on() {
    let desk = Desk::new();
    let ran = desk.build("orphan.s", &[]).succeed("pmu stat --engine step ./orphan");
    assert!(ran.out == "x" && ran.err.contains("outlive the program"), "{ran:?}");
}

#[test]
fn the_programs_status_survives_a_report_that_nobody_reads() {
    let desk = Desk::new();
    let mut pmu = desk.build("echo.s", &[]).command("pmu stat ./echo").spawn().unwrap();
    drop((pmu.stderr.take(), pmu.stdin.take()));
    assert_eq!(pmu.wait().unwrap().code(), Some(7));
}

#[test]
fn a_report_goes_through_a_link_to_a_file_that_is_not_there_yet() {
    let desk = Desk::new();
    std::os::unix::fs::symlink("target", desk.path("link")).unwrap();
    desk.build_loop(1).succeed("pmu stat -o link ./loop");
    assert!(desk.path("link").is_symlink() && desk.path("target").is_file());
    desk.fail("pmu stat -o new/ ./loop", 1, "it is a directory");
}
