//! The input is a preset, a mode, and the actions of a guest and its host.

use crate::bytes::Bytes;
use crate::guest::{Host, PRESETS, sampling};
use pmu_core::Vpmu;
use pmu_core::vpmu::Mode;

pub(super) fn check(input: Bytes<'_>) {
    final_state(input);
}

pub(super) fn final_state(mut input: Bytes<'_>) -> Vec<u8> {
    let mut host = Host::new(input.choice(&PRESETS));
    let policy = host.rig.pmu.guest_policy(input.choice(&[Mode::Emulated, Mode::PassThrough]));
    // The oldest processors cannot pass their counters through.
    let policy = policy.or(host.rig.pmu.guest_policy(Mode::Emulated));
    host.run(Vpmu::new(policy.unwrap()), input)
}

pub(super) fn seeds() -> Vec<Vec<u8>> {
    let starts = (0..PRESETS.len() as u8).flat_map(|preset| [[preset, 0], [preset, 1]]);
    starts.map(|start| [&start[..], &sampling()].concat()).collect()
}
