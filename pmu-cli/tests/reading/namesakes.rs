//! Functions, variables and files that share a name, and must not be added up.

use crate::fixture::Fixture;
use pmu_trace::{Profile, Recording};

const BARE: &str = "-g -nostdlib -static -Wl,--build-id -o program";
const CALLED: &str = "'-DSTEP=__attribute__((noinline))' -DOTHER=step";
const INLINED: &str = "'-DSTEP=inline __attribute__((always_inline))' -DOTHER=caller";
const RECORD: &str = "pmu record -g -e intel_pt//u,instructions:u -c 97 ./program";

fn statics(how: &str) -> Fixture {
    let fixture = Fixture::with_shell();
    fixture.out(&format!(
        "mkdir a b; for it in a b; do cp $TESTS/reading/programs/namesake.c $it; done
         cc -c -g {how} b/namesake.c && cc {BARE} {how} -DFIRST a/namesake.c namesake.o && {RECORD}"
    ));
    fixture
}

fn overloads(how: &str) -> Fixture {
    let fixture = Fixture::with_shell();
    fixture.out(&format!("clang {BARE} {how} $TESTS/reading/programs/overloads.cc && {RECORD}"));
    fixture
}

/// The rows that have a tenth or more, as their per cent to the nearest ten and their last word.
fn shares(fixture: &Fixture, line: &str) -> Vec<String> {
    let share = |row: &String| {
        let tens = (row.split_once('%')?.0.parse::<f64>().ok()? / 10.0).round();
        (tens > 0.0).then(|| format!("{tens}0 {}", row.rsplit(' ').next().unwrap()))
    };
    fixture.rows(line).iter().filter_map(share).collect()
}

const APART: [&str; 3] = ["40 hot", "30 step", "30 step"];

#[test]
fn static_functions_of_one_name_stay_apart_in_every_output() {
    let fixture = statics(CALLED);
    for flags in ["", "--sort symbol", "--inline"] {
        assert_eq!(shares(&fixture, &format!("pmu report {flags}")), APART, "{flags}");
    }
    assert_eq!(shares(&fixture, "pmu report --children")[1..], APART);
    let lines = shares(&fixture, "pmu report --sort srcline");
    assert_eq!(lines, ["40 namesake.c:12", "30 namesake.c:7", "30 namesake.c:7"]);

    let mut profile = Profile::default();
    Recording::open(fixture.path("perf.data")).unwrap().for_each(|it| profile.add(&it.unwrap()));
    assert_eq!(
        Vec::from_iter(profile.rows().iter().take(3).map(|it| &*it.function)),
        ["hot", "step", "step"]
    );

    assert_eq!(profile.problems().count(), 0);

    let places = fixture.rows(r"nm -n program | sed -n 's/^0*\(.*\) t step/step [program+0x\1]/p'");
    let folded =
        fixture.rows(r"pmu convert -f folded | sed -n 's/^program;_start;\(step.*\) .*/\1/p'");
    assert!(folded.len() == 2 && folded[0] == "step" && places.contains(&folded[1]), "{folded:?}");
    let pprof = fixture.out("pmu convert -f pprof | gunzip");
    assert_eq!(places.iter().filter(|&place| pprof.contains(place)).count(), 1, "{places:?}");
    assert_eq!(fixture.out("pmu convert -f perfetto").matches(r#""name":"step""#).count(), 2);
    assert_eq!(fixture.rows("pmu pt calls | awk '$4 == \"step\" { print $3 }'"), ["1", "1"]);
}

#[test]
fn inlined_functions_of_one_name_stay_apart() {
    assert_eq!(shares(&statics(INLINED), "pmu report --inline"), APART);
}

#[test]
fn static_variables_of_one_name_stay_apart() {
    let fixture = statics(CALLED);
    fixture.out("pmu record -d -e mem-stores:upp -c 7 ./program");
    let rows = fixture.rows("pmu report --mem-mode --sort symbol_daddr");
    assert_eq!(rows.iter().filter(|row| row.ends_with(" counter")).count(), 2, "{rows:?}");
}

#[test]
#[ignore = "needs clang and perf"]
fn overloads_stay_apart_as_they_do_in_perf() {
    let fixture = overloads(CALLED);
    assert_eq!(shares(&fixture, "pmu report"), APART);
    let perf = "perf report --stdio --no-itrace --no-children -g none --fields overhead,symbol";
    assert_eq!(shares(&fixture, perf), APART);
    let fixture = overloads(INLINED);
    assert_eq!(shares(&fixture, "pmu report --inline"), APART);
    assert_eq!(
        fixture.out("pmu convert -f folded").matches(";_start;step [program _Z4step").count(),
        1
    );
}
