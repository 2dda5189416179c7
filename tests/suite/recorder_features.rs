//! What the driver finds of PEBS and the LBR on each model, and with each feature taken away.

use pmu_core::{BranchFilter as F, CounterSet, Error, Event, Lbr, NoLbr, NoPebs, Pebs};
use pmu_core::{Refusal, RegisterSet};
use pmu_sim::{Machine, MsrLie};
use pmu_tests::{Rig, machine, with_version};

pub(crate) fn model(signature: u32) -> Machine {
    machine("haswell").with_cpuid(1, 0, |leaf| leaf.eax = signature)
}

pub(crate) fn as_guest(machine: Machine) -> Machine {
    machine.with_cpuid(1, 0, |leaf| leaf.ecx |= 1 << 31)
}

fn pebs(machine: Machine) -> Result<Pebs, Error> {
    let rig = Rig::on(machine);
    Ok(rig.pmu.enable_pebs(rig.cpu.pin(8192))?)
}

/// The letters of the features that are there.
fn letters(names: &str, features: &[bool]) -> String {
    names.chars().zip(features).filter(|it| *it.1).map(|it| it.0).collect()
}

#[test]
fn each_feature_of_pebs_follows_its_bits() {
    let with = |bits| machine("alderlake-n").with_perf_capabilities(bits);
    // Adaptive, exact address, retire latency, into a trace, snapshots, and the upper halves of YMM.
    for (machine, expected) in [
        (with(0x3_76FF), "aelts"),
        (with(0x3_75FF), "aelt"),
        (with(0x1_76FF), "aets"),
        (with(0x2_76FF), "aels"),
        (with(0x3_76FF).with_cpuid(7, 0, |leaf| leaf.ebx = 0), "aels"),
        (with(0x3_36FF), "e"),
        (with(0x3_73FF), "e"),
        (with(0x31FF), ""),
        (with(0x31BF), "e"),
        (as_guest(machine("icelake")), "ae"),
        (as_guest(machine("pantherlake-p")), "aelsy"),
        (machine("pantherlake-e").with_cpuid(0x23, 4, |leaf| leaf.ebx &= !0x4_0010), "ae"),
    ] {
        let it = pebs(machine).unwrap();
        let fields =
            [it.is_adaptive, it.has_exact_ip, it.has_retire_latency, it.can_write_to_trace];
        let groups = [it.has_snapshots(), it.has_register_set(RegisterSet::YmmHigh)];
        assert_eq!(letters("aelt", &fields) + &letters("sy", &groups), expected);
    }
    let rig = Rig::on(machine("skylake").with_perf_capabilities(0x3345));
    rig.enable_pebs(4096);
    assert_eq!(rig.refusal(Event::BRANCHES.period(200).with_registers()), Refusal::NotInRecords);
    assert_eq!(rig.pmu.enable_pebs(rig.cpu.pin(4096)).unwrap_err(), Error::AlreadyInitialised);
}

#[test]
fn pebs_needs_every_one_of_its_bits_and_registers() {
    for machine in [
        machine("skylake").with_cpuid(1, 0, |leaf| leaf.edx &= !(1 << 21)),
        machine("skylake").with_cpuid(1, 0, |leaf| leaf.ecx &= !(1 << 2)),
        machine("skylake").with_cpuid(1, 0, |leaf| leaf.ecx &= !(1 << 15)),
        with_version(1),
        machine("pantherlake-p").with_cpuid(0x23, 5, |leaf| (leaf.eax, leaf.ecx) = (0, 0)),
        machine("pantherlake-p").with_lying_msr(0x3F4, MsrLie::ReadsZero),
    ] {
        assert_eq!(pebs(machine), Err(Error::NoPebs(NoPebs::NotOffered)));
    }
    let held = machine("firmware-owned").with_boot_write(0x3F1, 1);
    assert_eq!(pebs(held), Err(Error::NoPebs(NoPebs::HeldByFirmware)));
}

#[test]
fn a_counter_writes_records_if_it_is_the_drivers_and_has_a_reload_value() {
    for (machine, general, fixed) in [
        (machine("firmware-owned"), 0xFE, 0b1101),
        (machine("lunarlake-p"), 0x3FF, 0xF),
        (machine("lunarlake-p").with_perf_capabilities(0x74FF), 0xFF, 0xF),
        (machine("icelake").with_perf_capabilities(0x24C5), 0xFF, 0),
        (machine("pantherlake-p").with_boot_write(0x1901, 0x43_003C), 0x3FE, 0xF),
        (model(0x706A1), 0xF, 0b111),
        (model(0x30673), 1, 0),
    ] {
        assert_eq!(pebs(machine).unwrap().counters, CounterSet::new(general, fixed));
    }
}

/// Call stacks, mispredictions, cycles, and the freeze at a PMI. Recording must work.
fn describe(rig: &Rig) -> (u8, String) {
    let Lbr { depth, has_call_stack, has_mispredictions, has_cycles, .. } =
        rig.pmu.enable_lbr().unwrap();
    rig.pmu.record_branches(Some(F::ANY)).unwrap();
    rig.branches(40);
    assert_eq!(rig.pmu.snapshot_branches().unwrap().entries().len(), usize::from(depth));
    let freezes = rig.msr(0x1D9) >> 11 & 1 == 1;
    (depth, letters("smcf", &[has_call_stack, has_mispredictions, has_cycles, freezes]))
}

#[test]
fn each_model_has_its_own_lbr_and_some_must_record_jumps_to_see_calls() {
    let (plain, with_jumps) = (Some([0x1DD, 0x1F5, 0x1ED]), Some([0x11D, 0x175, 0x1AD]));
    for (signature, depth, features, selects) in [
        (0x10676, 4, "f", None),
        (0x106C9, 8, "", None),
        (0x106CA, 8, "f", None),
        (0x30673, 8, "f", with_jumps),
        (0x50671, 8, "mf", plain),
        (0x206C2, 16, "mf", with_jumps),
        (0x306A9, 16, "mf", plain),
        (0x306C3, 16, "smf", plain),
        (0x706E5, 32, "smcf", plain),
        (0x90661, 32, "smcf", plain),
    ] {
        let options = Rig::options().sibling_is_idle(true).code_reader(&|_, _| 0);
        let rig = Rig::with(model(signature), options);
        assert_eq!(describe(&rig), (depth, features.into()), "{signature:#x}");
        for (at, kind) in [F::RETURN, F::CALL, F::INDIRECT_CALL].into_iter().enumerate() {
            rig.pmu.record_branches(Some(kind | F::USER)).unwrap();
            assert_eq!(rig.cpu.read_msr(0x1C8).ok(), selects.map(|it| it[at]), "{signature:#x}");
        }
    }
}

#[test]
fn the_lbr_has_what_cpuid_lists_and_the_hypervisor_passes_through() {
    let with = |eax, ebx, ecx| {
        let edit = |leaf: &mut pmu_core::Cpuid| (leaf.eax, leaf.ebx, leaf.ecx) = (eax, ebx, ecx);
        machine("sapphirerapids").with_cpuid(0x1C, 0, edit)
    };
    for (machine, depth, features) in [
        (with(0b0011, 3, 5), 16, "mf"),
        (with(0b1_0101, 5, 6), 24, "cf"),
        (with(1, 7, 7).with_lying_msr(0x1D9, MsrLie::ReadsZero), 8, "smc"),
        (as_guest(machine("skylake")), 32, "smcf"),
        (machine("skylake").with_lying_msr(0x1C8, MsrLie::Faults), 32, "mcf"),
    ] {
        assert_eq!(describe(&Rig::on(machine)), (depth, features.into()));
    }
    for machine in [
        as_guest(with_version(4)),
        as_guest(machine("skylake").with_perf_capabilities(0x33C0)),
        machine("skylake").with_lying_msr(0x1D9, MsrLie::ReadsZero),
    ] {
        assert_eq!(Rig::on(machine).pmu.enable_lbr(), Err(Error::NoLbr(NoLbr::HiddenByHypervisor)));
    }
}

#[test]
fn xsaves_reads_the_lbr_only_if_cpuid_has_it_in_a_size_that_fits() {
    for (eax, ecx, bytes) in [(8, 1 << 15, 808), (7, 1 << 15, 808), (8, 0, 808), (8, 1 << 15, 809)]
    {
        let machine = machine("sapphirerapids").with_lbr_xsaves();
        let machine = machine.with_cpuid(0xD, 1, |leaf| (leaf.eax, leaf.ecx) = (eax, ecx));
        let rig = Rig::on(machine.with_cpuid(0xD, 15, |leaf| leaf.eax = bytes));
        describe(&rig);
        let is_quick = rig.accesses(|| rig.pmu.snapshot_branches()) < 32;
        assert_eq!(is_quick, (eax, ecx, bytes) == (8, 1 << 15, 808));
    }
}
