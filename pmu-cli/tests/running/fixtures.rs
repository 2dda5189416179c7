//! Files that the first release wrote. Every later one must read them, so they are never made again.
//!
//! | File | Is of | With |
//! |---|---|---|
//! | `perf.data` | `loads.s` | `-b -g -c 2503` |
//! | `pebs.data` | `loads.s` | `-d -W --data-page-size -c 701` |
//! | `trace.data` | `loop.s` of 100 turns, whose file was deleted, so that its code is in the recording | `-e intel_pt//u` |
//! | `baseline.json` | The same program | `stat --json` |

use crate::fixture::Fixture;
use pmu_tests::workspace;

fn fixture() -> Fixture {
    let fixture =
        Fixture::with_shell().with("FIXTURES", workspace().join("tests/fixtures/format-1"));
    fixture.out("cp \"$FIXTURES\"/* .");
    fixture
}

#[test]
fn the_files_are_the_bytes_that_were_first_written() {
    assert_eq!(
        fixture().out("cksum perf.data pebs.data trace.data baseline.json"),
        "2485846190 4648 perf.data\n\
         3529735073 2052 pebs.data\n\
         2122197794 2684 trace.data\n\
         4145025170 675 baseline.json\n"
    );
}

#[test]
fn each_recording_opens_whole() {
    let fixture = fixture();
    for (line, expected) in [
        ("report --stats", "samples: 4\nbranch entries: 128\n"),
        ("report -b", "0x40103e  0x40102b"),
        ("convert -f folded", "loads;0x40102a;0x401039 2503\n"),
        ("report --stats pebs.data", "samples with addr: 5\nsamples with exact ip: 5\n"),
        ("report pebs.data --mem-mode -s mem,data_page_size", "170.0  RAM hit           4 KiB"),
        ("pt dump --count trace.data", "87\n"),
        ("pt flow --count trace.data", "504\n"),
    ] {
        let ran = fixture.succeed(&format!("pmu {line}"));
        // The programs that were recorded are not kept.
        let is_whole = ran.err.lines().all(|line| line.contains("/loads is missing"));
        assert!(ran.out.contains(expected) && is_whole, "{line}: {ran:?}");
    }
}

#[test]
fn the_baseline_passes_its_program_and_fails_one_more_turn() {
    let (fixture, line) =
        (fixture(), "pmu stat --engine step --baseline baseline.json --max-regression 0 ./loop");
    fixture.build_loop(100).out(line);
    fixture.build_loop(101).fail(line, 1, "instructions:u grew by 0.99%, from 504 to 509");
}
