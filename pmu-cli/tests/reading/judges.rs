//! Real recordings, and the tools that write or read the same files.

use super::converting::with_awkward_names;
use super::damage::{mutate, rounds};
use super::files::{chunk, everything, traced};
use super::places::Places;
use super::{described, event, in_turn, read, sample, written};
use crate::fixture::Fixture;
use inferno::collapse::{Collapse, perf::Folder};
use pmu_tests::shared;
use pmu_trace::{BranchEntry, BranchFilter, CodeBytes, CodeVersion, Mapping, TimeBase, What};
use std::collections::BTreeMap;
use std::fs;

const WORK: &str = "cc -g -DTURNS=3000000 -o work $TESTS/reading/programs/work.c";

pub(super) fn real_recordings() -> Vec<String> {
    let paths = fs::read_dir(shared("recordings")).unwrap().map(|it| it.unwrap().path());
    let paths = paths.map(|path| path.to_str().unwrap().to_owned());
    let paths: Vec<_> = paths.filter(|path| path.ends_with(".perf.data")).collect();
    assert!(!paths.is_empty());
    paths
}

#[test]
#[ignore = "needs ../shared"]
fn the_totals_of_real_recordings_are_the_expected_ones() {
    let (fixture, expected) =
        (Fixture::with_shell(), fs::read_to_string(shared("recordings/expected.tsv")).unwrap());
    for path in real_recordings() {
        let ran = fixture.run(&format!("pmu report --stats -i {path}"));
        assert!(ran.status == 0 && ran.err.is_empty(), "{ran:?}");
        let name = path.rsplit('/').next().unwrap();
        let metrics =
            expected.lines().filter_map(|line| line.strip_prefix(name)?.strip_prefix('\t'));
        let lines: Vec<_> = metrics.map(|it| it.replace('_', " ").replace('\t', ": ")).collect();
        assert!(
            lines.len() == 3 && lines.iter().all(|line| ran.out.lines().any(|it| it == line)),
            "{ran:?}"
        );
    }
}

#[test]
#[ignore = "needs ../shared"]
fn a_real_trace_comes_out_as_it_was_recorded() {
    let file = |name: &str| fs::read(shared(&format!("recordings/skl-echo-{name}"))).unwrap();
    let read = read(&file("intel-pt.perf.data"));
    let trace = read.description.trace.unwrap();
    assert_eq!((trace.per_cpu, trace.tsc_to_crystal, trace.nominal_ratio), (true, (100, 2), 12));
    let chunks = read.records.into_iter().filter_map(|record| match record.what {
        What::Trace(chunk) => Some((chunk.start.cpu, chunk.bytes)),
        _ => None,
    });
    assert!(chunks.eq([(Some(0), file("cpu0.pt")), (Some(3), file("cpu3.pt"))]));
}

#[test]
#[ignore = "needs ../shared"]
fn no_damage_to_a_real_recording_makes_anything_panic() {
    let files = real_recordings().into_iter().map(|path| fs::read(path).unwrap());
    let files: Vec<_> = files.filter(|file| file.len() < 200_000).collect();
    assert!(mutate(&files, rounds(40)) > 0);
}

#[test]
#[ignore = "needs ../shared and perf"]
fn perf_sees_the_same_samples_in_a_converted_real_recording() {
    let fixture = Fixture::with_shell();
    for path in real_recordings() {
        let stats = fixture
            .out(&format!("pmu convert {path} -o copy.data && pmu report --stats -i {path}"));
        let has = |total: &str| !stats.contains(&format!("\n{total}: 0\n"));
        let branches = if has("branch entries") { ",brstack" } else { "" };
        let accesses = if has("samples with addr") { ",addr,weight,data_src" } else { "" };
        let fields = format!("comm,tid,time,event,ip,dso{branches}{accesses}");
        let [original, copy] = [&*path, "copy.data"].map(|file| {
            let mut rows =
                fixture.rows(&format!("perf script -f -G --no-itrace --ns -F {fields} -i {file}"));
            rows.sort();
            rows
        });
        assert!(!original.is_empty() && original.len() == copy.len(), "{path}");
        original.iter().zip(&copy).for_each(|(one, other)| assert_eq!(one, other, "{path}"));
    }
}

#[test]
#[ignore = "needs perf"]
fn perf_reads_every_field_that_is_written() {
    let (description, mut records) = everything();
    // With --no-itrace, perf refuses these in its own recordings too.
    records.retain(|record| !matches!(record.what, What::TraceCounter { .. }));
    let fixture = Fixture::with_shell();
    fixture.write("perf.data", written(&description, &records));
    let dump = fixture.rows("perf report -D --no-itrace").join("\n");
    for expected in [
        "PERF_RECORD_SAMPLE(IP, 0x4002): 70/70: 0x1100 period: 100 addr: 0x5008",
        "0000000000001010 -> 0000000000001020 7 cycles M 0 CALL",
        "AX 0x0000000000000065",
        "R15 0x0000000000000076",
        "weight: 90,0x5f,0x0",
        "phys_addr: 0x90008",
        "data_src: 0x10668100842",
        "data page size: 2M",
        "code page size: 4K",
        "transaction: 22",
        "TSC:CTC numerator 200",
        "Max non-turbo ratio 25",
        "PERF_RECORD_AUX offset: 0x10 size: 0 flags: 0x1 [T]",
    ] {
        assert!(dump.contains(expected), "{expected}: {dump}");
    }
    let header = fixture.out("perf report --header-only");
    assert!(
        header.contains("precise_ip = 2") && header.contains("where mem-loads:upp is modelled")
    );
    assert!(fixture.out("perf report --stdio --no-itrace --mem-mode").contains("L3 hit"));
    assert!(fixture.out("perf report --stdio --no-itrace -b").contains("Source Symbol"));
}

#[test]
#[ignore = "needs perf"]
fn perf_follows_a_call_stack_of_branches() {
    let places = Places::new("");
    let call = |from, to| BranchEntry::new(places.at(from) - 5, places.at(to), 0);
    let calls = vec![call("in_inlined", "leaf"), call("in_main", "in_inlined")];
    let filter = BranchFilter::CALL_STACK | BranchFilter::USER;
    let description = described([event("cycles", |it| it.branches = Some(filter))]);
    let fixture =
        places.record(&description, [sample(places.at("leaf"), |it| it.branches = calls)]);
    let report =
        fixture.rows("perf report --stdio --no-children --no-inline -g folded,caller -s sym");
    assert_eq!(report[1], "100.00% main;outer;leaf");
}

/// The samples of each function of `work`, from rows that end with a count, a file and a function.
fn samples_of_functions(rows: &[String]) -> BTreeMap<String, u64> {
    let mut found = BTreeMap::new();
    for row in rows {
        if let [.., samples, "work", function] =
            row.replace("[.] ", "").split(' ').collect::<Vec<_>>()[..]
            && ["spin", "touch", "heavy", "light", "main"].contains(&function)
        {
            *found.entry(function.to_owned()).or_default() += samples.parse::<u64>().unwrap();
        }
    }
    found
}

#[test]
#[ignore = "needs perf, and the right to profile one's own programs"]
fn what_perf_records_in_any_form_has_perfs_own_totals() {
    let fixture = Fixture::with_shell();
    fixture.out(WORK);
    for (flags, output) in [
        (
            "-e cpu-clock:u -e page-faults/period=1/u -d --data-page-size --sample-cpu",
            "-o perf.data",
        ),
        ("-e cpu-clock:u -g -z -m 2 --buildid-mmap", "-o perf.data"),
        ("-e cpu-clock:u -e page-faults/period=1/u -g", "-o - >perf.data"),
        ("-e cpu-clock:u -z -m 2 --call-graph dwarf,512 -I", "-o - >perf.data"),
        ("-e '{cpu-clock,page-faults,task-clock}:Su' -g", "-o perf.data"),
        ("-e '{cpu-clock,page-faults}:u' -s --switch-events --no-timestamp", "-o perf.data"),
        ("-e cpu-clock:u -z --threads", "-o perf.data"),
    ] {
        fixture.out(&format!("rm -rf perf.data; perf record -N -F 10000 {flags} {output} ./work"));
        let ran = fixture.run("pmu report --stats");
        let samples = fixture.out("perf report -D -i perf.data | grep -c 'PERF_RECORD_SAMPLE('");
        assert!(
            ran.err.is_empty() && ran.out.starts_with(&format!("samples: {samples}")),
            "{flags}: {samples} {ran:?}"
        );
        // With the pipe format, this flag makes perf 6.1 crash for one event id in 256.
        let apart = if flags.contains('{') { "--no-group" } else { "" };
        let perf = &format!(
            "perf report -i perf.data --stdio --no-children {apart} -g none -F sample,dso,sym"
        );
        // A group has one table unless a member is named.
        let ours = "for event in cpu-clock page-faults task-clock; do pmu report --top 0 -e $event; done | \
                    awk 'NF > 3 { print $2, $(NF - 1), $NF }'; true";
        let [ours, perfs] = [ours, perf].map(|it| samples_of_functions(&fixture.rows(it)));
        assert!(ours.contains_key("spin") && ours == perfs, "{flags}: {ours:?} {perfs:?}");
        if output.starts_with("-o -") {
            assert_eq!(fixture.out("cat perf.data | pmu report --stats -i -"), ran.out);
        }
    }
}

#[test]
#[ignore = "needs perf, and the right to profile one's own programs"]
fn folded_stacks_are_infernos() {
    let fixture = Fixture::with_shell();
    fixture
        .out(&format!("{WORK} && perf record -o perf.data -N -g -F 10000 -e cpu-clock:u ./work"));
    let mut theirs = Vec::new();
    Folder::default().collapse(fixture.out("perf script").as_bytes(), &mut theirs).unwrap();
    // Outside the program, frames that have no name are called differently.
    let within_main = |folded: &str| {
        let mut sums = BTreeMap::<String, u64>::new();
        for (stack, count) in
            folded.lines().filter_map(|it| it.split_once(";main;")?.1.rsplit_once(' '))
        {
            if stack.ends_with("spin") {
                *sums.entry(stack.into()).or_default() += count.parse::<u64>().unwrap();
            }
        }
        sums
    };
    let ours = within_main(&fixture.out("pmu convert perf.data -f folded"));
    assert!(ours.contains_key("heavy;spin") && ours.contains_key("light;spin"), "{ours:?}");
    assert_eq!(ours, within_main(str::from_utf8(&theirs).unwrap()));
}

#[test]
#[ignore = "needs go"]
fn pprof_reads_the_stacks_with_their_lines() {
    let places = Places::new("");
    let fixture = places.record_stacks(&["cxx"]);
    fixture.out("pmu convert perf.data -o a.pprof && rm places");
    let top = fixture.rows("go tool pprof -top a.pprof");
    for row in [
        "Type: instructions:u",
        "300 75.00% 75.00% 300 75.00% leaf",
        "100 25.00% 100% 100 25.00% shape::area<int>",
        "0 0% 100% 300 75.00% inlined (inline)",
        "0 0% 100% 400 100% main",
    ] {
        assert!(top.iter().any(|it| it == row), "{row}: {top:#?}");
    }
    let lines = fixture.rows("go tool pprof -top -lines -sample_index=0 a.pprof");
    assert!(
        lines.iter().any(|it| it.contains(" 3 75.00% outer ") && it.ends_with("places.c:16")),
        "{lines:#?}"
    );
}

#[test]
#[ignore = "needs xmllint"]
fn a_flame_graph_of_awkward_names_is_well_formed() {
    let fixture = Fixture::with_shell();
    with_awkward_names(&fixture);
    fixture.out("pmu convert perf.data --symfs . -o a.svg");
    assert_eq!(
        fixture.out("xmllint --nonet --xpath 'count(//*[name()=\"script\"])' a.svg").trim(),
        "1"
    );
}

#[test]
#[ignore = "needs perf"]
fn perf_decodes_a_trace_with_or_without_time_beside_versions_of_code() {
    const NOPS_AND_A_SYSCALL: [u8; 4] = [0x90, 0x90, 0x0F, 0x05];
    // PSB, TSC, PSBEND and MODE.Exec; and then TIP.PGE to 0x1000 and TIP.PGD, again and again.
    let start = [&[0x02, 0x82].repeat(8)[..], &[0x19, 0, 0, 1, 0, 0, 0, 0, 0x02, 0x23, 0x99, 1]];
    let stream = [start.concat(), [0x51, 0, 0x10, 0, 0, 0x01].repeat(500)].concat().repeat(20);
    let fixture = Fixture::with_shell();
    let path = fixture.write("code", NOPS_AND_A_SYSCALL).path("code");
    let bytes = CodeBytes::Kept(vec![0xCC; 5]);
    let early = [
        What::Exec("code".into()),
        What::Map(Mapping::new(0x1000..0x2000, path, 0)),
        What::Code(CodeVersion::new(None, 0..9, 0x3000, bytes)),
    ];
    let chunks = stream.chunks(4099).zip((0..).step_by(4099)).map(|(bytes, at)| chunk(at, bytes));
    let records = in_turn(early.into_iter().chain(chunks));
    for time_base in [None, Some(TimeBase::new(1_000_000_000, 1))] {
        let mut description = traced();
        description.trace.as_mut().unwrap().time_base = time_base;
        fixture.write("perf.data", written(&description, &records));
        assert_eq!(
            fixture.rows("perf script --itrace=i1ie -F ip"),
            ["1000", "1001", "1002"].repeat(10_000)
        );
    }
}
