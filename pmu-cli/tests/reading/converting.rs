//! `pmu convert`.

use super::files::everything;
use super::places::Places;
use super::{THREAD, described, event, in_turn, read, sample, written};
use crate::fixture::Fixture;
use pmu_trace::{BranchEntry, BranchFilter, Mapping, Record, What};
use serde_json::Value;

pub(crate) const AWKWARD: &str = "<script>a&b;\"c'\\]]>\u{1}é 12";

/// Writes a recording whose processor, event, thread and function all have that name.
pub(crate) fn with_awkward_names(fixture: &Fixture) {
    let mut description = described([event(AWKWARD, |_| {})]);
    description.processor = AWKWARD.into();
    let map = What::Map(Mapping::new(0x1000..0x2000, "", 0));
    let records = in_turn([What::Exec(AWKWARD.into()), map, sample(0x1000, |_| {})]);
    fixture.write("perf.data", written(&description, &records)).out("mkdir tmp");
    fixture.write("tmp/perf-70.map", format!("1000 10 {AWKWARD}"));
}

/// Each slice's depth, name, and microseconds at its ends, in the order of their beginnings.
fn slices(json: &str) -> Vec<(usize, String, f64, f64)> {
    let (mut slices, mut open) = (Vec::new(), Vec::new());
    for event in serde_json::from_str::<Value>(json).unwrap()["traceEvents"].as_array().unwrap() {
        match (event["ph"].as_str().unwrap(), event["ts"].as_f64()) {
            ("B", Some(time)) => {
                slices.push((open.len(), event["name"].as_str().unwrap().to_owned(), time, time));
                open.push(slices.len() - 1);
            }
            ("E", Some(time)) => slices[open.pop().unwrap()].3 = time,
            (phase, _) => assert_eq!(phase, "M"),
        }
    }
    assert!(open.is_empty());
    slices
}

#[test]
fn the_name_of_the_output_gives_its_format() {
    let places = Places::new("");
    let fixture = places.record_stacks(&[]);
    for (name, start) in [
        ("a.SVG", &b"<?xml"[..]),
        ("a.folded", b"places;main;"),
        ("a.pb.gz", b"\x1F\x8B"),
        ("a.json", b"{"),
        ("a.data", b"PERFILE2"),
    ] {
        fixture.out(&format!("pmu convert - -o {name} <perf.data"));
        assert!(std::fs::read(fixture.path(name)).unwrap().starts_with(start), "{name}");
    }
    fixture.out("pmu convert perf.data --format perf | pmu convert - -f folded -o b.svg; cmp b.svg a.folded");
    fixture.refuses(
        "pmu convert perf.data -o a.png",
        "cannot tell a format from the name of a.png; add --format",
    );
}

#[test]
fn a_failure_leaves_the_earlier_output_and_the_input_as_they_were() {
    let places = Places::new("");
    let fixture = places.record_stacks(&[]);
    fixture.write("a.svg", "earlier").write("text", "text");
    fixture.write("none", written(&described([event("cycles", |_| {})]), &[]));
    let before = fixture.out("ls -A; cksum *");
    fixture.refuses("pmu convert text -o a.svg", "it is not a perf.data");
    fixture.refuses("pmu convert none -o a.svg", "none has no samples");
    fixture.refuses(
        "pmu convert perf.data --elf /bin/sh -o a.svg",
        "is not the file that was recorded",
    );
    fixture
        .refuses("trap '' XFSZ; ulimit -f 1; pmu convert perf.data -o a.svg", "cannot write a.svg");
    fixture.refuses("pmu convert perf.data -o ./perf.data", "is also an input");
    fixture.refuses("pmu convert - -o perf.data <perf.data", "is also an input");
    fixture.refuses("pmu convert perf.data --elf places -f folded -o places", "is also an input");
    fixture.refuses("pmu convert perf.data -o no/a.svg", "cannot write no/a.svg");
    fixture.refuses("pmu convert perf.data -f folded >/dev/full", "No space left");
    assert_eq!(fixture.out("ls -A; cksum *"), before);
}

#[test]
fn names_are_text_in_every_format() {
    let fixture = Fixture::with_shell();
    with_awkward_names(&fixture);
    let convert =
        |format| fixture.out(&format!("pmu convert perf.data --symfs . --format {format}"));
    let frame = r#"<script>a&b:"c'\]]>\u{1}é_12"#;
    assert_eq!(convert("folded"), format!("{frame};{frame} 100\n"));
    assert_eq!(slices(&convert("perfetto"))[0].1, AWKWARD);
    let svg = convert("flamegraph");
    assert!(
        svg.contains("<title>&lt;script&gt;a&amp;b:")
            && !svg.contains("<script>a")
            && !svg.contains('\u{1}')
    );
}

#[test]
fn a_frame_is_one_slice_until_the_samples_leave_it_or_pause() {
    let at = |time, ip, caller| Record::new(time, THREAD, sample(ip, |it| it.stack = vec![caller]));
    let records = [at(1000, 0xA, 2), at(2000, 0xA, 2), at(3000, 0xB, 2), at(90_000, 0xB, 2)];
    let file = written(&described([event("cycles", |it| it.has_stack = true)]), &records);
    let json =
        Fixture::with_shell().write("perf.data", file).out("pmu convert perf.data -f perfetto");
    let expected = [
        (0, "0x1", 1., 4.),
        (1, "0xa", 1., 3.),
        (1, "0xb", 3., 4.),
        (0, "0x1", 90., 92.),
        (1, "0xb", 90., 92.),
    ];
    assert_eq!(
        slices(&json),
        expected.map(|(depth, name, start, end)| (depth, name.into(), start, end))
    );
}

#[test]
fn a_call_stack_of_branches_folds_like_one_of_frames() {
    let places = Places::new("");
    let calls = ["in_inlined", "in_main"].map(|at| BranchEntry::new(places.at(at) - 5, 1, 0));
    let description =
        described([event("cycles", |it| it.branches = Some(BranchFilter::CALL_STACK))]);
    let fixture =
        places.record(&description, [sample(places.at("leaf"), |it| it.branches = calls.into())]);
    assert_eq!(
        fixture.rows("pmu convert perf.data -f folded"),
        ["places;main;outer;inlined;leaf 100"]
    );
}

#[test]
fn stacks_are_of_one_event_and_say_which() {
    let description = described(
        ["dummy", "cycles", "branches"]
            .map(|name| event(name, |it| it.is_modelled = name == "cycles")),
    );
    let records = in_turn([sample(0xB, |it| it.event = 2), sample(0xA, |it| it.event = 1)]);
    let fixture = Fixture::with_shell();
    let ran = fixture
        .write("perf.data", written(&description, &records))
        .run("pmu convert perf.data -f folded");
    assert!(
        ran.out == ":70;0xa 100\n"
            && ran.err.contains("stacks of cycles;")
            && ran.err.contains("cycles is modelled")
    );
    assert_eq!(fixture.out("pmu convert perf.data -f folded -e branches"), ":70;0xb 100\n");
    assert!(
        fixture.out("pmu convert perf.data -f flamegraph").contains(">cycles (modelled)</text>")
    );
    fixture.refuses("pmu convert perf.data -f folded -e dummy", "has no samples of that event");
}

#[test]
fn a_recording_of_ours_converts_to_itself() {
    let (description, records) = everything();
    let (fixture, file) = (Fixture::with_shell(), written(&description, &records));
    fixture.write("perf.data", &file).out("pmu convert perf.data -o copy.data");
    assert_eq!(
        read(&std::fs::read(fixture.path("copy.data")).unwrap()).records,
        read(&file).records
    );
}

#[test]
fn a_copy_points_to_the_given_file_and_makes_up_no_build_id() {
    let places = Places::new("");
    let fixture = places.record_stacks(&[]);
    fixture.out("mv places moved; pmu convert perf.data --elf moved -o copy.data");
    assert_eq!(fixture.rows("pmu report -i copy.data")[1], "100.00% 3 moved leaf");
    places.record_stacks(&[]).out("mv moved places; pmu convert perf.data -o copy.data");
    let records = read(&std::fs::read(fixture.path("copy.data")).unwrap()).records;
    let is_its_id =
        |what: &What| matches!(what, What::BuildId { path, .. } if path.ends_with("places"));
    assert!(!records.iter().any(|record| is_its_id(&record.what)));
}
