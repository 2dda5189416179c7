//! The flight recorder of a kernel that panics.

use super::{Booted, assert_in_order};
use pmu_tests::workspace;

/// From the indirect jump to the panic: each function, and the code with which it goes on.
const PATH: [(&str, &str); 5] = [
    ("dispatch", "SYSTEM_CALLS[call](argument)"),
    ("sys_read", "read_file(offset) + 1"),
    ("read_file", "read_block(offset / 512)"),
    ("read_block", "find_sector(block) * 512"),
    ("find_sector", "SECTORS[block]"),
];

/// Each function of the path, and then its file and line, by the example's source.
fn places() -> Vec<String> {
    let source = std::fs::read_to_string(workspace().join("examples/kernel/src/bin/panic.rs"));
    let line =
        |code| source.as_ref().unwrap().lines().position(|it| it.contains(code)).unwrap() + 1;
    let place = |(name, code)| [format!("panic::{name}"), format!("(panic.rs:{})", line(code))];
    PATH.into_iter().flat_map(place).collect()
}

/// Checks the last call of `dispatch` among some branches, of which each has a line.
#[track_caller]
fn assert_path(branches: &str) {
    let sources = branches.lines().filter_map(|line| Some(line.split_once(" -> ")?.0));
    let sources = Vec::from_iter(sources).join("\n");
    let last = &sources[sources.rfind("panic::dispatch").expect(branches)..];
    assert_in_order(last, &[places(), vec!["panic_bounds_check".into()]].concat());
}

#[test]
#[ignore = "needs qemu-system-x86_64"]
fn the_path_through_an_indirect_jump_to_a_panic_has_files_and_lines_from_lbr_and_from_pt() {
    let booted = Booted::new("panic", "cpu=icelake");
    let report = booted.pmu("report");
    assert_in_order(&report, &["instructions on CPU 0", "the len is 8 but the index is 8"]);
    assert_path(&report);
    let traced = booted.pmu("pt calls --format path");
    assert_path(&traced);
    let from_dispatch = traced.lines().rfind(|line| line.contains("-> panic::sys_read (panic.rs"));
    assert!(from_dispatch.unwrap().trim_start().starts_with("jump"), "{traced}");
}

#[test]
#[ignore = "needs qemu-system-x86_64"]
fn a_panic_inside_an_overflow_callback_on_the_second_cpu_is_dumped_too() {
    let booted = Booted::new("panic", "cpu=icelake callback second x2apic");
    assert_eq!(
        booted.run("grep -c 'keeping the last branches, keeping a trace' serial.log"),
        "2\n"
    );
    assert_in_order(&booted.pmu("report"), &["instructions on CPU 1", "the index is 8", " -> "]);
    let traced = booted.pmu("pt calls --format path");
    assert_path(&traced);
    let stack = ["The stack", "find_sector", "WITH_CALLBACK", "panic::on_nmi", "panic::work"];
    assert_in_order(&traced, &stack);
    assert!(booted.stack_used("NMI") < 12 << 10);
}
