//! The translator, against known programs and perf.

use crate::fixture::Fixture;
use std::fs;
use std::io::Read;
use std::os::unix::fs::PermissionsExt;

/// The exit status, and each event's count.
fn counts(fixture: &Fixture, engine: &str, arguments: &str) -> (i32, Vec<u64>) {
    let ran = fixture.run(&format!("pmu stat --engine {engine} -x ; -o counts {arguments}"));
    let report = fs::read_to_string(fixture.path("counts")).unwrap_or_else(|_| panic!("{ran:?}"));
    let rows = report.lines().filter(|line| !line.starts_with('#'));
    (ran.status, rows.map(|row| row.split(';').next().unwrap().parse().expect(row)).collect())
}

fn script(fixture: &Fixture, name: &str, text: &str) {
    // A child of another test could hold a file that this process wrote, and make exec fail.
    assert_eq!(fixture.feed(&format!("tee {name}"), text.as_bytes()).status, 0);
    fs::set_permissions(fixture.path(name), fs::Permissions::from_mode(0o755)).unwrap();
}

#[test]
fn the_engines_agree_exactly() {
    let fixture = Fixture::new();
    fixture
        .build_loop(1000)
        .build("signals.s", &[])
        .build("faults.s", &[])
        .build("family.s", &[])
        .build("pages.s", &[])
        .build("echo.s", &[]);
    let kinds = "instructions,branches,BR_INST_RETIRED.NEAR_CALL,BR_INST_RETIRED.COND_TAKEN,BR_INST_RETIRED.FAR_BRANCH";
    for program in [
        "./loop",
        "./signals",
        "./faults",
        "./family ./loop",
        "./family ./signals",
        "./echo",
        "./pages",
    ] {
        for events in
            [kinds, "instructions,branches,L1-dcache-loads,L1-dcache-stores,branches,cycles"]
        {
            let [step, translated] = ["step", "translate"]
                .map(|engine| counts(&fixture, engine, &format!("-e {events} {program}")));
            let exact = |(status, counts): &(i32, Vec<u64>)| (*status, counts[..5].to_vec());
            assert_eq!(exact(&translated), exact(&step), "{program}");
        }
    }
    assert_eq!(counts(&fixture, "translate", "-e instructions ./faults").0, 128 + 11);
}

#[test]
fn a_long_loop_is_counted_and_sampled_exactly() {
    let fixture = Fixture::new();
    fixture.build_loop(20_000_000);
    let events = "instructions,branches,L1-dcache-loads,L1-dcache-stores";
    assert_eq!(
        counts(&fixture, "translate", &format!("-e {events} ./loop")),
        (0, vec![100_000_004, 20_000_001, 40_000_000, 20_000_000])
    );
    assert!(
        fixture
            .succeed("pmu record -e instructions,branches -c 10000 ./loop")
            .err
            .contains("(12000 samples)")
    );
}

#[test]
fn scripts_and_what_they_exec_are_followed() {
    let fixture = Fixture::new();
    fixture.build_loop(10_000_000);
    script(&fixture, "twice", "#!/bin/sh -e\n./missing 2>/dev/null || ./loop | ./loop\nexit $1\n");
    script(&fixture, "nested", "#!/bin/sh\nexec ./twice 3\n");
    let (status, count) = counts(&fixture, "translate", "-e instructions ./nested");
    assert!(status == 3 && (100_000_000..103_000_000).contains(&count[0]), "{status} {count:?}");
}

#[test]
fn a_program_sees_its_own_name_arguments_and_environment() {
    let fixture = Fixture::new();
    script(&fixture, "show", "#!/bin/sh\necho \"$0|$1|$2\"\nexec env -i A=1 B=2,3 /usr/bin/env\n");
    assert_eq!(fixture.succeed("pmu stat -- ./show -d a,b").out, "./show|-d|a,b\nA=1\nB=2,3\n");
    fixture.fail("pmu stat missing", 127, "cannot run missing");
    fixture.fail("pmu stat /dev/null", 126, "cannot run /dev/null");
}

#[test]
fn counts_are_the_same_on_every_run() {
    let fixture = Fixture::new();
    let run = || {
        counts(
            &fixture,
            "translate",
            "-e instructions,branches,cycles,branch-misses,L1-dcache-load-misses sort /etc/passwd",
        )
    };
    assert_eq!([run(), run()], [run(), run()].map(|(_, counts)| (0, counts)));
}

#[test]
fn a_pointer_chase_is_back_end_bound_and_random_bits_are_bad_speculation() {
    let fixture = Fixture::new();
    fixture.build("chase.c", &["-O1"]);
    for cpu in ["skylake", "icelake", "alderlake-e", "goldmont"] {
        for (argument, class) in [("chase", "back"), ("coin", "spec")] {
            let report = fixture
                .succeed(&format!("pmu stat --cpu {cpu} --topdown -x ; ./chase {argument}"))
                .err;
            let shares = report
                .lines()
                .filter_map(|line| Some((line.split(';').next()?.parse::<f64>().ok()?, line)));
            let (_, largest) = shares
                .reduce(|first, other| if other.0 > first.0 { other } else { first })
                .expect(&report);
            assert!(largest.to_lowercase().contains(class), "{cpu}: {report}");
        }
    }
}

#[test]
#[ignore = "needs perf"]
fn threads_children_signals_libraries_and_written_code_have_their_samples_and_stacks() {
    let fixture = Fixture::new();
    fixture.build("busy.c", &["-O2", "-shared", "-fPIC", "-DLIBRARY"]);
    fs::rename(fixture.path("busy"), fixture.path("library.so")).unwrap();
    fixture
        .build("busy.c", &["-O2", "-fomit-frame-pointer", "-pthread"])
        .succeed("pmu record -g -c 20000 ./busy");
    let script = fixture.succeed("perf script -i perf.data -F tid,ip,sym").out;
    let stacks: Vec<Vec<&str>> = script
        .split("\n\n")
        .map(|sample| sample.lines().filter_map(|line| line.split_whitespace().last()).collect())
        .collect();
    let with = |start: &[&str]| {
        stacks
            .iter()
            .filter(|stack| stack.get(1..).is_some_and(|frames| frames.starts_with(start)))
            .collect::<Vec<_>>()
    };
    let mut threads = Vec::new();
    for (function, caller, samples) in [
        ("in_thread", "thread", 100),
        ("in_child", "main", 100),
        ("in_handler", "handler", 100),
        ("after_longjmp", "main", 100),
        ("in_library", "main", 100),
        ("[unknown]", "main", 125),
    ] {
        let found = with(&[function, "inner", "outer", caller]);
        assert!(
            found.len().abs_diff(samples) <= 1,
            "{} in {function}: {:?}",
            found.len(),
            with(&[function]).first()
        );
        threads.push(found[0][0]);
    }
    threads.sort_unstable();
    threads.dedup();
    assert_eq!(threads.len(), 3);
}

#[test]
#[ignore = "needs perf"]
fn a_killed_or_crashed_program_leaves_a_whole_recording() {
    let fixture = Fixture::new();
    let samples = || fixture.succeed("perf script -i perf.data -F ip").out.lines().count() as u64;
    let mut pmu =
        fixture.build("forever.s", &[]).command("pmu record -c 100 ./forever").spawn().unwrap();
    pmu.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
    fixture.feed("sh", format!("kill -TERM {}", pmu.id()).as_bytes());
    assert_eq!((pmu.wait().unwrap().code(), samples()), (Some(128 + 15), 100));

    fixture.build("faults.s", &[]).fail(
        "pmu record -c 2 ./faults",
        128 + 11,
        "killed by signal 11",
    );
    assert_eq!(samples(), counts(&fixture, "step", "-e instructions ./faults").1[0] / 2);
}

#[test]
fn a_child_that_outlives_the_program_runs_on_natively() {
    let fixture = Fixture::new();
    script(&fixture, "leave", "#!/bin/sh\n(sleep 1; ./loop; echo x) &\nsleep 0.2\n");
    fixture.build_loop(1_000_000).build("orphan.s", &[]);
    // The second parent ends at once, often before its child has run at all.
    for program in ["./leave", "./orphan", "./orphan", "./orphan"] {
        let ran = fixture.succeed(&format!("pmu stat {program}"));
        assert!(ran.out.trim() == "x" && ran.err.contains("outlive the program"), "{ran:?}");
    }
}
