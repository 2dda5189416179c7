//! The reports of a group's counts, of retire latency, of blocks and of physical addresses.

use super::files::{everything, grouped};
use super::{in_turn, sample, written};
use crate::fixture::Fixture;
use pmu_trace::perf_data::Writer;
use pmu_trace::{BranchEntry, GroupCount};
use std::io::Cursor;

#[test]
fn a_groups_counts_are_columns_of_one_table() {
    let ((description, records), fixture) = (grouped(), Fixture::with_shell());
    fixture.write("perf.data", written(&description, &records));
    let expected = [
        "Overhead Samples cycles instructions IPC Function",
        "66.67% 2 200 400 2.00 0x1100",
        "33.33% 1 100 0 0.00 0x1200",
    ];
    assert_eq!(fixture.rows("pmu report -s symbol"), expected);
    assert_eq!(fixture.rows("pmu report -s symbol -e instructions")[1..], ["100.00% 2 0x1100"]);
}

#[test]
fn counts_whose_sum_a_file_cannot_hold_are_refused() {
    let mut writer = Writer::new(Cursor::new(Vec::new()), grouped().0).unwrap();
    let with = |count| sample(0x30, |it| it.counts = vec![GroupCount::new(1, count)]);
    let outcomes =
        Vec::from_iter(in_turn([u64::MAX - 1, 1, 1].map(with)).iter().map(|it| writer.write(it)));
    let [Ok(()), Ok(()), Err(error)] = &outcomes[..] else { panic!("{outcomes:?}") };
    assert!(error.to_string().starts_with(r#"the counts of "instructions" add up"#), "{error}");
}

#[test]
fn a_block_has_the_cycles_and_the_counts_of_the_branch_that_ends_it() {
    let ((description, _), fixture) = (grouped(), Fixture::with_shell());
    // Newest first. The step from 0x90 back to 0x20 is no block.
    let branches = [
        (0x18, 0x30, 6, 3),
        (0x38, 0x10, 2, 0),
        (0x18, 0x30, 4, 1),
        (0x20, 0x10, 9, 2),
        (0x70, 0x90, 9, 2),
    ];
    let only = sample(0x30, |it| {
        it.counts = vec![GroupCount::new(0, 100)];
        for (from, to, cycles, count) in branches {
            it.branches.push_mut(BranchEntry::new(from, to, cycles << 4)).counters = count;
        }
    });
    fixture.write("perf.data", written(&description, &in_turn([only])));
    let expected = [
        "Overhead Runs Cycles instructions From To",
        "83.33% 2 5.0 2.00+ 0x10 0x18",
        "16.67% 1 2.0 0.00 0x30 0x38",
    ];
    assert_eq!(fixture.rows("pmu report --blocks -s addr_from,addr_to"), expected);
}

#[test]
fn retire_latency_and_physical_addresses_are_shown_where_they_were_recorded() {
    let ((description, records), fixture) = (everything(), Fixture::with_shell());
    fixture.write("perf.data", written(&description, &records));
    let rows = fixture.rows("pmu report -e mem-loads -s phys");
    assert_eq!(
        rows,
        ["Overhead Samples Retire latency (modelled) Physical address", "100.00% 1 7.0 0x90008"]
    );
    assert!(!fixture.out("pmu report -e branches").contains("Retire"));
}
