//! Policies that differ in one thing. Parts and words have their numbers in `docs/vpmu-format.md`.

use crate::ept::*;
use crate::saving::{parts, with_word};
use crate::vm::*;
use pmu_core::vpmu::{BadState, Lack, Policy, VpmuError};
use pmu_core::{Cpuid, Vpmu};
use pmu_tests::Rig;

fn edited(policy: Policy, part: u32, index: usize, edit: impl Fn(u64) -> u64) -> Policy {
    let bytes = policy.to_bytes();
    let word = parts(&bytes)[&part].get(index).copied().unwrap_or(0);
    Policy::from_bytes(&with_word(&bytes, part, index, edit(word))).unwrap()
}

#[test]
fn two_policies_share_the_lesser_of_each_word_and_a_processor_refuses_the_greater() {
    let rig = Rig::on(wide("pantherlake-p"));
    let all = offer(&rig);
    for (part, index, less, more, lack) in [
        (1, 6, 1 << 36, 1 << 32, Lack::Register(SELECT0)),
        (1, 7, 2, 4, Lack::Register(DEBUGCTL)),
        (2, 1, 1 << 4, 1 << 9, Lack::Events(1 << 9)),
        (4, 1, 1, 1 << 63, Lack::Register(0x1A6)),
        (6, 1, 1, 1, Lack::Pebs),
        (6, 2, 1 << 61, 1 << 51, Lack::Pebs),
        (7, 0, 0x10, 0x20, Lack::Trace),
        (7, 1, 4, 8, Lack::Trace),
        (7, 2, 8, 2, Lack::Trace),
        (7, 3, 2, 0x40, Lack::Trace),
        (7, 4, 4, 0x80, Lack::Trace),
        (7, 5, 1, 2, Lack::Trace),
        (7, 6, 10, 1, Lack::Trace),
        (7, 7, 9, 1, Lack::Trace),
    ] {
        let lesser = edited(all, part, index, |word| word - less);
        let greater = edited(all, part, index, |word| word + more);
        assert_eq!([lesser.common(&greater), greater.common(&lesser)], [Ok(lesser); 2]);
        let checks = [lesser, greater].map(|it| it.check(&rig.pmu));
        assert_eq!(checks, [Ok(()), Err(VpmuError::Lacks(lack))], "part {part}, word {index}");
    }
}

#[test]
fn two_policies_share_nothing_of_a_feature_that_they_have_in_different_forms() {
    let all = offer(&Rig::new("pantherlake-p"));
    let flipped = |part, index, bits| edited(all, part, index, |word| word ^ bits);
    let without_first = edited(flipped(6, 3, 1), 6, 4, |word| word ^ 1);
    for (other, shared) in [
        (flipped(1, 0, 1), all),
        (flipped(1, 5, 12), flipped(1, 5, 8)),
        (flipped(1, 8, 1), all),
        (flipped(5, 0, 48), all.without_lbr()),
        (flipped(6, 0, 1 << 17), all.without_pebs()),
        (flipped(6, 4, 2), all.without_pebs()),
        (flipped(7, 1, 2), all.without_trace()),
        (without_first, without_first),
        (all.max_general_counters(1), all.max_general_counters(1)),
    ] {
        assert_eq!([all.common(&other), other.common(&all)], [Ok(shared); 2]);
    }
    let width = Lack::Width { needed: 48, offered: 40 };
    assert_eq!(all.common(&flipped(1, 4, 48 ^ 40)), Err(VpmuError::Lacks(width)));
}

#[test]
fn a_policy_that_no_processor_could_offer_is_refused() {
    let all = offer(&Rig::new("pantherlake-p"));
    let [bytes, few] = [all, all.max_general_counters(1)].map(Policy::to_bytes);
    for (bytes, part, index, possible, impossible) in [
        (&bytes, 1, 1, 6, 7),
        (&bytes, 1, 1, 6, 5),
        (&bytes, 1, 2, 0x7F_0000_03FF, 0xFF_0000_03FF),
        (&bytes, 1, 2, 0xF_0000_03FF, 0xF_0000_07FF),
        (&bytes, 6, 1, 36, 35),
        (&few, 6, 3, 1, 3),
        (&few, 6, 4, 1, 3),
        (&bytes, 7, 5, 4, 5),
        (&bytes, 7, 6, 36, 35),
        (&bytes, 7, 7, 36, 35),
    ] {
        let read = |word| Policy::from_bytes(&with_word(bytes, part, index, word)).err();
        let refusal = Some(VpmuError::BadPolicy(BadState::Impossible));
        assert_eq!([possible, impossible].map(read), [None, refusal], "part {part}, word {index}");
    }
}

#[test]
fn each_version_keeps_only_what_it_can_enumerate() {
    // The first version with its kind of PEBS.
    for (preset, pebs) in [("graniterapids", 2), ("pantherlake-p", 6)] {
        let rig = Rig::new(preset);
        let all = offer(&rig);
        for (version, fixed) in (1..=all.version()).zip([0, 3, 3, 3, 4, 4]) {
            let policy = all.max_version(version);
            let has = [policy.has_lbr(), policy.has_pebs(), policy.has_trace()];
            assert_eq!(has, [4, pebs, 2].map(|first| version >= first), "{preset}, {version}");
            let leaf = Vpmu::new(policy).cpuid(0xA, 0, Cpuid::default());
            let width = if version == 1 { 0 } else { 48 };
            let bitmap = if version < 5 { 0 } else { 0xF };
            assert_eq!((leaf.ecx, leaf.edx), (bitmap, 1 << 15 | width << 5 | fixed));
            assert_eq!(policy.check_write(DEBUGCTL, FREEZE).is_ok(), version >= 2);
            for narrower in [policy.without_pebs(), policy.without_trace()] {
                assert_eq!(narrower.check(&rig.pmu), Ok(()));
            }
        }
        assert_eq!(all.without_pebs().without_trace().check(&rig.pmu), Ok(()));
    }
}
