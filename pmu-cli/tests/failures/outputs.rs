//! Which files an output may replace, who may read it, and how it shares a stream.

use super::disks::is_harmless;
use super::{CONVERTERS, RUNNERS, fixture};

const IS_INPUT: &str = "is also an input";

#[test]
fn no_conversion_replaces_the_recorded_program_by_any_name() {
    let fixture = fixture();
    fixture.out("ln -s loop soft; ln loop hard");
    for line in CONVERTERS {
        for name in ["loop", "soft", "hard", "$PWD/./loop"] {
            is_harmless(&fixture, &line.replace(" out", &format!(" {name}")), IS_INPUT);
        }
    }
    is_harmless(&fixture, "pmu convert -f folded >>perf.data", IS_INPUT);
}

#[test]
fn no_conversion_replaces_a_file_that_names_come_from() {
    let fixture = fixture();
    fixture.out("objcopy --only-keep-debug loop names; objcopy -S --add-gnu-debuglink=names loop");
    for line in ["pmu convert -f folded", "pmu pt calls"] {
        is_harmless(&fixture, &format!("{line} -o names"), IS_INPUT);
        fixture.out("mkdir -p root$PWD; cp loop root$PWD");
        fixture.fail(&format!("{line} --symfs root -o root$PWD/loop"), 1, IS_INPUT);
        fixture.out("cmp loop root$PWD/loop");
    }
}

#[test]
fn no_conversion_replaces_a_part_of_a_recording_that_is_a_directory() {
    let fixture = fixture();
    fixture.out("mkdir dir; cp perf.data dir/data; touch dir/data.0; ln -s dir/data link");
    for name in ["dir/data", "dir/data.0", "link"] {
        fixture.fail(&format!("pmu convert dir -f folded -o {name}"), 1, IS_INPUT);
    }
    fixture.out("cmp perf.data dir/data && test ! -s dir/data.0");
    let beside = "pmu convert dir -o dir/data.folded";
    assert_eq!(
        fixture.out(&format!("{beside}; {beside}; cat dir/*.folded")),
        fixture.out("pmu convert -f folded")
    );
}

#[test]
fn no_run_replaces_what_the_program_runs_or_is_given() {
    let fixture = fixture();
    fixture
        .out(r"printf '#!%s\n' $PWD/loop >wrapper; chmod +x wrapper; cp loop new.old; echo 1 >new");
    for command in ["pmu stat --engine step", "pmu record --engine step"] {
        for line in [
            format!("PATH=$PWD:$PATH {command} -o loop loop"),
            format!("{command} -o loop ./wrapper"),
            format!("{command} -o script ./loop script"),
            format!("{command} -o script ./loop <script"),
        ] {
            is_harmless(&fixture, &line, IS_INPUT);
        }
    }
    is_harmless(&fixture, "pmu record -o new ./new.old", "new.old, which is an input");
    is_harmless(
        &fixture,
        "pmu qemu --kernel loop --trace-msr out -- -drive file=out,if=ide",
        IS_INPUT,
    );
}

#[test]
fn no_run_replaces_an_event_file() {
    let fixture = fixture();
    fixture.out("cp -r $TESTS/../../pmu-events/tests/ordinary/fixtures/events .");
    for command in ["stat", "record"] {
        let line = format!("pmu {command} --events events -o events/mapfile.csv ./loop");
        fixture.fail(&line, 1, IS_INPUT);
    }
}

#[test]
fn a_recording_is_private_whatever_it_replaces() {
    let fixture = fixture();
    for line in [RUNNERS[3], RUNNERS[4], CONVERTERS[0]] {
        let modes = format!(
            "umask 022; chmod 644 perf.data; rm out; {line}; stat -c %a out; \
             chmod 666 out; {line}; stat -c %a out"
        );
        assert_eq!(fixture.out(&modes), "600\n600\n", "{line}");
    }
}

#[test]
fn a_conversion_is_no_more_public_than_its_recording_or_the_earlier_file() {
    let fixture = fixture();
    for line in &CONVERTERS[1..] {
        for (before, mode) in [
            ("chmod 600 perf.data; rm out", "600\n"),
            ("chmod 400 perf.data; chmod 644 out", "600\n"),
            ("chmod 640 perf.data; rm out", "640\n"),
            ("chmod 666 perf.data; rm out", "644\n"),
            ("chmod 644 perf.data; chmod 604 out", "604\n"),
        ] {
            let found = fixture.out(&format!("umask 022; {before}; {line}; stat -c %a out"));
            assert_eq!(found, mode, "{before}; {line}");
        }
    }
    assert_eq!(fixture.out(&format!("umask 027; rm out; {}; stat -c %a out", RUNNERS[0])), "640\n");
}

#[test]
fn a_report_keeps_its_place_among_what_else_goes_to_a_redirected_stream() {
    let fixture = fixture();
    fixture.out("ln -s /dev/stderr link");
    for (name, stream) in [
        ("/dev/stderr", 2),
        ("/dev/stdout", 1),
        ("/dev/fd/7", 7),
        ("/proc/self/fd/2", 2),
        ("link", 2),
    ] {
        let stat = format!("pmu stat --engine step -x, -e instructions:u -o {name} ./loop");
        let line =
            format!("{{ echo before >&{stream}; {stat}; echo after >&{stream}; }} {stream}>log");
        let log = fixture.out(&format!("{line}; cat log"));
        let is_in_order =
            log.starts_with("before\n504,,instructions:u,") && log.ends_with("\nafter\n");
        assert!(is_in_order, "{name}: {log}");
    }
}
