//! A program behaves as it does with no engine under it, and counts the same on every run.

use crate::fixture::Fixture;
use std::process::Command;

#[test]
#[ignore = "needs a static C library"]
fn threads_signals_forks_and_changing_code_give_what_they_give_natively() {
    let fixture = Fixture::new();
    let cases = fixture.build("natively.c", &["-O1", "-static"]).out("./natively");
    assert!(cases.lines().count() > 10);
    for case in cases.lines() {
        let native = fixture.out(&format!("./natively {case}"));
        assert!(!native.is_empty(), "{case}");
        for flags in ["stat", "stat -d", "record -g -c 101 --user-regs", "stat --engine step"] {
            assert_eq!(
                fixture.out(&format!("pmu {flags} ./natively {case}")),
                native,
                "{flags} {case}"
            );
        }
    }
}

#[test]
#[ignore = "needs glibc 2.35"]
fn restartable_sequences_lose_no_update() {
    let fixture = Fixture::new();
    fixture.build("rseq.c", &["-O1", "-pthread"]);
    assert_eq!([fixture.out("./rseq"), fixture.out("pmu stat ./rseq")], ["800\n"; 2]);
}

/// The cache is sized by the limit on files. With this limit, a shell fills it several times.
#[test]
fn a_cache_that_is_full_or_cannot_be_made_changes_no_count() {
    let fixture = Fixture::with_shell();
    fixture.build_loop(100);
    let count = |limit: &str, program: &str| {
        let said = fixture
            .succeed(&format!("ulimit -f {limit}; pmu stat -x, -e instructions:u {program}"))
            .err;
        (
            said.lines().find_map(|line| line.split(',').next()?.parse::<u64>().ok()).unwrap(),
            said.contains("single-stepped"),
        )
    };
    let program =
        "bash -c 'for turn in 1 2 3; do printf -v text %q $((turn * 7)); [[ $text =~ 1+ ]]; done'";
    let [(limited, is_stepped), (free, _)] = ["3000", "unlimited"].map(|it| count(it, program));
    // The shell formats its process id, which may gain a digit.
    assert!(limited.abs_diff(free) < 200 && !is_stepped, "{limited} and {free}");
    assert_eq!(count("100", "./loop"), (504, true));
}

#[test]
fn limits_on_the_stack_and_the_address_space_are_no_hindrance() {
    let fixture = Fixture::with_shell();
    for limit in ["-s $(ulimit -H -s)", "-v 400000", "-n 20"] {
        let ran = fixture
            .succeed(&format!("ulimit {limit}; pmu stat sh -c 'ulimit -n; ls /proc/self/fd'"));
        assert_eq!(
            ran.out,
            fixture.out(&format!("ulimit {limit}; sh -c 'ulimit -n; ls /proc/self/fd'"))
        );
        assert!(!ran.err.contains("pmu: "), "{ran:?}");
    }
}

#[test]
fn the_signals_that_are_blocked_or_ignored_are_handed_down() {
    let fixture = Fixture::with_shell();
    let [native, counted] = ["", "pmu stat"].map(|pmu| {
        fixture.out(&format!("env --ignore-signal=PIPE --block-signal=USR1 {pmu} grep -E 'Sig(Blk|Ign)' /proc/self/status"))
    });
    assert!(native == counted && native.contains("0200\n"), "{native} {counted}");
}

#[test]
fn the_processor_the_time_stamp_and_random_bytes_are_the_same_on_every_run() {
    let fixture = Fixture::new();
    fixture.build("values.c", &["-O1"]);
    let [first, again, stepped, seeded, hosts] =
        ["", "-d ", "--engine step ", "--seed 1 ", "--host-values "].map(|flags| {
            Vec::from_iter(
                fixture.out(&format!("pmu stat {flags}./values")).lines().map(String::from),
            )
        });
    assert!(first == again && first == stepped, "{first:?} {again:?} {stepped:?}");
    assert_eq!(first[0], "GenuineIntel 506e3");
    assert_eq!(hosts[0], fixture.out("./values").lines().next().unwrap());
    // RDRAND, AT_RANDOM, and `getrandom` in a child and in its parent.
    assert!(
        (2..6).all(|line| first[line] != seeded[line] && first[line] != hosts[line])
            && first[4] != first[5]
    );
}

#[test]
fn memory_does_not_grow_with_the_programs_that_have_ended() {
    let fixture = Fixture::with_shell();
    let script = "for runs in 5 60; do for _ in $(seq $runs); do ls >/dev/null; done; grep VmHWM /proc/$PPID/status; done";
    let peaks = fixture.out(&format!("pmu record -g bash -c '{script}'"));
    let peaks =
        Vec::from_iter(peaks.split_whitespace().filter_map(|word| word.parse::<u64>().ok()));
    assert!(peaks[1] < peaks[0] + 4096, "{peaks:?} KiB");
}

#[test]
#[ignore = "needs root, and setpriv"]
fn a_program_that_drops_its_privileges_is_still_counted() {
    let fixture = Fixture::with_shell();
    fixture.build_loop(1_000_000).succeed("chmod 755 .");
    let said = fixture
        .succeed("pmu stat -x, -e instructions:u setpriv --reuid 65534 sh -c './loop; ./loop'")
        .err;
    assert!(
        said.split(',').next().unwrap().parse::<u64>().unwrap() > 10_000_000
            && !said.contains("partial"),
        "{said}"
    );

    // Without privileges, a set-user-ID program runs as it should only if it is not traced.
    fixture.succeed("cp /usr/bin/id $(which pmu) . && chmod u+s id");
    let ran = fixture.succeed("setpriv --reuid 65534 ./pmu stat sh -c './id -u; true'");
    assert!(
        ran.out == "0\n"
            && ran.err.contains("/id could not be followed")
            && ran.err.contains("(partial)"),
        "{ran:?}"
    );
    fixture.fail("setpriv --reuid 65534 ./pmu stat ./id", 126, "set-user-ID");
}

#[test]
#[ignore = "needs python3 with its tests, node, make, gcc and cargo"]
fn real_programs_pass_their_own_checks() {
    let fixture = Fixture::with_cargo();
    let python = std::env::var("PMU_PYTHON_TESTS").unwrap_or("test_struct test_bisect".into());
    let queue = "import multiprocessing as m, threading as t, time\n\
                 t.Thread(target=time.sleep, args=[9], daemon=True).start()\n\
                 q = m.Queue(); p = m.Process(target=q.put, args=[7]); p.start(); print(q.get()); p.join()";
    let sums = "let s = 0; for (let i = 0; i < 3e5; i++) s = (s * 31 + JSON.parse('[' + i % 7 + ']')[0]) | 0; console.log(s)";
    let makefile = "all: a.o b.o\n\tcc -o sum a.o b.o && ./sum\n";
    fixture.write("queue_.py", queue).write("sums.js", sums).write("Makefile", makefile);
    fixture
        .write("a.c", "int b(void); int main(void) { return b() != 7; }")
        .write("b.c", "int b(void) { return 7; }");
    let mut cargo = Command::new(env!("CARGO"));
    assert!(
        cargo
            .args(["new", "--quiet", "--lib", "--vcs", "none"])
            .arg(fixture.path("small"))
            .status()
            .unwrap()
            .success()
    );
    for (line, expected) in [
        (format!("/usr/bin/python3 -m test {python}"), "SUCCESS".into()),
        ("/usr/bin/python3 queue_.py".into(), "7".into()),
        ("node sums.js".into(), fixture.out("node sums.js")),
        ("make -j3".into(), "./sum".into()),
        (
            "cargo test --lib --offline --manifest-path small/Cargo.toml --target-dir built".into(),
            "1 passed".into(),
        ),
    ] {
        let ran = fixture.succeed(&format!("pmu stat {line}"));
        assert!(ran.out.contains(&expected) && !ran.err.contains("pmu: "), "{line}: {ran:?}");
    }
}
