//! The driver against the simulator, and both against outside judges.

mod accounts;
mod blocks;
mod branch_filters;
mod branch_sampling;
mod branch_snapshots;
mod branch_trace_store;
mod call_stacks;
mod counting;
mod discovery;
mod exactness;
mod freeze;
mod groups;
mod guest_ids;
mod interrupts;
mod kernels;
mod machine_code;
mod misuse;
mod model;
mod nmi_sweep;
mod page_sizes;
mod precise_architectural;
mod precise_batches;
mod precise_extras;
mod precise_memory;
mod precise_records;
mod precise_settings;
mod processors;
mod profiler;
mod quiet_blocks;
mod random_operations;
mod random_recorders;
mod real_cpus;
mod real_instructions;
mod recorder_features;
mod scheduling;
mod shutdown;
mod simulator;
mod simulator_counters;
mod simulator_recorders;
mod skid;
mod stacks;
mod stepper;
mod stopping;
mod storage;
mod tasks;
mod top_down;

/// Seeded, so that every run tries the same cases. `PROPTEST_CASES` raises their number.
fn seeded(cases: u32) -> proptest::test_runner::Config {
    let cases = std::env::var("PROPTEST_CASES").map_or(cases, |cases| cases.parse().unwrap());
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config {
        cases,
        rng_seed,
        failure_persistence: None,
        ..Default::default()
    }
}
