//! The translator against single steps: every sample, branch, PEBS record and trace must be the same.

use super::random_program;
use crate::fixture::Fixture;
use pmu_trace::What;
use std::collections::BTreeMap;

/// Flags for `pmu record`. Between them they have each thing that translated code can log.
const RECORDINGS: [&str; 6] = [
    "-e instructions:u,branches:u -c 53 -g",
    "-e branches:u -c 29 -b",
    "-e mem-loads:upp,cycles:u -c 37 -d -W",
    "-e instructions:upp -c 7 -I",
    "-e cycles:u -c 97 --call-graph dwarf,64",
    "-e intel_pt//u",
];

/// The program's output, and what has been recorded of each thread in the order of their starts.
fn record(
    fixture: &Fixture,
    engine: &str,
    flags: &str,
    program: &str,
) -> (i32, Vec<u8>, Vec<Vec<String>>) {
    let line = format!("pmu record --engine {engine} {flags} {program}");
    let output = fixture.command(&line).stdin(std::process::Stdio::null()).output().unwrap();
    assert!(
        String::from_utf8_lossy(&output.stderr).contains("Captured and wrote"),
        "{line}: {output:?}"
    );
    let mut threads = BTreeMap::<u32, Vec<String>>::new();
    for record in fixture.records() {
        if let What::Sample(mut sample) = record.what {
            // A copy of the stack reaches into what the program has never written.
            sample.user_stack.truncate(if program.contains("random") { usize::MAX } else { 0 });
            threads.entry(record.thread.tid).or_default().push(format!("{sample:x?}"));
        }
    }
    if flags.contains("intel_pt") {
        let flow = fixture.out("pmu pt flow perf.data");
        let is_instruction =
            |line: &&str| line.starts_with("0x") || u64::from_str_radix(line.trim(), 16).is_ok();
        threads.insert(0, flow.lines().filter(is_instruction).map(String::from).collect());
    }
    (output.status.code().unwrap(), output.stdout, threads.into_values().collect())
}

#[track_caller]
fn assert_engines_agree(fixture: &Fixture, flags: &str, program: &str) {
    let [stepped, translated] =
        ["step", "translate"].map(|engine| record(fixture, engine, flags, program));
    assert!(stepped.2.iter().flatten().next().is_some(), "{flags} {program} has recorded nothing");
    for (stepped, translated) in stepped.2.iter().flatten().zip(translated.2.iter().flatten()) {
        assert_eq!(translated, stepped, "{flags} {program}");
    }
    assert!(stepped == translated, "{flags} {program}");
}

fn build_random(seed: u64, turns: u32, microseconds: u32) -> Fixture {
    let fixture = Fixture::new();
    fixture.write("random.s", random_program::source(seed, turns, microseconds));
    // Every other program is where addresses do not fit in 32 bits.
    let place = if seed.is_multiple_of(2) { "-static" } else { "-static-pie" };
    fixture.succeed(&format!("cc -nostdlib {place} -o random random.s"));
    fixture
}

fn seeds(usual: u64) -> std::ops::Range<u64> {
    0..std::env::var("PMU_SEEDS").map_or(usual, |count| count.parse().unwrap())
}

#[test]
fn random_programs_give_the_same_recordings() {
    for seed in seeds(4) {
        println!("seed {seed}");
        let fixture = build_random(seed, 1, 0);
        RECORDINGS.iter().for_each(|flags| assert_engines_agree(&fixture, flags, "./random"));
    }
}

/// Each signal lands somewhere in translated code, whose state has to be recovered there.
#[test]
fn signals_at_random_moments_change_nothing_but_their_own_instructions() {
    for seed in seeds(3) {
        let run = |microseconds, flags: &str| {
            let fixture = build_random(seed, 6, microseconds);
            let output = fixture.command(&format!("pmu {flags} ./random")).output().unwrap();
            let (ticks, state) =
                output.stdout.split_first_chunk().unwrap_or_else(|| panic!("{output:?}"));
            let count =
                String::from_utf8_lossy(&output.stderr).split(',').next().unwrap().parse::<u64>();
            (u64::from_le_bytes(*ticks), count.ok(), state.to_vec())
        };
        let (_, count, state) = run(0, "stat -x, -e instructions:u");
        for flags in [
            "stat -x, -e instructions:u",
            "stat -x, -e instructions:u,cycles:u",
            "record --call-graph dwarf",
        ] {
            let (ticks, with_ticks, same) = run(250, flags);
            assert!(ticks > 0 && same == state, "seed {seed}, {flags}: {ticks} signals");
            assert!(
                with_ticks == count.map(|it| it + 4 * ticks) || flags.starts_with("record"),
                "seed {seed}, {flags}"
            );
        }
    }
}

#[test]
fn programs_with_signals_faults_forks_and_execs_give_the_same_recordings() {
    let fixture = Fixture::new();
    fixture.build_loop(300).build("signals.s", &[]).build("faults.s", &[]).build("family.s", &[]);
    for program in ["./signals", "./faults"] {
        assert_engines_agree(
            &fixture,
            "-e instructions:u,branches:u -c 3 -g --user-regs=bx,sp,ip,flags",
            program,
        );
    }
    // A sample that is due at the first event after a task switch comes one later, so only traces are compared.
    for program in ["./signals", "./faults", "./family ./loop", "./family ./signals"] {
        assert_engines_agree(&fixture, "-e intel_pt//u", program);
    }
}

#[test]
#[ignore = "needs a static C library"]
fn a_jit_and_coroutines_give_the_same_recordings() {
    let fixture = Fixture::new();
    fixture.build("natively.c", &["-O1", "-static"]).build("stacks.c", &["-static", "-DALONE"]);
    for program in ["./natively changing_code", "./stacks"] {
        [0, 2, 5]
            .iter()
            .for_each(|&index| assert_engines_agree(&fixture, RECORDINGS[index], program));
    }
}
