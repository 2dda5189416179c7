use crate::fixture::Fixture;
use serde_json::{Value, json};

/// The fields of each event.
fn stat(fixture: &Fixture, arguments: &str) -> Vec<Vec<String>> {
    let ran = fixture.run(&format!("pmu stat --engine step -x ; {arguments}"));
    assert!(ran.err.contains("is simulated"), "{ran:?}");
    let rows = ran.err.lines().filter(|line| !line.starts_with('#'));
    rows.map(|line| line.split(';').map(String::from).collect()).collect()
}

fn counts(fixture: &Fixture, arguments: &str) -> Vec<String> {
    stat(fixture, arguments).into_iter().map(|mut row| row.remove(0)).collect()
}

#[test]
fn a_loop_of_known_length_is_counted_exactly_on_every_preset() {
    let fixture = Fixture::new();
    fixture.build_loop(1000);
    for preset in pmu_tests::WORKING_PRESETS {
        let events = "-e instructions:u,branches:u -e L1-dcache-loads,L1-dcache-stores";
        assert_eq!(
            counts(&fixture, &format!("--cpu {preset} {events} -- ./loop")),
            ["5004", "1001", "2000", "1000"],
            "{preset}"
        );
    }
}

#[test]
fn a_dynamic_program_gives_the_same_counts_twice() {
    let fixture = Fixture::new();
    let [first, second] =
        [(); 2].map(|()| counts(&fixture, "-e instructions:u,branches:u -- /bin/true"));
    assert_eq!(first, second);
    assert!(first[0].parse::<u64>().unwrap() > 10_000);
}

#[test]
fn repeats_faults_and_signals_count_as_they_retire() {
    let fixture = Fixture::new();
    fixture.build("signals.s", &[]);
    assert_eq!(counts(&fixture, "-e instructions,branches ./signals"), ["51", "13"]);
    assert_eq!(fixture.run("pmu stat --engine step ./signals").status, 3);
}

#[test]
fn threads_children_and_the_programs_that_they_run_are_counted() {
    let fixture = Fixture::new();
    fixture.build("family.s", &[]).build_loop(100);
    assert_eq!(counts(&fixture, "-e instructions ./family ./loop"), [(2036 + 504).to_string()]);
}

#[test]
fn the_program_keeps_its_input_output_and_status() {
    let fixture = Fixture::new();
    let ran = fixture
        .build("echo.s", &[])
        .feed("pmu stat --engine step -e instructions:u -o counts -- ./echo -o", b"hello");
    assert_eq!((ran.status, ran.out.as_str(), ran.err.as_str()), (7, "hello", ""));
    let report = std::fs::read_to_string(fixture.path("counts")).unwrap();
    let expected = "\n Performance counter stats for './echo -o':\n\n                \
                    12      instructions:u\n\n The processor (icelake) is simulated";
    assert!(report.starts_with(expected), "{report}");
}

#[test]
fn twelve_events_on_four_counters_are_scaled_to_within_2_percent() {
    let fixture = Fixture::new();
    fixture.build_loop(10_000);
    let events = ["branches:u", "MEM_INST_RETIRED.ALL_LOADS:u", "r82d0:u"].repeat(4).join(",");
    let rows = stat(&fixture, &format!("--cpu skylake -e {events} ./loop"));
    assert_eq!(rows.len(), 12);
    for (row, exact) in rows.iter().zip([10_001.0, 20_000.0, 10_000.0].repeat(4)) {
        let [count, running] = [0, 4].map(|field| row[field].parse::<f64>().unwrap());
        assert!((count / exact - 1.0).abs() < 0.02 && (running - 33.3).abs() < 1.5, "{row:?}");
    }
    let table =
        fixture.succeed(&format!("pmu stat --engine step --cpu skylake -e {events} ./loop")).err;
    assert_eq!(table.matches("%)\n").count(), 12, "{table}");
}

#[test]
fn a_number_that_is_not_a_true_count_is_never_shown_as_one() {
    let fixture = Fixture::new();
    fixture.build_loop(2);
    let rows = stat(
        &fixture,
        "--cpu skylake -e cycles,slots,r01c7,instructions:k \
         -e {branches,branches,branches},branches ./loop",
    );
    assert!(rows[0][0].parse::<u64>().unwrap() > 0 && rows[0][6] == "modelled", "{rows:?}");
    let shown: Vec<_> = rows[1..].iter().map(|row| format!("{} {}", row[0], row[6])).collect();
    assert_eq!(
        shown,
        [
            "<not supported> ",
            "<not modelled> ",
            "<not modelled> ",
            "3 ",
            "3 ",
            "3 ",
            "<not counted> "
        ]
    );
}

#[test]
fn what_cannot_be_counted_is_refused_before_the_program_runs() {
    let fixture = Fixture::new();
    fixture.fail(
        "pmu stat --engine step -e instrucions -- touch ran",
        1,
        "did you mean instructions",
    );
    fixture.fail(
        "pmu stat --engine step --cpu no-pmu -- touch ran",
        1,
        "the hypervisor hides the PMU",
    );
    fixture.fail(
        "pmu stat --engine step --cpu skylake -e {r1,r2,r3,r4,r5} -- touch ran",
        1,
        "needed by r1, r2, r3, r4",
    );
    fixture.fail(
        "pmu stat --engine step -o missing/counts -- touch ran",
        1,
        "cannot write missing/counts",
    );
    fixture.fail("pmu stat --engine step -- ./missing", 127, "cannot run ./missing");
    fixture.fail("pmu stat --engine step -- /dev/null", 126, "cannot run /dev/null");
    assert!(!fixture.path("ran").exists());
}

fn objects(report: &str) -> Vec<Value> {
    report.lines().map(|line| line.parse().unwrap()).collect()
}

#[test]
fn json_has_perfs_keys_and_a_count_that_is_a_number_or_null() {
    let fixture = Fixture::new();
    let line = "pmu stat --engine step --cpu skylake -j -e branches:u,slots,cycles ./loop";
    let mut rows = objects(&fixture.build_loop(1000).succeed(line).err);
    assert!(rows[0]["event-runtime"].take().as_u64().unwrap() > 0);
    let expected = json!({
        "counter-value": "1001.000000", "unit": "", "event": "branches:u", "event-runtime": null,
        "pcnt-running": 100.0, "count": 1001, "modelled": false, "cpu": "skylake", "engine": "step",
        "partial": false, "host-values": false, "command": ["./loop"], "environment": null,
    });
    assert!(rows[0]["environment"].take().as_str().unwrap().starts_with("3dc166bb:4:"));
    assert_eq!(rows[0], expected);
    assert!(rows[1]["counter-value"] == "<not supported>" && rows[1]["count"].is_null());
    assert_eq!(rows[2]["modelled"], true);
}

#[test]
fn the_usual_events_are_exact_on_every_preset() {
    let fixture = Fixture::new();
    fixture.build_loop(200);
    for preset in pmu_tests::WORKING_PRESETS {
        let rows = stat(&fixture, &format!("--cpu {preset} ./loop"));
        assert_eq!([&rows[0][0], &rows[1][0]], ["1004", "201"], "{preset}");
        assert!(rows.iter().all(|row| row[4] == "100.00" && row[6].is_empty()), "{rows:?}");
    }
}

#[test]
fn detail_adds_modelled_events_and_what_follows_from_them() {
    let fixture = Fixture::new();
    let table = fixture.build_loop(200).succeed("pmu stat --engine step -d ./loop").err;
    let count = |event: &str| -> f64 {
        let line = table.lines().find(|line| line.contains(&format!(" {event}:u"))).unwrap();
        line.split_whitespace().next().unwrap().replace(',', "").parse().unwrap()
    };
    for remark in [
        format!("# {:.2} insn per cycle (modelled)\n", 1004.0 / count("cycles")),
        format!("# modelled: {:.2}% of all branches\n", count("branch-misses") / 2.01),
    ] {
        assert!(table.contains(&remark), "{remark}{table}");
    }
    assert_eq!(table.matches("# modelled").count(), 5, "{table}");
}

#[test]
fn the_top_down_shares_add_up_at_each_level_and_are_marked_in_every_form() {
    let fixture = Fixture::new();
    fixture.build_loop(1000);
    for (cpu, levels, classes) in [("skylake", 1, 4), ("icelake", 1, 4), ("sapphirerapids", 2, 12)]
    {
        let line = format!("pmu stat --engine step --cpu {cpu} --topdown");
        let rows = objects(&fixture.succeed(&format!("{line} -j ./loop")).err);
        assert!(rows.len() == classes && rows.iter().all(|row| row["modelled"] == true));
        for level in 1..=levels {
            let shares = rows.iter().filter(|row| row["topdown-level"] == level);
            let sum: f64 = shares.map(|row| row["metric-value"].as_f64().unwrap()).sum();
            assert!((sum - 100.0).abs() < 2.0, "{rows:?}");
        }
        for (flags, mark) in [("", "# modelled: "), (" -x,", ",% of slots (modelled")] {
            let report = fixture.succeed(&format!("{line}{flags} ./loop")).err;
            assert_eq!(report.matches(mark).count(), classes, "{report}");
        }
    }
    fixture.fail(
        "pmu stat --engine step --cpu nehalem --topdown ./loop",
        1,
        "no events for top-down",
    );
}

#[test]
fn the_translator_is_the_usual_engine() {
    let fixture = Fixture::new();
    let rows = objects(&fixture.build_loop(1000).succeed("pmu stat -j ./loop").err);
    assert_eq!((&rows[0]["engine"], &rows[0]["count"]), (&json!("translate"), &json!(5004)));
}
