//! Call stacks that are hard to follow, the names of threads, and samples of short threads.

use crate::fixture::Fixture;
use std::collections::BTreeSet;

const MAIN: &str = "_start;__libc_start_main;main";

/// The stacks that end in an `in_…` function, without the C library's own frames.
fn stacks(folded: &str) -> BTreeSet<String> {
    let tidy = |line: &str| {
        let frames = line.rsplit_once(' ')?.0.replace("main_impl", "main");
        let is_ours = |it: &&str| {
            !it.starts_with("__") && !it.contains("clone") || *it == "__libc_start_main"
        };
        let mut frames =
            Vec::from_iter(frames.split(';').filter(is_ours).filter(|it| *it != "start_thread"));
        frames.dedup();
        frames.last()?.starts_with("in_").then(|| frames.join(";"))
    };
    folded.lines().filter_map(tidy).collect()
}

#[test]
#[ignore = "needs a static C library"]
fn coroutines_handlers_deep_stacks_and_named_threads_have_true_stacks() {
    let fixture = Fixture::new();
    fixture.build("stacks.c", &["-static"]).succeed("pmu record -g -c 101 ./stacks");
    let expected = [
        format!("stacks;{MAIN};schedule;in_scheduler"),
        "stacks;first;in_first".into(),
        "stacks;second;in_second".into(),
        format!("stacks;{MAIN};interrupted;raise;handler;in_handler"),
        format!("stacks;{MAIN};interrupted;in_survivor"),
        format!("stacks;{MAIN};catcher;in_catcher"),
        "stacks;[truncated];descend;in_depths".into(),
        "named;thread;in_named".into(),
        "renamed;thread;in_renamed".into(),
    ];
    assert_eq!(stacks(&fixture.out("pmu convert perf.data -f folded")), expected.into());
}

#[test]
#[ignore = "needs a static C library"]
fn a_trace_keeps_coroutines_apart() {
    let fixture = Fixture::new();
    fixture
        .build("stacks.c", &["-static", "-DALONE"])
        .succeed("pmu record -e intel_pt//u ./stacks");
    let (table, mut path, mut folded) =
        (fixture.out("pmu pt calls --depth 8"), Vec::new(), String::new());
    let column = table.lines().find_map(|line| line.find("function")).unwrap();
    for function in table.lines().filter_map(|line| line.get(column..)) {
        path.truncate((function.len() - function.trim_start().len()) / 2);
        path.push(function.trim_start());
        folded += &format!("{} 1\n", path.join(";"));
    }
    let found = stacks(&folded);
    let expected = [
        format!("{MAIN};schedule;in_scheduler"),
        "first;in_first".into(),
        "second;in_second".into(),
    ];
    let of_coroutines = found
        .iter()
        .filter(|it| ["in_scheduler", "in_first", "in_second"].iter().any(|end| it.ends_with(end)));
    assert_eq!(BTreeSet::from_iter(of_coroutines.cloned()), expected.into(), "{table}");
}

#[test]
#[ignore = "needs perf"]
fn perf_unwinds_the_copied_stacks_and_reads_the_registers() {
    let fixture = Fixture::with_shell();
    fixture
        .build("busy.c", &["-O2", "-shared", "-fPIC", "-DLIBRARY"])
        .succeed("mv busy library.so");
    fixture.build("busy.c", &["-O2", "-fomit-frame-pointer", "-pthread"]);
    fixture.succeed("pmu record --call-graph dwarf -c 20000 ./busy");
    let script = fixture.out(
        "perf script -F ip,sym --no-inline | awk '{ printf \"%s%s\", $2, NF ? \" \" : \"\\n\" }'",
    );
    for function in ["in_thread", "in_child", "in_library"] {
        let stacks = Vec::from_iter(script.lines().filter(|line| line.starts_with(function)));
        assert!(
            stacks.len() > 95
                && stacks.iter().all(|it| it.starts_with(&format!("{function} inner outer "))),
            "{stacks:?}"
        );
    }
    fixture.build_loop(1000).succeed("pmu record --user-regs=ip,sp -c 1009 ./loop");
    for row in fixture.rows("perf script -F ip,uregs") {
        assert!(
            row.ends_with(&format!("IP:0x{}", row.split(' ').next().unwrap()))
                && row.contains("SP:0x7f"),
            "{row}"
        );
    }
}

#[test]
fn threads_and_programs_that_are_shorter_than_a_period_are_sampled_in_proportion() {
    let fixture = Fixture::with_shell();
    let at = fixture.build("crowd.c", &["-O1", "-no-pie", "-pthread"]).labels("crowd");
    fixture.succeed("pmu record ./crowd 300 40000");
    let in_spin = fixture
        .samples()
        .iter()
        .filter(|it| (at["spin"]..at["main"]).contains(&it.ip.unwrap()))
        .count();
    assert!(in_spin.abs_diff(300 * 40_000 / 100_003) <= 3, "{in_spin} samples");

    // Each run has half a period, in a loop of five instructions.
    fixture.build_loop(10_000).succeed("pmu record sh -c 'for _ in $(seq 100); do ./loop; done'");
    let places = Vec::from_iter(
        fixture.samples().iter().filter_map(|it| it.ip).filter(|ip| ip >> 12 == 0x401),
    );
    assert!(
        places.len().abs_diff(50) <= 3 && BTreeSet::from_iter(&places).len() == 5,
        "{places:x?}"
    );
}
