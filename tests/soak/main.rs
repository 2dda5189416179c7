//! Every feature at once, on every preset, with the simulator at its most hostile.
//!
//! `PMU_SEEDS=100000` runs so many seeds, and `PMU_SEEDS=17..18` just those.

mod coverage;
mod events;
mod guests;
mod host;
mod ledger;
mod newer;
mod operations;
mod samples;
mod tracing;
mod unusable;
mod workload;

#[path = "../suite/accounts.rs"]
mod accounts;
#[path = "../trace/bench.rs"]
#[expect(dead_code, reason = "the tests of traces use the rest")]
mod bench;
#[path = "../recorders/libipt.rs"]
#[expect(dead_code, reason = "the simulator's tests use the rest")]
mod libipt;
#[path = "../recorders/program.rs"]
#[expect(dead_code, reason = "the simulator's tests use the rest")]
mod program;
#[path = "../guests/tenant.rs"]
mod tenant;
#[path = "../guests/vm.rs"]
#[expect(dead_code, reason = "the tests of guests use the rest")]
mod vm;

use coverage::Coverage;
use pmu_sim::Machine;
use std::ops::Range;
use std::panic::catch_unwind;

/// Enough to bring every feature together with every other.
const USUAL_SEEDS: u64 = 20 * Machine::PRESETS.len() as u64;
const MOST_FAILURES: usize = 20;

fn seeds() -> Range<u64> {
    let Ok(text) = std::env::var("PMU_SEEDS") else { return 0..USUAL_SEEDS };
    let (start, end) = text.split_once("..").unwrap_or(("0", &text));
    let [start, end] = [start, end].map(|it| it.parse().expect("PMU_SEEDS must be N or FROM..TO"));
    assert!(start < end, "PMU_SEEDS names no seed");
    start..end
}

fn preset_of(seed: u64) -> &'static str {
    Machine::PRESETS[seed as usize % Machine::PRESETS.len()]
}

fn run(preset: &'static str, seed: u64) -> Coverage {
    let mut random = fastrand::Rng::with_seed(seed);
    match unusable::refusal_of(preset) {
        Some(expected) => unusable::assert_is_refused(preset, expected, &mut random),
        None => host::run(preset, random),
    }
}

#[test]
fn with_everything_on_no_count_is_lost_no_sample_is_unaccounted_and_nothing_faults() {
    let (seeds, mut report, mut failures) = (seeds(), coverage::Report::default(), Vec::new());
    for seed in seeds.clone() {
        let preset = preset_of(seed);
        match catch_unwind(|| run(preset, seed)) {
            Ok(coverage) => report.add(preset, &coverage),
            Err(_) => {
                eprintln!("That was on {preset}. PMU_SEEDS={seed}..{} repeats it.", seed + 1);
                failures.push(seed);
            }
        }
        if failures.len() == MOST_FAILURES {
            break;
        }
    }
    assert!(failures.is_empty(), "these seeds failed: {failures:?}");
    println!("{report}");
    if seeds.end - seeds.start >= USUAL_SEEDS {
        report.assert_is_complete();
    }
}

#[test]
fn the_features_that_depend_on_the_stream_of_instructions_stay_true_to_it() {
    let (seeds, mut checked) = (seeds(), newer::Checked::new());
    for seed in seeds.clone() {
        let preset = newer::PRESETS[seed as usize % newer::PRESETS.len()];
        let run = std::panic::AssertUnwindSafe(|| {
            newer::run(preset, fastrand::Rng::with_seed(seed), &mut checked)
        });
        assert!(
            catch_unwind(run).is_ok(),
            "That was on {preset}. PMU_SEEDS={seed}..{} repeats it.",
            seed + 1
        );
    }
    println!("{checked:#?}");
    assert!(seeds.end - seeds.start < USUAL_SEEDS || checked.len() == newer::FEATURES.len());
}

/// A PMI that lands just before a late unmask, an SMI between a counter's read and its reload, a group
/// that is enabled while a trace keeps the LBR from it, an overflow after an SMI in the handler, and an
/// exact event that an erratum makes inexact.
#[test]
fn seeds_with_rare_coincidences_pass() {
    for (preset, seed) in [
        ("firmware-owned", 43_941),
        ("alderlake-p", 46_552),
        ("broadwell", 74_571),
        ("icelake", 133_861),
        ("clearwaterforest", 784),
    ] {
        run(preset, seed);
    }
    // A record that comes one load after its overflow, where the loads have just become rare.
    newer::run("clearwaterforest", fastrand::Rng::with_seed(2572), &mut newer::Checked::new());
}
