//! Logs of format version 1, as its writer made them. Every later release must read them, so they
//! are never made again.
//!
//! `serial.log` is the console of the `split` kernel, on two CPUs in QEMU. `binary.log` has two
//! boots on the simulator. In the first, CPU 0 runs 700 turns of a loop that it has loaded at
//! 0x100000 and then panics, while CPU 1 has no PMU. The second panics with no memory for a trace.

use super::{assert_in_order, run_in};
use crate::fixture::single_spaced;
use pmu_tests::workspace;

/// What a command prints, with single spaces.
fn printed(line: &str) -> String {
    let text = run_in(&workspace().join("tests/fixtures/format-1"), "", line);
    let lines = text.lines().map(|line| single_spaced(line) + "\n");
    lines.collect()
}

#[test]
fn the_logs_are_the_bytes_that_were_first_written() {
    assert_eq!(
        printed("cksum serial.log binary.log"),
        "990064361 2504 serial.log\n2791438604 2527 binary.log\n"
    );
}

#[test]
fn the_text_log_has_12_timer_samples_from_each_of_two_cpus() {
    assert_eq!(
        printed("pmu convert serial.log --format folded 2>/dev/null"),
        "kernel;0x111689;0x110ced;0x1128d8;0x10582c;0x1068a1;0x106860 9\n\
         kernel;0x111689;0x110ced;0x1128d8;0x10582c;0x1068af;0x106880 3\n\
         kernel;0x1116ea;0x112957;0x10582c;0x1068a1;0x106860 10\n\
         kernel;0x1116ea;0x112957;0x10582c;0x1068af;0x106880 2\n"
    );
    let report = printed("pmu report serial.log");
    assert_in_order(&report, &["AuthenticAMD,15,107,1", "12 timer on CPU 0", "12 timer on CPU 1"]);
    assert!(report.contains("shows no Intel processor"), "{report}");
    assert!(printed("! pmu report serial.log --elf \"$(type -P pmu)\"").contains("762c29f2"));
    assert_in_order(&printed("pmu report --stats serial.log"), &["records lost: 0"]);
}

#[test]
fn the_binary_log_has_samples_with_branches_stacks_and_accesses() {
    assert_in_order(
        &printed("pmu report --stats binary.log"),
        &[
            "samples: 8\nbranch entries: 64\nsamples with addr: 3\nsamples with exact ip: 3\n",
            "samples lost: 0\nrecords lost: 0\n",
            "trace bytes: 245\n",
            "samples of timer: 3\n",
        ],
    );
    assert_eq!(
        printed("pmu convert binary.log --format folded 2>/dev/null"),
        "kernel;0x103004;0x102004;0x100003 1000\nkernel;0x103004;0x102004;0x100005 1000\n"
    );
    let keys = "mem,daddr,data_page_size,code_page_size";
    let accesses = printed(&format!("pmu report binary.log -e mem-loads --mem-mode --sort {keys}"));
    assert_in_order(&accesses, &["3 70.0 L3 hit 0x40000040 4 KiB 2 MiB"]);
}

#[test]
fn the_binary_log_has_two_panics_and_a_trace_of_loaded_code() {
    assert_in_order(
        &printed("pmu report binary.log"),
        &[
            "simulated GenuineIntel,6,143,8",
            "2102 instructions on CPU 0",
            "701 branches on CPU 0",
            "the fixture's panic: <é>",
            "0x100005 -> 0x100000\n0x100007 -> 0x100000\n",
            "the second boot's panic",
            "no trace: its memory must have at least 12288 bytes",
        ],
    );
    assert_eq!(printed("pmu pt flow binary.log --count 2>/dev/null"), "2102\n");
}
