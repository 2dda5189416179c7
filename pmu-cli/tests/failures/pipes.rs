//! Outputs that nobody reads.

use super::{CONVERTERS, GUEST, RUNNERS, assert_no_process, fixture, printers, with_guest};
use crate::guest::TRIPLE_FAULT;
use std::io::PipeWriter;
use std::process::Stdio;

fn closed_pipe() -> PipeWriter {
    std::io::pipe().unwrap().1
}

#[test]
fn a_reader_that_has_gone_ends_every_command_quietly() {
    let fixture = fixture();
    let by_name = CONVERTERS.map(|line| line.replace("-o out", "-o /dev/stdout"));
    for line in printers().chain(by_name) {
        let output = fixture.command(&line).stdout(closed_pipe()).output().unwrap();
        assert!(output.status.success() && output.stderr.is_empty(), "{line}: {output:?}");
    }
}

#[test]
fn closed_descriptors_are_no_failure() {
    let fixture = fixture();
    for line in printers().chain(RUNNERS.map(String::from)) {
        fixture.out(&format!("{line} <&- >&- 2>&-"));
    }
}

#[test]
fn a_closed_pipe_hides_no_failure() {
    let fixture = fixture();
    fixture.build("echo.s", &[]).out(RUNNERS[1]);
    fixture.build_loop(200);
    for (line, status) in [
        ("pmu stat --engine step -o /dev/stdout --baseline out --max-regression 1 ./loop", 1),
        ("pmu stat --engine step --baseline out --max-regression 1 ./loop", 1),
        ("pmu stat --engine step -o /dev/stderr ./echo >/dev/null", 7),
        ("pmu record --engine step -o /dev/stderr ./echo >/dev/null", 7),
        ("pmu encode cycles nonsense", 1),
        ("pmu report absent", 1),
        ("pmu nonsense", 2),
    ] {
        let mut command = fixture.command(line);
        command.stdin(Stdio::null()).stdout(closed_pipe()).stderr(closed_pipe());
        assert_eq!(command.status().unwrap().code(), Some(status), "{line}");
    }
}

#[test]
#[ignore = "needs qemu-system-x86 and gcc"]
fn a_guest_whose_console_has_no_reader_runs_to_its_end() {
    let fixture = with_guest(TRIPLE_FAULT);
    let mut command = fixture.command(GUEST);
    command.stdin(Stdio::null()).stdout(closed_pipe()).stderr(closed_pipe());
    assert_eq!(command.status().unwrap().code(), Some(0));
    assert!(fixture.out("pmu msr --cpu skylake out").contains("#GP"));
    assert_no_process(&fixture, GUEST);
}
