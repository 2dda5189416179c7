//! Allow-lists and deny-lists of events.

use crate::vm::*;
use fastrand::Rng;
use pmu_core::Vpmu;
use pmu_core::vpmu::{Mode, Policy, VpmuError};
use pmu_tests::Rig;

/// So many events that the simulator does not count, from the nth on.
fn others(range: std::ops::Range<u64>) -> Vec<u64> {
    range.map(|nth| (nth % 200) << 8 | (0x50 + nth / 200)).collect()
}

/// What a guest counts of 8 taken branches: instructions, all branches, and taken ones.
fn counts(rig: &Rig, policy: Policy) -> [u64; 3] {
    let mut vm = Vm::with(rig, policy);
    for (number, selector) in (0..).zip([INSTRUCTIONS, BRANCHES, BRANCHES | 0x2000]) {
        vm.write(SELECT0 + number, selector);
    }
    vm.vcpu.vpmu = Vpmu::restore(&rig.pmu, &vm.vcpu.vpmu.save(&rig.pmu).unwrap()).unwrap();
    vm.branches(GUEST_IP, 8);
    [0, 1, 2].map(|number| vm.read(PMC0 + number))
}

#[test]
fn each_kind_of_list_leaves_what_it_should() {
    for (rig, mode) in rigs() {
        let all = rig.pmu.guest_policy(mode).unwrap();
        let long = [others(0..299), vec![0xC4]].concat();
        assert_eq!(counts(&rig, all), [8, 8, 8]);
        assert_eq!(counts(&rig, all.only_events(&long).unwrap()), [0, 8, 0]);
        assert_eq!(counts(&rig, all.without_events(&long).unwrap()), [8, 0, 8]);
        assert_eq!(counts(&rig, all.without_event_numbers(&[0xC4])), [8, 0, 0]);
    }
}

#[test]
fn a_denied_event_takes_its_fixed_counter_and_its_bit_in_cpuid_with_it() {
    let all = Rig::new("icelake").pmu.guest_policy(Mode::Emulated).unwrap();
    let policy = all.without_events(&[0x3C, 0x412E]).unwrap();
    let leaf = Vpmu::new(policy).cpuid(0xA, 0, Default::default());
    assert_eq!((leaf.ebx, leaf.ecx), (1 | 1 << 4, 0b1101));
}

#[test]
fn a_list_that_is_too_long_is_refused() {
    let all = Rig::new("icelake").pmu.guest_policy(Mode::Emulated).unwrap();
    let too_many = Err(VpmuError::TooManyEvents(300));
    assert_eq!(all.only_events(&others(0..301)), too_many);
    assert_eq!(all.without_events(&others(0..301)), too_many);
    let [one, other] = [0..200, 100..301].map(|it| all.without_events(&others(it)).unwrap());
    assert_eq!(one.common(&other), too_many);
    assert_eq!(one.without_events(&others(100..300)), all.without_events(&others(0..300)));
}

#[test]
fn lists_combine_in_any_order_as_their_sets_do() {
    const CODES: [u64; 3] = [0xC0, 0xC4, 0x20C4];
    let (rig, random) = (Rig::new("icelake"), &mut Rng::with_seed(1));
    let all = rig.pmu.guest_policy(Mode::Emulated).unwrap();
    for _ in 0..100 {
        let mut expected = [8; 3];
        let mut narrowed = || {
            let listed = Vec::from_iter(CODES.into_iter().filter(|_| random.u32(..4) != 0));
            let unlisted = Vec::from_iter(CODES.into_iter().filter(|it| !listed.contains(it)));
            let numbers = Vec::from_iter(unlisted.iter().map(|&code| code as u8));
            let kind = random.u32(..3);
            for (count, code) in expected.iter_mut().zip(CODES) {
                if unlisted.contains(&code) || kind == 2 && numbers.contains(&(code as u8)) {
                    *count = 0;
                }
            }
            match kind {
                0 => all.only_events(&listed).unwrap(),
                1 => all.without_events(&unlisted).unwrap(),
                _ => all.without_event_numbers(&numbers),
            }
        };
        let [a, b, c] = [(); 3].map(|()| narrowed());
        let common = a.common(&b).unwrap().common(&c).unwrap();
        assert_eq!(c.common(&b).unwrap().common(&a), Ok(common));
        assert_eq!(Policy::from_bytes(&common.to_bytes()), Ok(common));
        assert_eq!(counts(&rig, common), expected);
    }
}

#[test]
fn a_list_ignores_what_no_counter_could_be_given() {
    let all = Rig::new("icelake").pmu.guest_policy(Mode::Emulated).unwrap();
    // One has a second unit mask, and the other is a fraction of PERF_METRICS.
    assert_eq!(all.without_events(&[1 << 40 | 0xC4, 0x8000]), Ok(all));
    assert_eq!(all.without_events(&[0x0200]), all.without_events(&[0x3C]));
}
