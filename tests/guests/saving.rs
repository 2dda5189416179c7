//! Snapshots and migration.

use crate::vm::*;
use pmu_core::vpmu::GuestPmi;
use pmu_core::vpmu::{BadState, Emulated, Lack, Mode, VpmuError};
use pmu_core::{Interrupted, Ring, Vpmu};
use pmu_tests::{Rig, machine};

/// CRC-32, as the manual describes it.
fn sealed(mut bytes: Vec<u8>) -> Vec<u8> {
    bytes.truncate(bytes.len() - 4);
    let shift = |crc: u32, _| crc >> 1 ^ if crc & 1 == 1 { 0xEDB8_8320 } else { 0 };
    let crc = !bytes.iter().fold(!0, |crc, byte| (0..8).fold(crc ^ u32::from(*byte), shift));
    bytes.extend(crc.to_le_bytes());
    bytes
}

/// With one of the words after the header replaced, and the checksum put right.
fn with_word(bytes: &[u8], word: usize, value: u64) -> Vec<u8> {
    let mut bytes = bytes.to_vec();
    bytes[16 + 8 * word..][..8].copy_from_slice(&value.to_le_bytes());
    sealed(bytes)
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

/// These bytes must be restored by every later release. They are put together as the manual says.
#[test]
fn format_1_is_what_the_manual_says() {
    let policy = [(0, 1), (1, 4), (2, 0x7_0000_000F), (3, 48), (4, 48), (6, 3 << 32), (7, 0x8002)];
    let events = [(8, 1), (9, 8), (10, 0x7F), (44, 0x1A6), (45, 0x3F_FFFF_8FFF), (46, 0x1A7)];
    let extras = [(47, 0x3F_FFFF_8FFF), (48, 0x3F6), (49, 0xFFFF), (50, 0x3F7), (51, 0x7F_FF17)];
    let lbr = [(60, 32), (61, 5), (62, 48), (64, 0x680), (65, 0x6C0), (66, 0xDC0), (67, 0x3FF)];
    let registers = [(69, (1 << 48) - 97), (86, 0x51_00C4), (96, 0x400), (99, 0xF), (101, 0x801)];
    let entries = (1..=3).flat_map(|entry| {
        [(0, GUEST_IP), (1, GUEST_IP), (2, u64::from(entry > 1))]
            .map(|(part, value)| (114 + 3 * entry + part, value))
    });
    let words = [&policy[..], &events, &extras, &lbr, &registers, &[(104, 1), (105, 3)]].concat();
    let mut bytes =
        [&b"PMUGUEST"[..], &1u32.to_le_bytes(), &1700u32.to_le_bytes(), &[0; 1684]].concat();
    for (word, value) in words.into_iter().chain(entries) {
        bytes = with_word(&bytes, word, value);
    }
    let rig = Rig::new("skylake");
    assert_eq!(saved(&rig, Mode::PassThrough), bytes);
    assert!(Vpmu::restore(&rig.pmu, &bytes).is_ok());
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
        assert!(
            matches!(why(&bytes[..at]), BadState::Length { found, stated: 1700 } if found == at)
        );
        let mut flipped = bytes.clone();
        flipped[at] ^= 1 << (at % 8);
        match at {
            ..8 => assert_eq!(why(&flipped), BadState::NotAState),
            12..16 => assert!(matches!(why(&flipped), BadState::Length { .. })),
            _ => assert_eq!(why(&flipped), BadState::Checksum),
        }
    }
    let mut newer = [&bytes[..], &[0; 8]].concat();
    (newer[8], newer[12]) = (2, newer[12] + 8);
    assert_eq!(why(&sealed(newer)), BadState::Newer(2));
    assert_eq!(why(&with_word(&bytes, 9, 200)), BadState::UnknownDesign(200));
    assert_eq!(why(&with_word(&bytes, 86, 1 << 40)), BadState::Register(SELECT0));
    assert_eq!(why(&with_word(&bytes, 1, 0x104)), BadState::Impossible);
    assert_eq!(
        Vpmu::restore(&rig.pmu, &with_word(&bytes, 61, 7)).err(),
        Some(VpmuError::Lacks(Lack::Lbr))
    );
}

#[test]
fn no_state_with_a_right_checksum_can_fault_the_host() {
    let mut random = fastrand::Rng::with_seed(1);
    for (rig, mode) in rigs() {
        let (bytes, faults) = (saved(&rig, mode), rig.cpu.truth().faults);
        let values =
            (0..210).flat_map(|word| [(word, 1 << random.u32(..64)), (word, random.u64(..))]);
        for (word, value) in values {
            if let Ok(vpmu) = Vpmu::restore(&rig.pmu, &with_word(&bytes, word, value)) {
                let mut vm = Vm::new(&rig, mode);
                vm.vcpu.vpmu = vpmu;
                vm.branches(GUEST_IP, 200);
                assert_eq!(rig.cpu.truth().faults, faults, "{value:#x} in word {word}");
            }
        }
        rig.cpu.take_warnings();
    }
}
