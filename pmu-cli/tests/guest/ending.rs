//! The ways in which a run ends.

use super::distribution::output_of;
use super::{FOR_EVER, TRIPLE_FAULT, Tiny, replay};
use crate::fixture::Ran;
use std::io::{BufRead, BufReader, Lines};
use std::os::unix::process::CommandExt;
use std::process::{Child, ChildStdout, Command, Stdio};

type Console = Lines<BufReader<ChildStdout>>;

fn start(command: &mut Command) -> (Child, Console) {
    let mut child =
        command.process_group(0).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    let console = BufReader::new(child.stdout.take().unwrap()).lines();
    (child, console)
}

fn await_last_result(console: &mut Console) {
    assert!(console.any(|line| line.unwrap().starts_with("foreign")));
}

fn signal(name: &str, target: &str) {
    output_of(Command::new("bash").args(["-c", &format!("kill -{name} -- {target}")]));
}

#[test]
#[ignore = "needs qemu-system-x86 and gcc"]
fn a_signal_ends_qemu_and_leaves_a_whole_trace() {
    let tiny = Tiny::build(&[FOR_EVER]);
    // A terminal signals the whole group.
    for (name, group) in [("INT", "-"), ("TERM", "")] {
        let (mut child, mut console) = start(&mut tiny.command());
        await_last_result(&mut console);
        signal(name, &format!("{group}{}", child.id()));
        assert_eq!(console.count(), 0, "the pipe closes only once QEMU has gone too");
        assert_eq!(child.wait().unwrap().code(), Some(0));
        assert!(replay("skylake", &tiny.path("trace")).len() > 1000);
        std::fs::remove_file(tiny.path("trace")).unwrap();
    }
}

#[test]
#[ignore = "needs qemu-system-x86 and gcc"]
fn being_killed_takes_qemu_along_and_keeps_the_old_trace() {
    let tiny = Tiny::build(&["-DENDING=hlt; jmp . - 1"]);
    std::fs::write(tiny.path("trace"), "old").unwrap();
    let (mut child, mut console) = start(&mut tiny.command());
    await_last_result(&mut console);
    child.kill().unwrap();
    child.wait().unwrap();
    assert_eq!(console.count(), 0, "the pipe closes only once QEMU has gone too");
    assert_eq!(std::fs::read(tiny.path("trace")).unwrap(), b"old");
}

#[test]
#[ignore = "needs qemu-system-x86 and gcc"]
fn a_crash_of_qemu_is_reported() {
    let tiny = Tiny::build(&[FOR_EVER]);
    let mut child = tiny.command().stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let mut console = BufReader::new(child.stdout.take().unwrap()).lines();
    await_last_result(&mut console);
    signal("KILL", &format!("$(cat /proc/{}/task/*/children)", child.id()));
    let output = child.wait_with_output().unwrap();
    assert_eq!(output.status.code(), Some(137), "{output:?}");
    assert!(output.stderr.ends_with(b"pmu: QEMU was killed by signal 9\n"), "{output:?}");
}

#[test]
#[ignore = "needs qemu-system-x86 and gcc"]
fn a_triple_fault_ends_qemu_or_on_request_boots_again_with_a_fresh_pmu() {
    let tiny = Tiny::build(&[TRIPLE_FAULT]);
    let once = Ran::of(&mut tiny.command());
    assert_eq!(once.status, 0, "{once:?}");

    let (mut child, mut console) = start(tiny.command().args(["-action", "reboot=reset"]));
    await_last_result(&mut console);
    let counted = |line: &str| line.starts_with("user");
    let again = console.map(Result::unwrap).find(|line| counted(line));
    signal("TERM", &child.id().to_string());
    child.wait().unwrap();
    assert_eq!(again.as_deref(), once.out.lines().find(|line| counted(line)));
}
