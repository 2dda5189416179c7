//! What is left when a run ends.

use crate::fixture::Fixture;

#[test]
fn a_child_that_outlives_the_program_is_named_and_runs_on() {
    let fixture = Fixture::new();
    let ran = fixture.build("orphan.s", &[]).succeed("pmu stat --engine step ./orphan");
    assert!(ran.out == "x" && ran.err.contains("outlive the program"), "{ran:?}");
}

#[test]
fn the_programs_status_survives_a_report_that_nobody_reads() {
    let fixture = Fixture::new();
    let mut pmu = fixture.build("echo.s", &[]).command("pmu stat ./echo").spawn().unwrap();
    drop((pmu.stderr.take(), pmu.stdin.take()));
    assert_eq!(pmu.wait().unwrap().code(), Some(7));
}

#[test]
fn a_report_goes_through_a_link_to_a_file_that_is_not_there_yet() {
    let fixture = Fixture::new();
    std::os::unix::fs::symlink("target", fixture.path("link")).unwrap();
    fixture.build_loop(1).succeed("pmu stat -o link ./loop");
    assert!(fixture.path("link").is_symlink() && fixture.path("target").is_file());
    fixture.fail("pmu stat -o new/ ./loop", 1, "it is a directory");
}
