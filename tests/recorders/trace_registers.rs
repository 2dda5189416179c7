//! The writes that Intel PT's registers refuse.

use crate::{Registers, simulator};
use pmu_sim::Simulator;

pub(crate) const BASE: u32 = 0x560;
pub(crate) const POINTERS: u32 = 0x561;
pub(crate) const CTL: u32 = 0x570;
pub(crate) const STATE: u32 = 0x571;

pub(crate) const ON: u64 = 1;
pub(crate) const CYC: u64 = 1 << 1;
pub(crate) const KERNEL: u64 = 1 << 2;
pub(crate) const USER: u64 = 1 << 3;
pub(crate) const CR3: u64 = 1 << 7;
pub(crate) const TOPA: u64 = 1 << 8;
pub(crate) const MTC: u64 = 1 << 9;
pub(crate) const TSC: u64 = 1 << 10;
pub(crate) const NO_RETC: u64 = 1 << 11;
pub(crate) const PTW: u64 = 1 << 12;
pub(crate) const BRANCHES: u64 = 1 << 13;

pub(crate) const ERROR: u64 = 1 << 4;
pub(crate) const STOPPED: u64 = 1 << 5;

pub(crate) fn stop(cpu: &Simulator) {
    cpu.set(&[(CTL, cpu.get(CTL) & !ON)]);
}

#[test]
fn a_value_that_is_not_enumerated_faults() {
    for (preset, address, value, reason) in [
        ("skylake", CTL, PTW, "PTW_EN"),
        ("skylake", CTL, 1 << 6, "FABRIC_EN"),
        ("skylake", CTL, 1 << 56, "INJECT_PSB_PMI"),
        ("skylake", CTL, 1 << 40, "addr2"),
        ("skylake", CTL, 3 << 32, "filters (1) or stops (2)"),
        ("skylake", CTL, 1 << 14, "does not list"),
        ("skylake", CTL, 14 << 19, "does not list"),
        ("skylake", CTL, 6 << 24, "does not list"),
        ("skylake", STATE, 1 << 3, "reserved bit 3"),
        ("skylake", STATE, 1 << 6, "PEND_PSB"),
        ("skylake", BASE, 0x40, "reserved bit 6"),
        ("skylake", BASE, 1 << 46, "reserved bit 46"),
        ("skylake", 0x572, 0x10, "reserved bit 4"),
        ("skylake", 0x581, 1 << 47, "not canonical"),
        ("skylake", 0x584, 0, "that address range"),
        ("broadwell", 0x580, 0, "that address range"),
        ("broadwell", STATE, 1 << 32, "byte_count"),
        ("broadwell", CTL, MTC, "MTC_EN"),
        ("broadwell", CTL, CYC, "CYC_EN"),
        ("broadwell", CTL, BRANCHES | ON, "needs ToPA"),
        ("broadwell", CTL, TOPA | ON, "needs BranchEn"),
    ] {
        let refusal = simulator(preset).refusal(address, value);
        assert!(refusal.contains(reason), "{preset}, {address:#x}: {refusal}");
    }
}

#[test]
fn while_tracing_only_trace_enable_may_change() {
    let cpu = simulator("skylake");
    cpu.set(&[(BASE, cpu.pin(128).physical().0), (STATE, 7), (CTL, USER | ON), (CTL, USER | ON)]);
    assert_eq!((cpu.get(POINTERS), cpu.get(STATE)), (0x7F, 0b101));
    for address in [BASE, POINTERS, STATE, 0x572, 0x580] {
        assert!(cpu.refusal(address, 0).contains("locked"));
    }
    for value in [USER | TSC | ON, 0] {
        assert!(cpu.refusal(CTL, value).contains("no other bit"));
    }
    cpu.set(&[(CTL, USER), (CTL, 0), (BASE, 0)]);
    assert_eq!(cpu.get(STATE) & 0xFF, 0);
}
