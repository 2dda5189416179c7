use crate::Desk;

/// The fields of each event.
fn stat(desk: &Desk, arguments: &str) -> Vec<Vec<String>> {
    let ran = desk.run(&format!("pmu stat -x ; {arguments}"));
    assert!(ran.err.contains("is simulated"), "{ran:?}");
    let rows = ran.err.lines().filter(|line| !line.starts_with('#'));
    rows.map(|line| line.split(';').map(String::from).collect()).collect()
}

fn counts(desk: &Desk, arguments: &str) -> Vec<String> {
    stat(desk, arguments).into_iter().map(|mut row| row.remove(0)).collect()
}

#[test]
fn a_loop_of_known_length_is_counted_exactly_on_every_preset() {
    let desk = Desk::new();
    desk.build_loop(1000);
    for preset in pmu_tests::WORKING_PRESETS {
        let events = "-e instructions:u,branches:u -e L1-dcache-loads,L1-dcache-stores";
        assert_eq!(
            counts(&desk, &format!("--cpu {preset} {events} -- ./loop")),
            ["5004", "1001", "2000", "1000"],
            "{preset}"
        );
    }
}

#[test]
fn a_dynamic_program_gives_the_same_counts_twice() {
    let desk = Desk::new();
    let [first, second] =
        [(); 2].map(|()| counts(&desk, "-e instructions:u,branches:u -- /bin/true"));
    assert_eq!(first, second);
    assert!(first[0].parse::<u64>().unwrap() > 10_000);
}

#[test]
fn repeats_faults_and_signals_count_as_they_retire() {
    let desk = Desk::new();
    desk.build("signals.s", &[]);
    assert_eq!(counts(&desk, "-e instructions,branches ./signals"), ["51", "13"]);
    assert_eq!(desk.run("pmu stat ./signals").status, 3);
}

#[test]
fn threads_children_and_the_programs_that_they_run_are_counted() {
    let desk = Desk::new();
    desk.build("family.s", &[]).build_loop(100);
    assert_eq!(counts(&desk, "-e instructions ./family ./loop"), [(2036 + 504).to_string()]);
}

#[test]
fn the_program_keeps_its_input_output_and_status() {
    let desk = Desk::new();
    let ran = desk
        .build("echo.s", &[])
        .feed("pmu stat -e instructions:u -o counts -- ./echo -o", b"hello");
    assert_eq!((ran.status, ran.out.as_str(), ran.err.as_str()), (7, "hello", ""));
    let report = std::fs::read_to_string(desk.path("counts")).unwrap();
    let expected = "\n Performance counter stats for './echo -o':\n\n                12      instructions:u\n\n The processor (icelake) is simulated";
    assert!(report.starts_with(expected), "{report}");
}

#[test]
fn twelve_events_on_four_counters_are_scaled_to_within_2_percent() {
    let desk = Desk::new();
    desk.build_loop(10_000);
    let events = ["branches:u", "MEM_INST_RETIRED.ALL_LOADS:u", "r82d0:u"].repeat(4).join(",");
    let rows = stat(&desk, &format!("--cpu skylake -e {events} ./loop"));
    assert_eq!(rows.len(), 12);
    for (row, exact) in rows.iter().zip([10_001.0, 20_000.0, 10_000.0].repeat(4)) {
        let [count, running] = [0, 4].map(|field| row[field].parse::<f64>().unwrap());
        assert!((count / exact - 1.0).abs() < 0.02 && (running - 33.3).abs() < 1.5, "{row:?}");
    }
    let table = desk.succeed(&format!("pmu stat --cpu skylake -e {events} ./loop")).err;
    assert_eq!(table.matches("%)\n").count(), 12, "{table}");
}

#[test]
fn a_number_that_is_not_a_true_count_is_never_shown_as_one() {
    let desk = Desk::new();
    desk.build_loop(2);
    let rows = stat(
        &desk,
        "--cpu skylake -e cycles,slots,cache-misses,instructions:k,{branches,branches,branches},branches ./loop",
    );
    let shown: Vec<_> = rows.iter().map(|row| format!("{} {}", row[0], row[6])).collect();
    assert_eq!(
        shown,
        [
            "14 modelled",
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
    let desk = Desk::new();
    desk.fail("pmu stat -e instrucions -- touch ran", 1, "did you mean instructions");
    desk.fail("pmu stat --cpu no-pmu -- touch ran", 1, "the hypervisor hides the PMU");
    desk.fail(
        "pmu stat --cpu skylake -e {r1,r2,r3,r4,r5} -- touch ran",
        1,
        "needed by r1, r2, r3, r4",
    );
    desk.fail("pmu stat -o missing/counts -- touch ran", 1, "cannot write missing/counts");
    desk.fail("pmu stat -- ./missing", 127, "cannot run ./missing");
    desk.fail("pmu stat -- /dev/null", 126, "cannot run /dev/null");
    assert!(!desk.path("ran").exists());
}
