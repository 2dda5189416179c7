//! A program that has been rebuilt, stripped or removed since its recording. No name may be wrong or
//! absent without a word.

use super::{described, event, in_turn, read, sample, written};
use crate::fixture::Fixture;
use pmu_trace::{Mapping, What};
use std::fs;

const BUILD: &str = "cc -nostdlib -static -DROUNDS=500 -o spin $TESTS/reading/programs/spin.c";
const NO_ID: &str = "-Wl,--build-id=none";
const RECORD: &str = "pmu record -e intel_pt//u,instructions:u -c 97 ./spin";
/// Each command that prints names.
const NAMERS: [&str; 4] =
    ["pmu report", "pmu convert -f folded", "pmu convert -f perfetto", "pmu pt calls"];

fn recorded(flags: &str) -> Fixture {
    let fixture = Fixture::with_shell();
    fixture.out(&format!("{BUILD} -DSPIN=recorded {flags} && cp spin kept && {RECORD}"));
    fixture
}

/// Each command must show the recorded function, and have nothing to add.
#[track_caller]
fn assert_named(fixture: &Fixture, flags: &str) {
    for line in NAMERS {
        let ran = fixture.succeed(&format!("{line} {flags}"));
        assert!(ran.out.contains("recorded") && ran.err.is_empty(), "{line}: {ran:?}");
    }
}

/// Each must show no function's name, and say why.
#[track_caller]
fn assert_nameless(fixture: &Fixture, why: &str) {
    for line in NAMERS {
        let ran = fixture.succeed(line);
        let has_name = ["recorded", "rebuilt", "label"].iter().any(|name| ran.out.contains(name));
        assert!(!has_name && ran.err.contains(why), "{line}: {ran:?}");
    }
}

#[test]
fn a_rebuild_of_a_program_with_no_build_id_gives_no_names_and_is_refused_as_elf() {
    // The first has the very same code.
    for change in ["", "-DPAD", "-Wl,--build-id"] {
        let fixture = recorded(NO_ID);
        fixture.out(&format!("{BUILD} -DSPIN=rebuilt {NO_ID} {change}; mv perf.data first"));
        for copy in ["cp first perf.data", "pmu convert first -o perf.data"] {
            fixture.out(copy);
            assert_nameless(&fixture, "has changed since the recording");
            assert_named(&fixture, "--elf kept");
        }
        for line in NAMERS {
            fixture
                .refuses(&format!("{line} --elf spin"), "spin is not the file that was recorded");
        }
    }
}

#[test]
fn a_copy_of_a_program_with_no_build_id_is_still_that_program() {
    let fixture = recorded(&format!("-g {NO_ID}"));
    for change in [
        "rm spin; cp kept spin",
        "strip -g spin",
        "objcopy --only-keep-debug kept names; objcopy -S --add-gnu-debuglink=names spin",
    ] {
        fixture.out(change);
        assert_named(&fixture, "");
    }
    assert!(fixture.out("rm spin; pmu report --elf names").contains("recorded"));
}

#[test]
fn a_missing_or_stripped_program_is_told_of() {
    let fixture = recorded("-Wl,--build-id");
    fixture.out("objcopy --strip-symbol recorded spin");
    assert_nameless(&fixture, "spin has no symbols for some of its addresses");
    fixture.out("strip spin");
    assert_nameless(&fixture, "spin is stripped");
    fixture.out("rm spin");
    assert_nameless(&fixture, "spin is missing");
    assert_named(&fixture, "--elf kept");
}

#[test]
fn another_program_is_refused_as_elf_whatever_its_name_and_place() {
    let fixture = recorded("-Wl,--build-id");
    fixture.out(&format!("{BUILD} -DSPIN=rebuilt -DPAD {NO_ID} && mv spin other"));
    for line in NAMERS.iter().chain(&["pmu pt flow"]) {
        for file in ["other", "/bin/sh"] {
            fixture.refuses(&format!("{line} --elf {file}"), "is not the file that was recorded");
        }
    }
}

#[test]
#[ignore = "needs xz"]
fn a_stripped_program_takes_its_names_from_gnu_debugdata() {
    let fixture = recorded("-Wl,--build-id");
    fixture.out(
        "objcopy --only-keep-debug spin mini && xz mini && strip spin &&
         objcopy --add-section .gnu_debugdata=mini.xz spin",
    );
    assert_named(&fixture, "");
    fixture.out("truncate -s 100 mini.xz; objcopy --update-section .gnu_debugdata=mini.xz spin");
    assert_nameless(&fixture, "spin has no symbols");
}

#[test]
fn a_program_that_is_rebuilt_during_the_recording_lends_no_names_to_its_earlier_build() {
    for id in [NO_ID, "-Wl,--build-id"] {
        let fixture = Fixture::with_shell();
        fixture.out(&format!(
            "{BUILD} -DSPIN=rebuilt {id} && mv spin next && {BUILD} -DSPIN=recorded {id} && cp spin kept"
        ));
        let mut file = fs::File::create(fixture.path("perf.data")).unwrap();
        let description = described([event("cycles", |_| {})]);
        let mut writer = pmu_trace::perf_data::Writer::new(&mut file, description).unwrap();
        let start = fixture.out("nm spin | sed -n 's/ t recorded//p'");
        let start = u64::from_str_radix(start.trim(), 16).unwrap();
        for (time, after) in [(1, "cp next spin"), (2, "true")] {
            let map = What::Map(Mapping::new(0x40_0000..0x40_2000, fixture.path("spin"), 0));
            for mut record in in_turn([map, sample(start, |_| {})]) {
                record.time = time;
                writer.write(&record).unwrap();
            }
            fixture.out(after);
        }
        writer.finish().unwrap();
        fixture.out("pmu convert -o copy.data");
        for file in ["perf.data", "copy.data"] {
            let fold = format!("pmu convert {file} -f folded");
            assert_eq!(
                fixture.rows(&fold),
                [format!(":70;{start:#x} 100"), ":70;rebuilt 100".into()]
            );
            assert_eq!(
                fixture.rows(&format!("{fold} --elf kept")),
                [":70;rebuilt 100", ":70;recorded 100"]
            );
        }
    }
}

#[test]
fn zeros_or_damage_between_build_ids_cost_none_of_them() {
    let ids =
        ["/a", "/b", "/c"].map(|path| What::BuildId { path: path.into(), id: vec![0xAB; 20] });
    let all = Vec::from_iter(ids.into_iter().chain([What::Exit]));
    let clean = written(&described([event("cycles", |_| {})]), &in_turn(all.clone()));
    let word = |at: usize| u64::from_le_bytes(clean[at..][..8].try_into().unwrap()) as usize;
    // The ids are the first of the features, whose places follow the records.
    let place = word(40) + word(48);
    let table = &clean[word(place)..][..word(place + 8)];

    let zeros = (1..=70).chain([40_000]).map(|count| vec![0; count]);
    for (between, kind) in zeros.chain([vec![0xEE; 12]]).flat_map(|it| [(it.clone(), 0), (it, 67)])
    {
        let mut file = clean.clone();
        for entry in table.chunks(table.len() / 3) {
            file.extend([&[kind], &entry[1..], &between].concat());
        }
        let section = [clean.len(), file.len() - clean.len()].map(|it| (it as u64).to_le_bytes());
        file[place..][..16].copy_from_slice(section.as_flattened());
        let read = read(&file);
        assert_eq!(Vec::from_iter(read.records.into_iter().map(|it| it.what)), all, "{between:?}");
        assert_eq!(read.error.is_some(), between[0] != 0);
    }
}

#[test]
fn every_other_address_without_a_name_has_its_reason() {
    let fixture = Fixture::with_shell();
    let kernel = Mapping::new(!0xFFF..!0xFF, "[kernel.kallsyms]_text", !0xFFF);
    for (map, address, reason) in [
        (What::Map(Mapping::new(0x1000..0x2000, "", 0)), 0x1000, "perf-70.map does not list it"),
        (What::Map(Mapping::new(0x1000..0x2000, "[vdso]", 0)), 0x1000, "no copy of [vdso]"),
        (What::MapKernel(kernel), !0xFFF, "no symbols were found for addresses in [kernel"),
        (What::Exit, 0x1000, "in no known file"),
    ] {
        let records = in_turn([map, sample(address, |_| {})]);
        fixture.write("perf.data", written(&described([event("cycles", |_| {})]), &records));
        fixture.fail("pmu report --symfs .", 0, reason);
    }
}

#[test]
#[ignore = "needs perf, and leave to sample with it"]
fn in_perfs_recording_a_program_with_no_build_id_is_checked_as_far_as_it_can_be() {
    let fixture = Fixture::with_shell();
    let build = BUILD.replace("=500", "=50000000");
    fixture.out(&format!(
        "{build} -DSPIN=rebuilt {NO_ID} && mv spin older && {build} -DSPIN=recorded {NO_ID} &&
         cp spin kept && perf record -o perf.data -e cpu-clock:u ./spin"
    ));
    let ran = fixture.succeed("pmu report");
    assert!(ran.out.contains("recorded") && ran.err.contains("no build id for these"), "{ran:?}");
    // The first keeps the inode, and the second is older than the recording.
    for change in ["cp older spin", "mv older spin"] {
        let ran = fixture.succeed(&format!("{change}; pmu report"));
        assert!(!ran.out.contains("rebuilt") && ran.err.contains("spin has changed"), "{ran:?}");
    }
    assert!(fixture.out("mv kept spin; pmu report --elf spin").contains("recorded"));
}

#[test]
#[ignore = "needs perf"]
fn perf_names_a_program_whose_recording_has_checksums() {
    let rows = recorded(NO_ID).rows("perf report --stdio --no-itrace --fields symbol");
    assert!(rows[0].contains("recorded"), "{rows:?}");
}
