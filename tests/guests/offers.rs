//! What a guest is told of the recorders, and the values that their registers take.

use crate::ept::*;
use crate::policy::as_advertised;
use crate::vm::*;
use pmu_core::vpmu::{GuestFault, Mode, Policy};
use pmu_core::{Cpuid, Hardware, Vpmu};
use pmu_sim::Machine;
use pmu_tests::{Rig, machine, with_lbr_format};

fn registers(leaf: Cpuid) -> [u32; 4] {
    [leaf.eax, leaf.ebx, leaf.ecx, leaf.edx]
}

/// Writes each single bit, each run of high bits and the `further` values to the guest and to a bare
/// processor with its CPUID.
fn assert_as_advertised(machine: Machine, msrs: &[u32], further: &[u64]) {
    let rig = Rig::on(machine);
    let mut vm = EptVm::new(&rig, Mode::Emulated).vm;
    let (bare, vpmu) = (as_advertised(&mut vm), &mut vm.vcpu.vpmu);
    for &msr in msrs {
        let values = (0..64).flat_map(|bit| [1 << bit, !0 << bit]).chain(further.iter().copied());
        // No record can hold more entries than the LBR has.
        for value in values.filter(|value| msr != DATA_CFG || value >> 29 & 7 == 0) {
            let outcome = vpmu.write_msr(&rig.pmu, msr, value).ok();
            assert_eq!(outcome, bare.write_msr(msr, value).ok(), "{value:#x} to {msr:#x}");
            if outcome.is_some() {
                let held = vpmu.read_msr(&rig.pmu, msr).ok();
                assert_eq!(held, bare.read_msr(msr).ok(), "{value:#x} in {msr:#x}");
            }
            if outcome.is_some() && msr == TRACE_CTL {
                vpmu.write_msr(&rig.pmu, msr, value & !1).unwrap();
                bare.write_msr(msr, value & !1).unwrap();
            }
        }
    }
}

#[test]
fn the_registers_of_pebs_are_those_of_a_bare_processor_with_the_guests_cpuid() {
    let msrs = [PEBS_ENABLE, DATA_CFG, DS_AREA, PEBS_BASE, PEBS_INDEX, CFG_C0, 0x1983];
    for preset in ["graniterapids", "pantherlake-e"] {
        let msrs = [&msrs[..], &[SELECT0, FIXED_CTRL, 0x391, STATUS_RESET]].concat();
        assert_as_advertised(wide(preset), &msrs, &[]);
    }
}

#[test]
fn those_of_intel_pt_are_too() {
    let msrs = [OUTPUT_BASE, OUTPUT_POINTERS, TRACE_STATUS, 0x572, 0x583, 0x584];
    let fields = [14, 19, 24, 36].map(|shift| [3, 5, 6, 9, 15].map(|value| value << shift));
    for (features, outputs) in [(0x1FF, 7), (0x15, 3), (0x0C, 7)] {
        let edit = |leaf: &mut Cpuid| (leaf.ebx, leaf.ecx) = (features, outputs);
        let machine = wide("alderlake-n").with_cpuid(0x14, 0, edit);
        assert_as_advertised(machine.clone(), &msrs, &[]);
        assert_as_advertised(machine, &[TRACE_CTL], &[&fields.concat()[..], &[0x101]].concat());
    }
}

#[test]
fn those_of_each_format_of_lbr_are_too() {
    let with_tsx = machine("haswell").with_cpuid(7, 0, |leaf| leaf.ebx |= 1 << 11);
    let legacy = [machine("ivybridge"), with_tsx, machine("goldmont"), with_lbr_format(Some(7))];
    for machine in legacy.into_iter().chain([wide("icelake")]) {
        assert_as_advertised(machine, &[0x1C8, 0x680, 0x6C0, 0xDC0], &[]);
    }
    assert_as_advertised(wide("sapphirerapids"), &[0x1500, 0x1200], &[]);
    let refusal = offer(&Rig::new("icelake")).check_write(0xDC0, 1 << 20 | 1);
    assert_eq!(refusal, Err(GuestFault::Reserved(1 << 20)));
    assert!(!offer(&Rig::new("nehalem")).has_lbr());
}

#[test]
fn a_guest_is_told_what_the_processor_has_but_for_what_is_withheld() {
    let lesser = |bits: u32| {
        machine("pantherlake-p")
            .with_cpuid(0x14, 0, |leaf| (leaf.ebx, leaf.ecx) = ((bits * 0x49) | 4, 3 | bits << 1))
            .with_cpuid(0x1C, 0, |leaf| (leaf.ebx, leaf.ecx) = (bits, 7 - bits))
            .with_cpuid(0x23, 0, |leaf| leaf.ebx = bits & 3)
    };
    for machine in [lesser(1), lesser(2), lesser(4), lesser(7), machine("pantherlake-e")] {
        let rig = Rig::on(machine);
        let vpmu = Vpmu::new(offer(&rig));
        for (leaf, subleaf, withheld) in [
            // Power events, the preservation of PMIs, Event Trace, and the trace fabric.
            (0x14, 0, [0, 0xE0, 8, 0]),
            (0x14, 1, [0; 4]),
            // The lesser depths, and counts of events in the entries.
            (0x1C, 0, [7, 0, 0xF << 16, 0]),
            // Auto counter reload, and the slots in a cycle.
            (0x23, 0, [4, 0, 0xFF, 0]),
        ] {
            let real = registers(rig.cpu.cpuid(leaf, subleaf));
            let told = registers(vpmu.cpuid(leaf, subleaf, Cpuid::default()));
            assert_eq!(told, [0, 1, 2, 3].map(|at| real[at] & !withheld[at]), "leaf {leaf:#x}");
        }
    }
    for preset in ["sapphirerapids", "graniterapids", "pantherlake-p"] {
        let rig = Rig::new(preset);
        // The freeze in SMM, PEBS into a trace, and the clearing of metrics by a read.
        let expected = rig.msr(0x345) & !(1 << 12 | 1 << 16 | 1 << 19) | 0x3F;
        assert_eq!(Vpmu::new(offer(&rig)).read_msr(&rig.pmu, 0x345), Ok(expected), "{preset}");
    }
}

#[test]
fn only_the_pmus_bits_of_the_hypervisors_answers_are_replaced() {
    let [store, newest] = ["graniterapids", "pantherlake-p"].map(|it| offer(&Rig::new(it)));
    let vpmus = [Policy::NONE, store, newest].map(Vpmu::new);
    const NO: [u32; 4] = [0; 4];
    let (pt, lbr, pdcm, ds) = (1 << 25, 1 << 19, 1 << 15, 1 << 21);
    for (leaf, subleaf, replaced, set) in [
        (1, 0, [0, 0, pdcm | 0x14, ds], [NO, [0, 0, pdcm | 4, ds], [0, 0, pdcm, 0]]),
        (7, 0, [0, pt, 1 << 24, lbr | 1 << 13], [NO, [0, pt, 0, lbr], [1, pt, 0, lbr]]),
        (7, 1, [1 << 8, 0, 0, 0], [NO, NO, [1 << 8, 0, 0, 0]]),
        (0xD, 1, [0, 0, 0x8100, 0], [NO; 3]),
        (0xD, 2, NO, [NO; 3]),
        (0xD, 8, [!0; 4], [NO; 3]),
        (0xD, 15, [!0; 4], [NO; 3]),
        (0x14, 2, [!0; 4], [NO; 3]),
        (0x23, 0, [!0; 4], [NO, NO, [0b11_1011, 3, 0, 0]]),
    ] {
        for ((vpmu, set), all) in vpmus.iter().zip(set).flat_map(|it| [(it, 0), (it, !0)]) {
            let told = vpmu.cpuid(leaf, subleaf, Cpuid { eax: all, ebx: all, ecx: all, edx: all });
            let expected = [0, 1, 2, 3].map(|at| all & !replaced[at] | set[at]);
            assert_eq!(registers(told), expected, "leaf {leaf:#x}, subleaf {subleaf}");
        }
    }
    for (vpmu, set) in vpmus.iter().zip([0x1800, 0x880, 0x1880]) {
        assert_eq!([0, !0].map(|all| vpmu.misc_enable(all)), [set, !0x1880 | set]);
    }
}
