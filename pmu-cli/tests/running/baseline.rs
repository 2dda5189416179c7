use crate::fixture::Fixture;
use std::fs;

const GATE: &str = "pmu stat --engine step --baseline base --max-regression";

fn entry(event: &str, count: &str) -> String {
    format!(r#"{{"event":"{event}","count":{count},"cpu":"icelake","engine":"step"}}"#) + "\n"
}

/// Its `./loop` runs 1,004 instructions, of which 201 are branches.
fn fixture_with(baseline: impl AsRef<[u8]>) -> Fixture {
    let fixture = Fixture::new();
    fs::write(fixture.build_loop(200).path("base"), baseline).unwrap();
    fixture
}

#[test]
fn only_growth_beyond_the_limit_fails_and_each_such_event_is_named() {
    let fixture = fixture_with(entry("instructions:u", "1000") + &entry("branches:u", "200"));
    fixture.succeed(&format!("{GATE} 0.5% ./loop"));
    let ran = fixture.run(&format!("{GATE} 0.4 ./loop"));
    let message = "pmu: branches:u grew by 0.50%, from 200 to 201; the limit is 0.4%\n";
    assert!(ran.status == 1 && ran.err.ends_with(message), "{ran:?}");
    assert!(!ran.err.contains("instructions:u grew") && !ran.err.contains("loads"), "{ran:?}");
    assert_eq!(fixture.run(&format!("{GATE} 0 ./loop")).err.matches(" grew ").count(), 2);
    fixture.build_loop(100).succeed(&format!("{GATE} 0 ./loop"));
    fixture_with(entry("branches", "0")).fail(&format!("{GATE} 900 ./loop"), 1, "from 0 to 201");
}

#[test]
fn a_report_is_read_as_people_save_it() {
    let fixture = Fixture::new();
    let report = fixture.build_loop(100).succeed("pmu stat --engine step --json ./loop").err;
    let rows: Vec<serde_json::Value> = report.lines().map(|line| line.parse().unwrap()).collect();
    let windows = format!("\u{FEFF}{}", report.replace('\n', "\r\n"));
    fixture.build_loop(200);
    for saved in [
        windows.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        windows.into_bytes(),
        format!("a {{ log\n{{\"event\":\"login\",\"count\":3}}\nno newline{report}end")
            .into_bytes(),
        serde_json::to_vec_pretty(&rows).unwrap(),
        serde_json::to_vec(&serde_json::json!({ "results": rows })).unwrap(),
        report.repeat(2).into_bytes(),
    ] {
        fs::write(fixture.path("base"), saved).unwrap();
        let ran = fixture.run(&format!("{GATE} 5 ./loop"));
        assert!(ran.status == 1 && ran.err.contains("from 504 to 1,004"), "{ran:?}");
        assert_eq!(ran.err.matches(" grew ").count(), 4, "{ran:?}");
    }
}

#[test]
fn a_baseline_that_cannot_be_compared_is_refused_before_the_program_runs() {
    let (fixture, good) = (Fixture::new(), entry("branches", "5"));
    fixture.fail(&format!("{GATE} 5 touch ran"), 1, "baseline base: No such file");
    for (baseline, flags, message) in [
        (String::new(), "", "it has no counts"),
        (good.clone() + r#"{"counter-value":"12"#, "", "line 2: the entry is cut short"),
        (good.clone() + &entry("branches", "6"), "", "lines 1 and 2 disagree about branches"),
        (entry("branches", "-1"), "", "`count` of branches: -1 is not a count"),
        (entry("branches", r#"5,"counter-value":"6.0""#), "", "differ"),
        (entry("branches", "null"), "", "line 1: branches has no count"),
        (entry("branchs", "5"), "", "baseline base: line 1"),
        (r#"{"counter-value":"5.0","event":"branches"}"#.into(), "", "has no `cpu`"),
        (
            good.replace("step", "qemu"),
            "",
            "under qemu-user, where programs ran other code; make the baseline again",
        ),
        (entry("branches", r#"5,"partial":true"#), "", "its count is partial"),
        (
            entry("branches", r#"5,"command":["touch","other"]"#),
            "",
            "`touch other`, and this run has `touch ran`",
        ),
        (
            entry("branches", r#"5,"command":["/bin/true","ran"]"#),
            "",
            "it is of the command `/bin/true ran`",
        ),
        (entry("branches", r#"5,"command":"touch ran""#), "", "`command` of branches is damaged"),
        (
            entry("branches", r#"5,"environment":"1:2:99999999999""#),
            "",
            "`environment` of branches is damaged",
        ),
        (good.clone(), "--cpu skylake ", "--cpu icelake, and this run has skylake"),
        (good.clone(), "--host-values ", "only one of it and this run has --host-values"),
        (good.clone(), "-e instructions ", "no event in common"),
        (good.clone(), "-o ./base ", "add --json"),
    ] {
        fs::write(fixture.path("base"), baseline).unwrap();
        fixture.fail(&format!("{GATE} 5 {flags}touch ran"), 1, message);
    }
    for limit in ["-1", "nan", "inf", "5%%"] {
        fixture.fail(&format!("{GATE} {limit} touch ran"), 2, "give a percentage");
    }
    fixture.fail("pmu stat --baseline base touch ran", 2, "--max-regression");
    fixture.fail("pmu stat --max-regression 5 touch ran", 2, "--baseline");
    assert!(!fixture.path("ran").exists());
}

#[test]
fn an_event_that_is_not_compared_is_named() {
    let fixture = fixture_with(entry("branches", "201") + &entry("instructions:k", "5"));
    fixture.fail(&format!("{GATE} 5 ./loop"), 1, "instructions:k cannot be compared");
    let ran = fixture.succeed(&format!("{GATE} 5 -e branches,instructions ./loop"));
    assert!(ran.err.contains("instructions is not in the baseline"), "{ran:?}");
    assert!(ran.err.contains("instructions:k is not in this run"), "{ran:?}");
}

#[test]
fn only_a_run_that_passes_replaces_its_baseline() {
    let earlier = entry("instructions", "10");
    let fixture = fixture_with(&earlier);
    let saved = || fs::read_to_string(fixture.path("base")).unwrap();
    fixture.fail(&format!("{GATE} 5 -j -o ./base ./loop"), 1, r#""count":1004"#);
    fixture.build("echo.s", &[]).fail(
        &format!("{GATE} 900 -j -o base ./echo"),
        7,
        "left as it was",
    );
    fixture.fail(&format!("{GATE} 0 -j -o base ./echo"), 7, "instructions grew");
    assert_eq!(saved(), earlier);
    fixture.succeed(&format!("{GATE} 10000 -j -o base ./loop"));
    assert!(saved().contains(r#""count":1004"#));
}

#[test]
fn work_that_goes_to_the_background_is_marked_in_every_format_and_fails_the_gate() {
    let fixture = Fixture::with_shell();
    let program = "sh -c 'sleep 0.3 & test -e leave || wait'";
    let whole =
        fixture.succeed(&format!("pmu stat -j -o base {program}; cat base; touch leave")).out;
    assert!(whole.contains(r#""partial":false"#), "{whole}");
    for (flags, mark) in [("", "(partial)\n"), ("-x,", ",partial\n"), ("-j", r#""partial":true"#)] {
        let said = fixture.succeed(&format!("pmu stat {flags} {program}")).err;
        assert_eq!(said.matches(mark).count(), 4, "{said}");
    }
    fixture.fail(
        &format!("pmu stat --baseline base --max-regression 50 {program}"),
        1,
        "the count is partial",
    );
}

#[test]
fn the_size_of_the_environment_decides_nothing() {
    let fixture = Fixture::with_shell();
    let (many, gate) =
        ("env $(seq -f OTHER_%g=x 300)", "pmu stat --baseline base --max-regression 2");
    fixture.succeed("pmu stat -j -o base /bin/true");
    let said = fixture.succeed(&format!("{many} {gate} /bin/true")).err;
    assert!(
        said.contains("did not get the environment's OTHER_1, ") && said.contains("295 more"),
        "{said}"
    );

    // Fewer variables hide no growth, and a new one that the command names is passed on.
    let program = "sh -c 'for turn in $(echo $TURNS); do :; done'";
    fixture.succeed(&format!("{many} pmu stat -j -o base {program}"));
    assert!(
        fixture.succeed(&format!("{gate} {program}")).err.contains("lacks 300 of the variables")
    );
    fixture.fail(&format!("TURNS=$(seq 100) {gate} {program}"), 1, "instructions:u grew");
    assert!(!fixture.out("cat base").contains("OTHER"));

    // This program is known to read the variable only once it has run.
    fixture
        .write("reader.c", "char *getenv(const char *); int main(void) { getenv(\"WORKLOAD\"); }");
    fixture.succeed("cc -o reader reader.c && pmu stat -j -o base sh -c './reader; true'");
    fixture.fail(
        &format!("WORKLOAD=big {gate} sh -c './reader; true'"),
        1,
        "/reader may look for WORKLOAD",
    );
}

#[test]
fn top_down_classes_are_compared_too() {
    let fixture = Fixture::new();
    fixture.build_loop(100).succeed("pmu stat --engine step --topdown -j -o base ./loop");
    fixture.succeed(&format!("{GATE} 0 ./loop"));
    fixture.build_loop(1000).fail(&format!("{GATE} 5 ./loop"), 1, "tma_retiring (modelled) grew");
}
