//! `pmu record -e intel_pt//u`, against libipt, perf and what is known to have run.

use crate::fixture::Fixture;
use pmu_trace::{Mapping, What};
use std::collections::BTreeMap;
use std::fs;

/// The addresses that each thread ran, in any order of the threads.
type Paths = Vec<Vec<u64>>;

fn hex(word: &str) -> u64 {
    u64::from_str_radix(word, 16).unwrap_or_else(|_| panic!("{word} is no address"))
}

fn sorted(paths: impl IntoIterator<Item = Vec<u64>>) -> Paths {
    let mut paths: Paths = paths.into_iter().collect();
    paths.sort_unstable();
    paths
}

fn by_perf(fixture: &Fixture) -> Paths {
    let mut paths = BTreeMap::<_, Vec<_>>::new();
    for line in fixture.succeed("perf script -i perf.data --itrace=i1ie -F tid,ip").out.lines() {
        let [tid, ip] = line.split_whitespace().collect::<Vec<_>>()[..] else {
            panic!("perf: {line}")
        };
        paths.entry(tid.to_owned()).or_default().push(hex(ip));
    }
    sorted(paths.into_values())
}

/// Each thread's stream, and all the mappings.
fn streams(fixture: &Fixture) -> (BTreeMap<u32, Vec<u8>>, Vec<Mapping>) {
    let (mut streams, mut mappings) = (BTreeMap::<_, Vec<_>>::new(), Vec::new());
    for record in fixture.records() {
        match record.what {
            What::Trace(chunk) => streams.entry(record.thread.tid).or_default().extend(chunk.bytes),
            What::Map(mapping) if mapping.path.is_file() => mappings.push(mapping),
            _ => {}
        }
    }
    (streams, mappings)
}

fn by_pmu(fixture: &Fixture) -> Paths {
    sorted(streams(fixture).0.keys().map(|tid| {
        let flow = fixture.succeed(&format!("pmu pt flow --tid {tid} perf.data")).out;
        let instructions = flow.lines().filter(|line| !line.starts_with('['));
        instructions.map(|line| hex(line.split_whitespace().next().unwrap())).collect()
    }))
}

/// No two programs may be at the same addresses.
fn by_libipt(fixture: &Fixture) -> Paths {
    if !fixture.path("flow").exists() {
        fs::copy(pmu_tests::workspace().join("tests/recorders/flow.c"), fixture.path("flow.c"))
            .unwrap();
        fixture.succeed("cc flow.c -o flow -lipt");
    }
    let (streams, mappings) = streams(fixture);
    let mut line = String::from("./flow trace 0 3 1 1 0");
    for Mapping { addresses, path, offset, .. } in mappings {
        let code = fs::read(path).unwrap().split_off(offset as usize);
        let length = code.len().min((addresses.end - addresses.start) as usize);
        fs::write(fixture.path(&addresses.start.to_string()), &code[..length]).unwrap();
        line += &format!(" {0} {0}", addresses.start);
    }
    sorted(streams.values().map(|stream| {
        fs::write(fixture.path("trace"), stream).unwrap();
        let address =
            |line: &str| hex(line.strip_prefix("i ").expect(line).split(' ').next().unwrap());
        fixture.succeed(&line).out.lines().map(address).collect()
    }))
}

/// What ran, with no part of Intel PT in it: a precise event has every other instruction.
fn by_samples(fixture: &Fixture, engine: &str, program: &str) -> Vec<Vec<u64>> {
    fixture.run(&format!(
        "pmu record --engine {engine} --cpu skylake -e instructions:upp -c 2 {program}"
    ));
    let mut paths = BTreeMap::<_, Vec<_>>::new();
    for record in fixture.records() {
        if let What::Sample(sample) = record.what {
            paths.entry(record.thread.tid).or_default().push(sample.ip.unwrap());
        }
    }
    sorted(paths.into_values())
}

#[track_caller]
fn assert_same(decoded: &Paths, ran: &Paths, case: &str) {
    let lengths = |paths: &Paths| paths.iter().map(Vec::len).collect::<Vec<_>>();
    assert_eq!(lengths(decoded), lengths(ran), "{case}");
    let pairs = decoded.iter().flatten().zip(ran.iter().flatten());
    assert_eq!(pairs.enumerate().find(|(_, (decoded, ran))| decoded != ran), None, "{case}");
}

/// Returns the trace's paths, once they have been held against the count and the samples.
fn record(fixture: &Fixture, engine: &str, event: &str, program: &str) -> Paths {
    let sampled = by_samples(fixture, engine, program);
    let report =
        fixture.run(&format!("pmu stat --engine {engine} -x ; -e instructions {program}")).err;
    let count = report.lines().find_map(|line| line.split(';').next()?.parse::<usize>().ok());
    fixture.run(&format!("pmu record --engine {engine} -e {event} {program}"));
    let (paths, case) = (by_pmu(fixture), format!("{engine} {event} {program}"));
    assert_eq!(Some(paths.iter().flatten().count()), count, "{case}");
    let every_other = paths.iter().map(|path| path.iter().skip(1).step_by(2).copied().collect());
    // So short a period can lose a sample where threads take turns.
    if paths.len() == 1 {
        assert_same(&sorted(every_other), &sampled, &case);
    }
    paths
}

fn build_all(fixture: &Fixture) -> &Fixture {
    fixture.build_loop(100).build("faults.s", &[]).build("signals.s", &[]).build("pages.s", &[]);
    fixture.build("family.s", &[]).build("loads.s", &[])
}

#[test]
fn a_stepped_trace_has_exactly_the_instructions_of_the_source() {
    let fixture = Fixture::new();
    let at = fixture.build("loads.s", &[]).labels("loads");
    fixture.succeed("pmu record --engine step -e intel_pt//u ./loads");
    let turn = [
        at["again"],
        at["misses"],
        at["stores"],
        at["stores"] + 7,
        at["calls"],
        at["outer"],
        at["inner"],
        at["returns"],
        at["leaves"],
        at["back"],
        at["loops"],
    ];
    let mut ran = vec![at["_start"], at["_start"] + 8];
    ran.extend(turn.repeat(1000).into_iter().chain([2, 7, 9].map(|bytes| at["loops"] + bytes)));
    assert_same(&by_pmu(&fixture), &vec![ran], "loads");
}

#[test]
#[ignore = "needs perf and libipt-dev"]
fn libipt_and_perf_find_exactly_the_instructions_that_ran() {
    let fixture = Fixture::new();
    build_all(&fixture);
    for program in ["./faults", "./signals", "./pages", "./family ./loop"] {
        let [step, translated] = ["step", "translate"].map(|engine| {
            let (ran, case) =
                (record(&fixture, engine, "intel_pt//u", program), format!("{engine} {program}"));
            assert_same(&by_perf(&fixture), &ran, &case);
            if !program.contains("family") {
                assert_same(&by_libipt(&fixture), &ran, &case);
            }
            ran
        });
        assert_same(&translated, &step, program);
    }
}

#[test]
#[ignore = "needs perf and libipt-dev"]
fn a_real_program_decodes_with_every_term_and_beside_samples() {
    let fixture = Fixture::new();
    let program = "sort /etc/passwd";
    let ran = record(&fixture, "translate", "intel_pt//u", program);
    for flags in [
        "-e intel_pt//u",
        "-e intel_pt/cyc,mtc,noretcomp,psb_period=0/u",
        "-e intel_pt/tsc=0/u --cpu alderlake-p",
        "-e intel_pt//u --cpu broadwell",
    ] {
        fixture.succeed(&format!("pmu record {flags} {program}"));
        assert_same(&by_libipt(&fixture), &ran, flags);
        assert_same(&by_perf(&fixture), &ran, flags);
    }
    fixture.succeed(&format!("pmu record -e cycles:u,intel_pt//u -b -c 1000 {program}"));
    assert!(fixture.samples().len() > 100);
    assert_same(&by_libipt(&fixture), &ran, "beside samples");

    fixture.succeed("pmu record --engine step -e intel_pt//u /bin/true");
    assert_same(&by_libipt(&fixture), &by_perf(&fixture), "stepped");
    assert_same(&by_pmu(&fixture), &by_perf(&fixture), "stepped");
}

#[test]
fn a_trace_longer_than_its_buffer_loses_nothing() {
    let fixture = Fixture::new();
    fixture.build_loop(8_000_000);
    for cpu in ["icelake", "broadwell"] {
        fixture.succeed(&format!("pmu record --cpu {cpu} -e intel_pt//u ./loop"));
        assert!(streams(&fixture).0.values().all(|stream| stream.len() > 1 << 20));
        assert_eq!(
            fixture.succeed("pmu pt flow --count perf.data").out.trim(),
            "40000004",
            "{cpu}"
        );
    }
}

#[test]
#[ignore = "needs a static C library"]
fn code_that_is_in_no_file_decodes_in_each_version() {
    let fixture = Fixture::new();
    let patched =
        fixture.build("written.c", &["-O1", "-pthread", "-static"]).labels("written")["patched"];
    for engine in ["step", "translate"] {
        let flags = "-e intel_pt//u,instructions:u -c 1000000000";
        let said = fixture.succeed(&format!("pmu record --engine {engine} {flags} ./written")).err;
        let paths = by_pmu(&fixture);
        let ran = paths.iter().flatten().count();
        assert!(paths.len() == 3 && said.contains(&format!("only {ran} times")), "{ran}: {said}");
        let times = |offset| paths.iter().flatten().filter(|ip| **ip == patched + offset).count();
        assert_eq!([0, 1, 4].map(times), [4, 1, 4], "{engine}");
    }
}

#[test]
#[ignore = "needs perf and libipt-dev"]
fn signals_that_come_between_any_two_blocks_leave_the_trace_exact() {
    let fixture = Fixture::new();
    let handler = fixture.build("alarms.c", &["-O1", "-no-pie"]).labels("alarms")["handler"];
    let flags = "-e intel_pt/psb_period=0/u,instructions:u -c 1000000000";
    let said = fixture.succeed(&format!("pmu record {flags} ./alarms")).err;
    let paths = by_libipt(&fixture);
    assert!(said.contains(&format!("only {} times", paths[0].len())), "{said}");
    assert!(paths[0].iter().filter(|ip| **ip == handler).count() >= 20);
    assert_same(&by_pmu(&fixture), &paths, "alarms");
    assert_same(&by_perf(&fixture), &paths, "alarms");
}

#[test]
fn ptwrite_and_an_address_filter_work() {
    let fixture = Fixture::new();
    fixture.build("ptwrite.s", &[]);
    for engine in ["step", "translate"] {
        fixture.succeed(&format!(
            "pmu record --engine {engine} --cpu alderlake-p -e intel_pt/ptw/u ./ptwrite"
        ));
        let flow = fixture.succeed("pmu pt flow perf.data").out;
        assert!(flow.contains("1122334455667788") && flow.contains("4d2"), "{flow}");
    }

    let at = fixture.build("loads.s", &[]).labels("loads");
    let mut pmu = fixture.command("pmu record --engine step -e intel_pt//u --filter");
    let output = pmu.arg(format!("filter {:#x} / 2", at["inner"])).arg("./loads").output().unwrap();
    assert!(output.status.success(), "{output:?}");
    assert_same(&by_pmu(&fixture), &vec![[at["inner"], at["returns"]].repeat(1000)], "filtered");
}

#[test]
fn what_a_trace_cannot_be_is_refused_before_the_program_runs() {
    let fixture = Fixture::new();
    for (flags, message) in [
        ("-e intel_pt/cycles/u", "there is no term `cycles`"),
        ("-e intel_pt/psb_period=16/u", "psb_period takes a number from 0 to 15"),
        ("-e intel_pt/cyc", "the closing `/` is missing"),
        ("-e intel_pt//k", "Linux's own code is not seen"),
        ("-e intel_pt//u,Intel_PT//", "given twice"),
        ("-e intel_pt//u -g", "a trace has no samples"),
        ("-e intel_pt//u --filter main", "write `filter START/SIZE`"),
        ("--filter main", "--filter needs -e intel_pt//u"),
        ("-e intel_pt//u --cpu haswell", "does not offer Intel PT"),
        ("-e intel_pt/ptw/u --cpu skylake", "has no PTWRITE"),
    ] {
        fixture.fail(&format!("pmu record --engine step {flags} touch ran"), 1, message);
    }
    assert!(!fixture.path("ran").exists());
}

#[test]
fn a_trace_without_branches_has_the_bit_that_tells_perf_so() {
    const PASS_THROUGH: u64 = 1;
    const BRANCH: u64 = 1 << 13;
    let fixture = Fixture::new();
    fixture.build_loop(10);
    for (terms, bits) in [("branch=0", PASS_THROUGH), ("", BRANCH)] {
        fixture.succeed(&format!("pmu record --engine step -e intel_pt/{terms}/u ./loop"));
        let recording = pmu_trace::Recording::open(fixture.path("perf.data")).unwrap();
        assert_eq!(recording.description().events[0].config & (PASS_THROUGH | BRANCH), bits);
    }
}

#[test]
#[ignore = "needs perf"]
fn perf_shows_the_ptwrites_of_a_trace_without_branches() {
    let fixture = Fixture::new();
    fixture.build("ptwrite.s", &[]);
    let written = |terms: &str| {
        let event = format!("intel_pt/{terms}ptw,fup_on_ptw/u");
        fixture
            .succeed(&format!("pmu record --engine step --cpu alderlake-p -e {event} ./ptwrite"));
        fixture.rows("perf script -i perf.data --itrace=we -F synth")
    };
    let with_branches = written("");
    assert!(!with_branches.is_empty());
    assert_eq!(written("branch=0,"), with_branches);
}
