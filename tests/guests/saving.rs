//! Snapshots and migration.

use crate::vm::*;
use pmu_core::vpmu::GuestPmi;
use pmu_core::vpmu::{BadState, Emulated, Lack, Mode, Policy, VpmuError};
use pmu_core::{Interrupted, Ring, Vpmu};
use pmu_tests::{Rig, WORKING_PRESETS, machine};
use std::collections::BTreeMap;

/// CRC-32, as the manual describes it.
fn sealed(mut bytes: Vec<u8>) -> Vec<u8> {
    bytes.truncate(bytes.len() - 4);
    let shift = |crc: u32, _| crc >> 1 ^ if crc & 1 == 1 { 0xEDB8_8320 } else { 0 };
    let crc = !bytes.iter().fold(!0, |crc, byte| (0..8).fold(crc ^ u32::from(*byte), shift));
    bytes.extend(crc.to_le_bytes());
    bytes
}

/// The words of each part, by its number.
type Parts = BTreeMap<u32, Vec<u64>>;

fn framed(magic: &[u8], format: u32, words: &[u64]) -> Vec<u8> {
    let header = u64::from(format) | (20 + 8 * words.len() as u64) << 32;
    let words = Vec::from_iter([header].iter().chain(words).flat_map(|word| word.to_le_bytes()));
    sealed([magic, &words, &[0; 4]].concat())
}

/// Format 2, as the manual describes it.
fn joined(magic: &[u8], parts: &Parts) -> Vec<u8> {
    let with_header = |(&number, words): (&u32, &Vec<u64>)| {
        let length = words.iter().rposition(|word| *word != 0)? + 1;
        Some([&[u64::from(number) | (length as u64) << 32], &words[..length]].concat())
    };
    framed(magic, 2, &Vec::from_iter(parts.iter().filter_map(with_header).flatten()))
}

pub(crate) fn parts(bytes: &[u8]) -> Parts {
    let mut words = bytes[16..].as_chunks().0.iter().map(|word| u64::from_le_bytes(*word));
    std::iter::from_fn(|| {
        let header = words.next()?;
        Some((header as u32, words.by_ref().take((header >> 32) as usize).collect()))
    })
    .collect()
}

/// With one word of a part replaced, and the frame put right.
pub(crate) fn with_word(bytes: &[u8], part: u32, index: usize, value: u64) -> Vec<u8> {
    let mut parts = parts(bytes);
    let words = parts.entry(part).or_default();
    words.resize(words.len().max(index + 1), 0);
    words[index] = value;
    joined(&bytes[..8], &parts)
}

fn saved(rig: &Rig, mode: Mode) -> Vec<u8> {
    let mut vm = Vm::new(rig, mode);
    vm.start_lbr();
    vm.arm(BRANCHES, 100);
    vm.branches(GUEST_IP, 3);
    vm.vcpu.vpmu.save(&rig.pmu).unwrap().to_vec()
}

#[test]
fn a_restored_guest_goes_on_where_it_was() {
    for ((rig, mode), (target, _)) in rigs().zip(rigs()) {
        let mut vm = Vm::new(&target, mode);
        vm.vcpu.vpmu = Vpmu::restore(&target.pmu, &saved(&rig, mode)).unwrap();
        assert_eq!(vm.last_branches(), [GUEST_IP; 3]);
        vm.branches(GUEST_IP, 96);
        assert_eq!(vm.pmis, []);
        vm.branches(GUEST_IP, 1);
        assert_eq!(vm.pmis, [GuestPmi::Nmi]);
    }
}

#[test]
fn a_pmi_and_its_freeze_are_saved_with_the_guest() {
    let rig = Rig::new("icelake");
    let mut vm = Vm::new(&rig, Mode::Emulated);
    vm.write(DEBUGCTL, FREEZE);
    vm.arm(INSTRUCTIONS, 100);
    vm.user(99);
    let (vpmu, at) = (&mut vm.vcpu.vpmu, Interrupted::at(GUEST_IP, Ring::User));
    vpmu.count_emulated(&rig.pmu, at, Emulated::Instruction).unwrap();
    *vpmu = Vpmu::restore(&rig.pmu, &vpmu.save(&rig.pmu).unwrap()).unwrap();
    vm.user(10);
    assert_eq!((vm.pmis.len(), vm.read(STATUS), vm.read(PMC0)), (1, 1 << 59 | 1, 0));
}

/// The guest of `saved` on Skylake, in pass-through mode.
fn skylake_parts() -> Parts {
    let extras = [0x1A6, 0x3F_FFFF_8FFF, 0x1A7, 0x3F_FFFF_8FFF, 0x3F6, 0xFFFF, 0x3F7, 0x7F_FF17];
    let entries = [0, 0, 0, GUEST_IP, GUEST_IP, 0, GUEST_IP, GUEST_IP, 1, GUEST_IP, GUEST_IP, 1];
    Parts::from([
        (1, vec![1, 4, 0x7_0000_000F, 48, 48, 0, 3 << 32, 0x8002, 1]),
        (2, vec![8, 0x7F]),
        (4, extras.into()),
        (5, vec![32, 5, 48, 0, 0x680, 0x6C0, 0xDC0, 0x3FF]),
        (101, vec![(1 << 48) - 97]),
        (102, vec![0x51_00C4]),
        (103, vec![0x400, 0, 0, 0xF, 0, 0x801, 0, 0, 1, 3]),
        (105, entries.into()),
    ])
}

/// These bytes must be read by every later release. They are put together as the manual says.
#[test]
fn format_2_is_what_the_manual_says() {
    let (rig, mut parts) = (Rig::new("skylake"), skylake_parts());
    assert_eq!(saved(&rig, Mode::PassThrough), joined(b"PMUGUEST", &parts));

    parts.retain(|number, _| *number < 100);
    parts.insert(3, vec![1 << 0x2E, 0, 0, 0, 0x20C4_01B7_00C5]);
    let all = rig.pmu.guest_policy(Mode::PassThrough).unwrap();
    let policy = all.without_event_numbers(&[0x2E]).without_events(&[0x20C4, 0xC5, 0x1B7]).unwrap();
    assert_eq!(*policy.to_bytes(), joined(b"PMUPOLCY", &parts));
    assert_eq!(Policy::from_bytes(&joined(b"PMUPOLCY", &parts)), Ok(policy));
}

#[test]
fn format_1_is_what_the_manual_says() {
    let (rig, parts, mut words) = (Rig::new("skylake"), skylake_parts(), [0; 210]);
    for (part, start) in parts.values().zip([0, 9, 44, 60, 69, 86, 96, 114]) {
        words[start..][..part.len()].copy_from_slice(part);
    }
    let restore = |words: &[u64]| Vpmu::restore(&rig.pmu, &framed(b"PMUGUEST", 1, words));
    let mut vpmu = restore(&words).unwrap();
    assert_eq!(*vpmu.save(&rig.pmu).unwrap(), saved(&rig, Mode::PassThrough));

    words[107] = 5;
    assert_eq!(restore(&words).unwrap().read_msr(&rig.pmu, 0x1A7), Ok(5));

    // Its list of events was in any order, and could name one twice.
    let codes = [0x13C, 0xC4, 0xC0, 0x3C, 0xC4];
    words[12..17].copy_from_slice(&codes);
    assert_eq!(restore(&words).err(), Some(BadState::Impossible.into()));
    words[11] = 1;
    assert_eq!(Ok(*restore(&words).unwrap().policy()), vpmu.policy().only_events(&codes));
    assert_eq!(restore(&words[..209]).err(), Some(BadState::Impossible.into()));
}

#[test]
fn any_two_machines_work_out_the_same_common_policy_from_bytes() {
    let offers = WORKING_PRESETS.map(|it| Rig::new(it).pmu.guest_policy(Mode::Emulated).unwrap());
    let sent = |policy: Policy| Policy::from_bytes(&policy.to_bytes()).unwrap();
    for (one, other) in offers.iter().flat_map(|one| offers.iter().map(|other| (*one, *other))) {
        assert_eq!(sent(one), one);
        assert_eq!(one.common(&sent(other)).ok(), other.common(&sent(one)).ok());
    }
}

#[test]
fn a_damaged_policy_is_refused_with_its_kind() {
    let rig = Rig::new("skylake");
    let bytes = rig.pmu.guest_policy(Mode::Emulated).unwrap().to_bytes();
    let found = bytes.len() - 1;
    for (bytes, why) in [
        (saved(&rig, Mode::Emulated), BadState::NotAPolicy),
        (vec![], BadState::NoHeader(0)),
        (bytes[..found].into(), BadState::Length { found, stated: bytes.len() }),
        ([&bytes[..found], &[!bytes[found]]].concat(), BadState::Checksum),
        (framed(b"PMUPOLCY", 3, &[]), BadState::Newer(3)),
        (with_word(&bytes, 99, 0, 1), BadState::UnknownPart(99)),
        (with_word(&bytes, 2, 50, 1), BadState::UnknownPart(2)),
        (with_word(&bytes, 1, 1, 0), BadState::Impossible),
        (with_word(&bytes, 1, 2, 0b101), BadState::Impossible),
        (with_word(&bytes, 3, 4, 0x00C0_00C4), BadState::Impossible),
        (with_word(&bytes, 3, 5, 0x00C4), BadState::Impossible),
        (framed(b"PMUPOLCY", 1, &[]), BadState::Impossible),
        // A part that ends in a zero.
        (framed(b"PMUPOLCY", 2, &[1 << 32 | 1, 0]), BadState::Impossible),
        // A part that runs past the end, and parts out of order.
        (framed(b"PMUPOLCY", 2, &[9 << 32 | 1, 1]), BadState::Impossible),
        (framed(b"PMUPOLCY", 2, &[1 << 32 | 2, 1, 1 << 32 | 1, 1]), BadState::Impossible),
    ] {
        assert_eq!(Policy::from_bytes(&bytes), Err(VpmuError::BadPolicy(why)));
    }
}

#[test]
fn a_lesser_processor_is_refused_with_the_reason() {
    let bytes = saved(&Rig::new("icelake"), Mode::PassThrough);
    let leaf = |edit: fn(&mut pmu_core::Cpuid)| machine("icelake").with_cpuid(0xA, 0, edit);
    for (lesser, reason) in [
        (machine("skylake"), "the guest has perfmon version 5, and it offers 4"),
        (machine("alderlake-e"), "it does not offer the guest's counters gp6,gp7,fixed3"),
        (machine("icelake").with_counter_width(40), "have 48 bits, and its own have 40"),
        (machine("sapphirerapids"), "the events of another core design"),
        (leaf(|leaf| leaf.ebx = 0x20), "the architectural events with bits 0x20"),
        (machine("icelake").with_perf_capabilities(0x2005), "it lacks MSR 0x329"),
        (machine("icelake").with_perf_capabilities(0xA007), "kind of last branch records"),
    ] {
        let refusal = Vpmu::restore(&Rig::on(lesser).pmu, &bytes).err().unwrap().to_string();
        assert!(refusal.contains(reason), "{refusal}");
    }
}

#[test]
fn a_common_policy_restores_on_either_machine() {
    let rigs = ["haswell", "goldmont", "icelake", "graniterapids", "alderlake-e"].map(Rig::new);
    for (one, other) in rigs.iter().flat_map(|one| rigs.iter().map(move |other| (one, other))) {
        let [first, second] =
            [one, other].map(|it| it.pmu.guest_policy(Mode::PassThrough).unwrap());
        let bytes = Vpmu::new(first.common(&second).unwrap()).save(&one.pmu).unwrap();
        for rig in [one, other] {
            assert_eq!(Vpmu::restore(&rig.pmu, &bytes).err(), None);
        }
    }
}

#[test]
fn damage_is_refused_with_its_kind() {
    let rig = Rig::new("skylake");
    let bytes = saved(&rig, Mode::Emulated);
    let why = |bytes: &[u8]| match Vpmu::restore(&rig.pmu, bytes).err() {
        Some(VpmuError::BadState(why)) => why,
        other => panic!("expected a bad state, and got {other:?}"),
    };
    for at in 0..bytes.len() {
        let cut = BadState::Length { found: at, stated: bytes.len() };
        assert_eq!(why(&bytes[..at]), if at < 16 { BadState::NoHeader(at) } else { cut });
        let mut flipped = bytes.clone();
        flipped[at] ^= 1 << (at % 8);
        match at {
            ..8 => assert_eq!(why(&flipped), BadState::NotAState),
            12..16 => assert!(matches!(why(&flipped), BadState::Length { .. })),
            _ => assert_eq!(why(&flipped), BadState::Checksum),
        }
    }
    assert_eq!(why(&framed(b"PMUGUEST", 3, &[0])), BadState::Newer(3));
    assert_eq!(why(&with_word(&bytes, 199, 0, 1)), BadState::UnknownPart(199));
    assert_eq!(why(&with_word(&bytes, 2, 0, 200)), BadState::UnknownDesign(200));
    assert_eq!(why(&with_word(&bytes, 102, 0, 1 << 40)), BadState::Register(SELECT0));
    assert_eq!(why(&with_word(&bytes, 1, 1, 0x104)), BadState::Impossible);
    assert_eq!(
        Vpmu::restore(&rig.pmu, &with_word(&bytes, 5, 1, 7)).err(),
        Some(VpmuError::Lacks(Lack::Lbr))
    );
}

#[test]
fn no_state_with_a_right_checksum_can_fault_the_host() {
    let mut random = fastrand::Rng::with_seed(1);
    for (rig, mode) in rigs() {
        let (bytes, faults) = (saved(&rig, mode), rig.cpu.truth().faults);
        let lengths = [9, 2, 6, 16, 9, 17, 10, 10, 8, 96];
        let parts = (1..=5).chain(101..=105).zip(lengths);
        let words = parts.flat_map(|(part, length)| (0..length).map(move |index| (part, index)));
        let values = words.flat_map(|word| [(word, 1 << random.u32(..64)), (word, random.u64(..))]);
        for (word, value) in values {
            if let Ok(vpmu) = Vpmu::restore(&rig.pmu, &with_word(&bytes, word.0, word.1, value)) {
                let mut vm = Vm::new(&rig, mode);
                vm.vcpu.vpmu = vpmu;
                vm.branches(GUEST_IP, 200);
                assert_eq!(rig.cpu.truth().faults, faults, "{value:#x} in word {word:?}");
            }
        }
        rig.cpu.take_warnings();
    }
}

/// The files in `fixtures/format-2` are never made again.
#[test]
fn a_kept_guest_and_its_policy_are_read_whole() {
    let rig = Rig::new("icelake");
    let mut vm = Vm::new(&rig, Mode::Emulated);
    let guest = include_bytes!("../fixtures/format-2/icelake.guest");
    vm.vcpu.vpmu = Vpmu::restore(&rig.pmu, guest).unwrap();
    let policy = Policy::from_bytes(include_bytes!("../fixtures/format-2/icelake.policy")).unwrap();
    assert_eq!((vm.vcpu.vpmu.policy(), policy.mode()), (&policy, Mode::PassThrough));
    // It lacks the events of the last-level cache, and mispredicted branches.
    assert_eq!(vm.vcpu.vpmu.cpuid(0xA, 0, Default::default()).ebx, 0b101_1000);
    assert_eq!((vm.last_branches(), vm.read(0x1A6)), (vec![GUEST_IP; 3], 0x1_0001));
    vm.branches(GUEST_IP, 97);
    assert_eq!((vm.read(PMC0), &vm.pmis[..]), (0, &[GuestPmi::Nmi][..]));
}

#[test]
fn what_no_register_shows_is_restored_only_if_a_guest_could_have_left_it() {
    let rig = Rig::new("graniterapids");
    let all = crate::ept::offer(&rig);
    for (version, part, index, word, is_possible) in [
        (1, 103, 4, 1, true),
        (1, 103, 4, 1 << 32, false),
        (2, 103, 4, 1 << 32, true),
        (0, 103, 1, 1, false),
        (5, 103, 0, 1 << 20, false),
        (5, 106, 1, 1, false),
    ] {
        let saved = Vpmu::new(all.max_version(version)).save(&rig.pmu).unwrap();
        let refusal = Vpmu::restore(&rig.pmu, &with_word(&saved, part, index, word)).err();
        assert_eq!(refusal, (!is_possible).then(|| BadState::Impossible.into()), "{part}, {index}");
    }
}
