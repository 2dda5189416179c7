//! The tests that Debian's perf has of itself and of the kernel, as far as they involve the PMU.
//!
//! `perf_tests.tsv` lists them, and `perf_exceptions.tsv` those that cannot pass. PMU_PERF_TESTS keeps only
//! the tests that have its text in their names.

use crate::fixture::{Fixture, TESTS};
use crate::guest::console::{Console, releases_and_cpus};
use crate::guest::distribution::Linux;
use std::collections::BTreeSet;
use std::{env, fs};

/// "perf stat tests" counts these events, which are only for sampling with PEBS.
const ONLY_SAMPLED: [&str; 2] =
    ["mem-loads (r01cd) is not modelled", "mem-stores (r02cd) is not modelled"];

#[test]
#[ignore = "needs qemu-system-x86, and apt for Debian's kernel, perf and gcc"]
fn those_that_are_built_in_pass() {
    check("built-in", "shift=0,sleep=off", "");
}

/// The scripts' workloads run for whole seconds, so here an instruction takes 32 ns. The LBR's script wants
/// indirect calls in nearly every sample, and with retpolines the kernel makes none.
#[test]
#[ignore = "needs qemu-system-x86, and apt for Debian's kernel, perf and gcc"]
fn the_scripts_pass() {
    check("script", "shift=5,sleep=off", "mitigations=off");
}

fn check(kind: &str, icount: &str, words: &str) {
    let part = env::var("PMU_PERF_TESTS").unwrap_or_default();
    let mut wrong = Vec::new();
    for (release, cpu) in releases_and_cpus("6.12", "icelake") {
        let mut chosen = last_column("perf_tests.tsv", [&release, kind]);
        chosen.retain(|name| name.contains(&part));
        if chosen.is_empty() {
            continue;
        }
        let fixture = Fixture::new();
        fixture.write("chosen", String::from_iter(chosen.iter().map(|name| format!("{name}\n"))));
        let linux = Linux::new(&release, "perf_tests")
            .with_debian(&format!("tests-{release}"))
            .with_file("/chosen", fixture.path("chosen"));
        let arguments = ["--cpu", &cpu, "--smp", "2", "--", "-m", "2G", "-icount", icount];
        let words = format!("nmi_watchdog=0 KIND={kind} {words}");
        let console = Console::of(&linux, &words, &arguments, &ONLY_SAMPLED);

        assert_eq!(BTreeSet::from_iter(console.results("test").map(String::from)), chosen);
        let exceptions = last_column("perf_exceptions.tsv", [&release, &cpu]);
        let is_excepted = |verdict: &str| exceptions.iter().any(|it| verdict.ends_with(it));
        let is_wrong = |verdict: &&str| !verdict.ends_with(": Ok") && !is_excepted(verdict);
        let verdicts = console.results("verdict").filter(is_wrong);
        wrong.extend(verdicts.map(|verdict| format!("{release} on {cpu}: {verdict}")));
    }
    assert!(wrong.is_empty(), "{wrong:#?}");
}

/// The third column of each row whose first two hold for these `keys`. Those are lists of words, or `*`.
fn last_column(table: &str, keys: [&str; 2]) -> BTreeSet<String> {
    let text = fs::read_to_string(format!("{TESTS}/guest/slow/{table}")).unwrap();
    let rows = text.lines().filter(|line| !line.is_empty() && !line.starts_with('#'));
    let rows = rows.map(|line| Vec::from_iter(line.split('\t')));
    let holds = |(cell, key): (&&str, &str)| cell.split(' ').any(|it| it == "*" || it == key);
    rows.filter(|row| row.iter().zip(keys).all(holds)).map(|row| row[2].into()).collect()
}
