//! The example kernel that has only the driver in it, in ring 0 at low addresses.

use super::distribution::output_of;
use super::{DEBUG_EXIT, PASSED, pmu};
use crate::fixture::Ran;
use std::path::Path;
use std::process::Command;

#[test]
#[ignore = "needs qemu-system-x86 and binutils"]
fn a_unikernel_with_no_simulator_in_it_profiles_itself_by_pmi() {
    let directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("../examples/kernel");
    let build = ["build", "--quiet", "--release", "--target-dir", "target", "--bin", "sample"];
    output_of(Command::new(env!("CARGO")).args(build).current_dir(&directory));
    let kernel = directory.join("target/release/sample");
    let symbols = output_of(Command::new("nm").args(["--demangle", "--numeric-sort"]).arg(&kernel));
    assert!(symbols.contains("pmu_core") && !symbols.contains("pmu_sim"));
    let function_at = |ip: u64| {
        let starts_below = |line: &&str| u64::from_str_radix(&line[..16], 16).unwrap() <= ip;
        &symbols.lines().rfind(starts_below).unwrap()[19..]
    };

    for cpu in ["nehalem", "haswell", "skylake", "icelake", "sapphirerapids", "alderlake-e"] {
        let ran =
            Ran::of(pmu().args(["qemu", "--cpu", cpu, "--kernel"]).arg(&kernel).args(DEBUG_EXIT));
        assert_eq!(ran.status, PASSED, "{cpu}: {ran:?}");
        assert!(!ran.err.contains("warning"), "{cpu}: {ran:?}");
        // It sums a million numbers, and prints the address of one cycle in 100,003.
        let samples: Vec<u64> = ran.out.lines().map(|line| line.parse().expect(line)).collect();
        assert!(samples.len() >= 30, "{cpu}: {ran:?}");
        assert!(samples.iter().all(|ip| ip.abs_diff(samples[0]) < 64), "{cpu}: {samples:x?}");
        assert!(!function_at(samples[0]).contains("pmu_"), "{cpu}: {samples:x?}");
    }
}
