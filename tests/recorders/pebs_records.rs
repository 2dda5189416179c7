//! The bytes of PEBS records.

use crate::pebs::{ENABLE, Store};
use crate::{DEBUGCTL, Registers, user, with_capabilities};
use pmu_sim::{Branch, Instruction, Machine, MemoryLevel, Moment, Surprise, Warning};
use pmu_tests::machine;

const DATA_CONFIG: u32 = 0x3F2;
const ADAPTIVE: u64 = 1 << 34;

/// An indirect jump through memory that leaves 7 in RCX, and misses.
fn probe() -> Instruction {
    let jump = user(0x1000).branch(Branch::IndirectJump, 0x2000).setting(1, 7);
    jump.load_from(0xDA7A).served_by(MemoryLevel::Memory, 200).missing_tlb()
}

#[test]
fn the_fixed_formats_grow_from_144_to_200_bytes() {
    let mut expected =
        vec![0x246, 0x2000, 0x1000, 0x1003, 7, 0x1002, 0x1006, 0x1007, 0x1005, 0x1004];
    expected.extend((0x1008..0x1010).chain([1, 0xDA7A, 0x1A, 200, 0x1000, 0, 2]));
    for (format, size) in [(0, 144), (1, 176), (2, 192), (3, 200)] {
        let store = Store::on(with_capabilities("skylake", 0xF00, format << 8));
        store.sample(0, 0x01CD, 1).cpu.set(&[(0x3F6, 3), (ENABLE, 1 << 32 | 1)]);
        store.cpu.repeat(probe(), 2);
        assert_eq!(store.written(), expected[..size / 8], "format {format}");
    }
}

#[test]
fn a_fault_like_record_shows_the_state_before_its_instruction() {
    let store = Store::on(with_capabilities("goldmont", 1 << 6, 0));
    store.sample(0, 0xC0, 1).cpu.execute(probe());
    assert_eq!([1, 4].map(|word| store.written()[word]), [0x1000, 0x1001]);
}

#[test]
fn old_formats_copy_the_status_and_later_ones_name_exactly_their_counters() {
    for (preset, status) in [("haswell", 0b1101), ("skylake", 0b0101)] {
        let store = Store::on(machine(preset));
        store.sample(0, 0x81D0, 40).sample(2, 0xC4, 40);
        store.cpu.surprise(Surprise::StatusBits(0b1000), Moment::AfterInstructions(0));
        store.cpu.repeat(probe(), 41);
        assert_eq!((store.cpu.truth().records, store.written()[0x90 / 8]), (1, status));
    }
}

#[test]
fn adaptive_groups_follow_each_other_and_sizes_mix() {
    let store = Store::on(machine("icelake"));
    store.cpu.set(&[(0x3F6, 3), (DATA_CONFIG, 2 << 24 | 0xF), (DEBUGCTL, 1)]);
    store.sample(0, ADAPTIVE | 0x01CD, 1).sample(1, 0xC0, 2).cpu.repeat(probe(), 2);
    store.cpu.execute(user(0x2000));
    let mut expected = vec![536 << 48 | 2 << 24 | 0xF, 0x1000, 1, 2, 0xDA7A, 0x1A, 200, 0];
    expected.extend([0x246, 0x2000, 0x1000, 7].into_iter().chain(0x1002..0x1010));
    expected.extend((0..16).flat_map(|n| [0x2000 + n, 0x3000 + n]));
    expected.extend([0x1000, 0x2000, 1, 0x1000, 0x2000, 0, 0, 0, 0]);
    expected.extend([32 << 48, 0x2000, 2, 3]);
    assert_eq!(store.written(), expected);
}

#[test]
fn format_6_adds_counters_and_newer_cores_a_retire_latency() {
    let store = Store::on(with_capabilities("graniterapids", 0xF00, 6 << 8));
    store.cpu.set(&[
        (0x187, 0x41_00C4),
        (0x30A, 77),
        (DATA_CONFIG, 0b10 << 48 | 0b10 << 32 | 0x10),
    ]);
    store.sample(2, ADAPTIVE | 0xC0, 4).cpu.repeat(probe(), 5);
    assert_eq!(
        store.written(),
        [64 << 48 | 1 << 32 | 0x10, 0x1000, 4, 5, 0b10 << 32 | 0b10, 0, 5, 77]
    );
    assert!(
        Store::on(machine("graniterapids")).cpu.refusal(DATA_CONFIG, 0x10).contains("COUNTERS")
    );
}

/// The memory group of a record of `instruction`, and the warnings.
fn memory_group(
    machine: Machine,
    event: u64,
    instruction: Instruction,
) -> ([u64; 3], Vec<Warning>) {
    let store = Store::on(machine);
    let is_adaptive = store.cpu.write_msr(DATA_CONFIG, 1).is_ok();
    let counter = if is_adaptive { u32::from(event != 0x02CD) } else { 3 };
    store.sample(counter, if is_adaptive { event | ADAPTIVE } else { event }, 128);
    store.cpu.set(&[(0x3F6, 3)]);
    if !is_adaptive {
        store.cpu.set(&[(ENABLE, 0x8_0000_0008)]);
    }
    store.cpu.repeat(instruction, 129);
    let first = if is_adaptive { 4 } else { 0x98 / 8 };
    (store.written()[first..][..3].try_into().unwrap(), store.cpu.take_warnings())
}

#[test]
fn each_family_has_its_own_data_sources_and_latencies() {
    let core = |core| machine("graniterapids").with_cpuid(0x1A, 0, |leaf| leaf.eax = core);
    let load = user(0).load_from(0xDA7A).served_by(MemoryLevel::OtherCore, 60).locked().blocked();
    let both = 60 << 32 | 63;
    for (machine, event, source, latency) in [
        (machine("nehalem"), 0x100B, 0x06, 60),
        (machine("haswell"), 0x01CD, 0x27, 60),
        (machine("icelake"), 0x01CD, 0x27, 60),
        (machine("graniterapids"), 0x01CD, 0x67, both),
        (machine("alderlake-e"), 0x05D0, 0x56, both),
        (core(0x2000_0002), 0x05D0, 0xA8, both),
    ] {
        assert_eq!(memory_group(machine, event, load).0, [0xDA7A, source, latency], "{source:#x}");
    }
    let (group, warnings) = memory_group(machine("sapphirerapids"), 0x01CD, load);
    assert_eq!(
        (group[1] == 0x67, warnings),
        (false, vec![Warning::NoAuxiliaryEvent { counter: 1 }])
    );
}

#[test]
fn stores_tell_less_and_the_fields_that_an_event_lacks_are_junk() {
    let store = user(0).store_to(0xDA7A);
    let group = |preset, event, instruction| memory_group(machine(preset), event, instruction).0;
    assert_eq!(group("haswell", 0x82D0, store)[..2], [0xDA7A, 1]);
    assert_eq!(group("icelake", 0x82D0, store.served_by(MemoryLevel::L2, 14))[..2], [0xDA7A, 0]);
    assert_eq!(
        group("sapphirerapids", 0x02CD, store.served_by(MemoryLevel::L2, 14))[..2],
        [0xDA7A, 3]
    );
    let [address, source, latency] = group("skylake", 0x81D0, probe());
    assert!(address == 0xDA7A && ![0, 0x1A].contains(&source) && ![0, 200].contains(&latency));
    assert!(![0, 0xDA7A].contains(&group("icelake", 0xC0, probe())[0]));
}

#[test]
fn one_record_can_be_damaged() {
    let store = Store::on(machine("icelake"));
    store
        .cpu
        .surprise(Surprise::DamagedRecord { offset: 0, value: 9 }, Moment::AfterInstructions(0));
    store.sample(1, 0xC0, 1).cpu.repeat(probe(), 4);
    assert_eq!([0, 4].map(|word| store.written()[word]), [9, 32 << 48]);
}
