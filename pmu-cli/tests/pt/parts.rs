//! A part of a trace: up to a trigger, within a time, or inside some functions.

use super::calls::{fixture, slices};
use super::writing::Recording;
use super::{PGD, PGE, TIP, packet, psb, tsc};
use crate::fixture::Fixture;
use pmu_trace::{Mapping, TimeBase, What};

/// The trace of `nest.s`, in which each of the first 16 instructions takes 100 ns from the time 1000 on.
fn timed() -> Fixture {
    fixture(0, [&tsc(1000), &tsc(2600)])
}

fn symbols(fixture: &Fixture, flags: &str) -> String {
    let line =
        format!("pmu pt flow trace --elf nest --symbols {flags} | awk '!/^\\[/ {{ print $2 }}'");
    fixture.rows(&line).join(" ")
}

fn tree(fixture: &Fixture, flags: &str) -> Vec<String> {
    fixture.rows(&format!("pmu pt calls trace --elf nest {flags}")).split_off(1)
}

#[test]
fn the_last_instructions_before_the_end_or_a_trigger_are_kept() {
    let fixture = timed();
    assert_eq!(symbols(&fixture, "--last 3"), "escape thrower _start+0xf");
    assert_eq!(symbols(&fixture, "--until tail --last 3"), "leaf+0x1 outer+0x5 tail");
    assert_eq!(symbols(&fixture, "--until 'l*f' --until tail"), "_start outer leaf");
    assert_eq!(fixture.out("pmu pt flow trace --elf nest --until tail --count"), "6\n");
    assert_eq!(
        tree(&fixture, "--until tail --last 3"),
        ["3 0 1 _start", "3 1 1 outer", "1 1 1 leaf", "1 1 1 tail"]
    );
    let path = fixture.rows("pmu pt calls trace --elf nest --until leaf --format path");
    assert_eq!(
        path[2..5],
        [
            "call outer (nest.s:17) -> leaf (nest.s:22)",
            &path[3],
            "0x0000000000401200 leaf (nest.s:22)"
        ]
    );
    fixture.refuses("pmu pt calls trace --elf nest --until lea", "no call of lea to end at");
}

#[test]
fn a_window_of_time_cuts_the_calls_that_reach_beyond_it() {
    let fixture = timed();
    for flags in ["--time 1300ns,1.6us", "--time +0.0000003,+600ns", "--time ,1600ns --last 300ns"]
    {
        assert_eq!(symbols(&fixture, flags), "leaf+0x1 outer+0x5 tail", "{flags}");
        let json = fixture.out(&format!("pmu pt calls trace --elf nest -f perfetto {flags}"));
        let expected = [
            ("leaf", 1300, 1400),
            ("tail", 1500, 1600),
            ("outer", 1300, 1600),
            ("_start", 1300, 1600),
        ];
        assert_eq!(
            slices(&json),
            expected.map(|(name, start, end)| (name.into(), start, end)),
            "{flags}"
        );
    }
    // The trigger is the first call within the window.
    assert_eq!(symbols(&fixture, "--time 1600ns, --until leaf"), "_start+0x5 outer leaf");
    assert_eq!(
        symbols(&super::calls::fixture(0, [&[], &[]]), "--time 3ns,5ns"),
        "leaf+0x1 outer+0x5"
    );
    fixture.refuses("pmu pt flow trace --elf nest --time 1,", "no instructions in that time");
    fixture.refuses("pmu pt flow trace --elf nest --time 5", "expected START,STOP");
}

#[test]
fn functions_are_shown_or_hidden_with_what_they_call() {
    let fixture = timed();
    assert_eq!(symbols(&fixture, "--function leaf"), "leaf leaf+0x1 leaf handler leaf+0x1");
    assert_eq!(symbols(&fixture, "--function outer --hide leaf --last 11"), "outer outer+0x5 tail");
    assert_eq!(
        tree(&fixture, "--function 'e*' --function tail"),
        ["2 2 2 tail", "2 1 1 escape", "1 1 1 thrower"]
    );
    assert_eq!(tree(&fixture, "--hide outer --hide thrower"), ["17 15 1 _start", "2 2 1 escape"]);
    fixture.fail("pmu pt calls trace --elf nest --function main", 0, "has no call of main");
    fixture.refuses(
        "pmu pt calls trace --elf nest --hide leaf -f path",
        "leave out --function and --hide",
    );
}

#[test]
fn disassembly_names_the_target_of_a_branch() {
    let rows = timed().rows("pmu pt flow trace --elf nest --disassemble --until leaf");
    assert_eq!(
        rows[1..],
        [
            "401000 _start call 0x401100 <outer>",
            "401100 outer call 0x401200 <leaf>",
            "401200 leaf nop"
        ]
    );
}

#[test]
fn every_thread_ends_at_the_time_of_the_first_trigger() {
    let mut file = Recording::new(|trace| trace.time_base = Some(TimeBase::new(1_000_000_000, 0)));
    file.fixture.compile("pt/programs/nest.s", &["-Wl,-Ttext=0x401000"]);
    for (pid, start) in [(1, 1000), (2, 1200), (3, 5000)] {
        let mapping = Mapping::new(0x40_1000..0x40_2000, file.fixture.path("nest"), 0x1000);
        let run = [
            tsc(start),
            packet(PGE, 0x40_1000),
            vec![0b11_1110],
            tsc(start + 1500),
            packet(TIP, 0x40_100F),
        ];
        file.add(pid, What::Map(mapping)).trace(pid, &[psb(), run.concat(), vec![PGD]].concat());
    }
    let rows = file
        .finish()
        .rows("pmu pt flow -s --until tail --last 200ns | grep -v '=' | cut -d' ' -f2");
    assert_eq!(rows, ["1]", "leaf+0x1", "outer+0x5", "tail", "2]", "outer", "leaf"]);
}

#[test]
#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
fn the_path_to_a_crash_ends_at_the_faulting_instruction() {
    let fixture = Fixture::with_shell();
    fixture.compile("pt/programs/crash.c", &["-g"]).run("pmu record -e intel_pt//u ./crash");
    let path = fixture.rows("pmu pt calls --format path");
    let stop = path
        .iter()
        .position(|row| row == "stop main (crash.c:12)")
        .unwrap_or_else(|| panic!("{path:?}"));
    assert!(
        path[stop - 1].starts_with("return work") && path[stop + 2].ends_with(" main (crash.c:12)"),
        "{path:?}"
    );
}

#[test]
#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
fn with_times_only_at_each_psb_equal_calls_and_equal_windows_are_equally_long() {
    let fixture = Fixture::with_shell();
    fixture.compile("pt/programs/even.c", &[]).succeed("pmu record -e intel_pt//u ./even");
    let slices = slices(&fixture.out("pmu pt calls -f perfetto"));
    assert!(!slices.iter().any(|it| it.0 == "[not traced]"), "{slices:?}");
    let lengths = Vec::from_iter(slices.iter().filter(|it| it.0 == "work").map(|it| it.2 - it.1));
    assert!(
        lengths.len() == 3 && lengths.iter().all(|it| it.abs_diff(lengths[1]) < 100),
        "{lengths:?}"
    );

    // The dynamic loader makes many system calls in the first, and the last is after the last PSB.
    let counts = ["--time +5us,+10us", "--time +300us,+305us", "--last 5us"].map(|flags| {
        fixture.out(&format!("pmu pt flow --count {flags}")).trim().parse::<u64>().unwrap()
    });
    assert!(counts.iter().all(|it| it.abs_diff(counts[1]) < 50) && counts[1] > 0, "{counts:?}");
}
