//! Counting and sampling a part of a program, by function or between its marks.

use crate::fixture::Fixture;
use serde_json::Value;

fn built() -> Fixture {
    let fixture = Fixture::with_shell();
    fixture.build("scopes.c", &["-pthread", "-Wl,-z,now"]);
    fixture
}

fn count(fixture: &Fixture, flags: &str, case: &str) -> u64 {
    let line = format!("pmu stat -j -e instructions:u {flags} ./scopes {case}");
    serde_json::from_str::<Value>(&fixture.succeed(&line).err).unwrap()["count"].as_u64().unwrap()
}

#[test]
fn a_function_counts_from_its_first_instruction_to_its_return_however_it_is_reached() {
    let fixture = built();
    let of_spin = 10 * (201 + 21 + 3) + 10_001;
    for (flags, expected) in [
        ("--function calls", 10 * 203),
        ("--function jumps", 10 * 22),
        ("--function recurs", 10 * 19),
        ("--function spin", of_spin),
        ("--function 'ca?ls' --function 'jum*'", 10 * 225),
        ("--function calls --function spin", of_spin + 10 * 2),
        ("--function spin --engine step", of_spin),
    ] {
        assert_eq!(count(&fixture, flags, "plain"), expected, "{flags}");
    }
}

#[test]
fn a_function_ends_at_a_longjmp_pauses_in_a_coroutine_and_has_the_threads_that_it_starts() {
    let fixture = built();
    // The rest is the C library's.
    for (function, case, own, rest) in [
        ("escapes", "longjmp", 2001, 300),
        ("yields", "coroutine", 4002, 300),
        ("handler", "signal", 2001, 20),
        ("raise", "signal", 2001, 100),
        ("spawns", "thread", 100_001, 8000),
        ("worker", "thread", 100_001, 20),
    ] {
        let found = count(&fixture, &format!("--function {function}"), case);
        assert!((own..own + rest).contains(&found), "{function}: {found}");
    }
}

#[test]
fn marks_leave_themselves_out_and_hold_for_a_thread_that_was_there_before() {
    let fixture = built();
    for engine in ["translate", "step"] {
        assert_eq!(count(&fixture, &format!("--marked --engine {engine}"), "marks"), 6);
    }
    let pooled = count(&fixture, "--marked", "pool");
    assert!((10_001..10_600).contains(&pooled), "{pooled}");
    assert!(count(&fixture, "", "marks") > 14_000);
}

#[test]
fn samples_and_top_down_are_of_the_function_alone() {
    let fixture = built();
    fixture.succeed("pmu record -g -e instructions:u -c 131 --function calls ./scopes plain");
    let samples = fixture.samples();
    assert_eq!(samples.len(), 2030 / 131);
    assert!(!fixture.out("pmu report").contains("recurs"));
    let slots = |flags: &str| {
        let report = fixture.succeed(&format!("pmu stat -x, --topdown {flags} ./scopes plain")).err;
        report.split(',').next().unwrap().parse::<u64>().unwrap()
    };
    assert!((1..slots("") / 10).contains(&slots("--function calls")));
}

#[test]
fn a_part_that_never_ran_or_cannot_be_had_is_an_error() {
    let fixture = built();
    fixture.refuses("pmu stat --function spin --function nope ./scopes", "has a function `nope`");
    fixture.refuses("pmu stat --function unused ./scopes", "has not entered `unused`");
    fixture.refuses("pmu stat --marked ./scopes", "no start mark");
    fixture.refuses("pmu record --function unused ./scopes", "has not entered");
    fixture.refuses("pmu record -e intel_pt//u --function spin ./scopes", "whole program");
    fixture.refuses("pmu record --marked --call-graph dwarf ./scopes pool", "with threads");
    assert!(!fixture.path("perf.data").exists());
}

#[test]
fn a_failed_gate_names_the_function_that_grew_and_compares_only_the_same_part() {
    let fixture = built();
    fixture.succeed("TURNS=1000 pmu stat -j -o base.json --function main ./scopes grow");
    let gate = "pmu stat --baseline base.json --max-regression 1%";
    fixture.succeed(&format!("TURNS=1000 {gate} --function main ./scopes grow"));
    let ran = fixture.run(&format!("TURNS=1500 {gate} --function main ./scopes grow"));
    assert!(ran.status == 1 && ran.err.contains("+1000  spin (from 12002)"), "{ran:?}");
    assert!(!ran.err.contains("recurs"), "{ran:?}");
    fixture.refuses(
        &format!("TURNS=1000 {gate} ./scopes grow"),
        "it is of `--function main`, and this run is of the whole program",
    );
}

#[test]
#[ignore = "needs go"]
fn a_function_whose_stack_moves_or_that_is_chosen_at_run_time_is_refused() {
    let fixture = built();
    fixture.write("moves.go", "package main\nfunc main() {}\n").succeed("go build moves.go");
    for line in ["main.main ./moves", "memcpy ./scopes plain"] {
        fixture.refuses(&format!("pmu stat --function {line}"), "that can be counted");
    }
}
