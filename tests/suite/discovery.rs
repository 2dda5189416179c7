use crate::recorder_features::as_guest;
use pmu_core::{CounterSet, Enumeration, Error, Event, Microarch, NoPmu, Options, Pmi};
use pmu_core::{Refusal, Ring};
use pmu_sim::{Machine, MsrLie, Simulator};
use pmu_tests::{Driver, Rig, WORKING_PRESETS, machine, with_version};

fn start(machine: Machine) -> (Option<Error>, Simulator) {
    let cpu = Simulator::new(machine);
    (Driver::new().init(cpu.clone(), Rig::options()).err(), cpu)
}

/// Fills every counter that a plain event can use, and checks what each counts.
fn counts_on_all_counters(rig: &Rig) {
    let usable = rig.pmu.capabilities().unwrap().usable_counters();
    let counters = usable.general().count_ones() + (usable.fixed() & 1);
    let ids: Vec<_> = (0..counters).map(|_| rig.open(Event::INSTRUCTIONS.period(1000))).collect();
    rig.user(2500);
    for id in ids {
        let totals = rig.pmu.close(id).unwrap();
        assert_eq!((totals.count.exact(), totals.samples.kept), (Some(2500), 2));
    }
}

#[test]
fn with_no_usable_pmu_the_reason_is_given_and_no_pmu_register_is_touched() {
    let bare_metal = |leaf: &mut pmu_core::Cpuid| leaf.ecx &= !(1 << 31);
    for (machine, why) in [
        (machine("no-pmu"), NoPmu::HiddenByHypervisor),
        (machine("qemu-tcg"), NoPmu::NotIntelGuest),
        (machine("qemu-tcg").with_cpuid(1, 0, bare_metal), NoPmu::NotIntel),
        (machine("no-pmu").with_cpuid(1, 0, bare_metal), NoPmu::TooOld),
        (machine("skylake").with_misc_enable(0x9), NoPmu::DisabledByFirmware),
        (machine("skylake").with_misc_enable(0x40_0089), NoPmu::CpuidLimitedByFirmware),
        (machine("skylake").with_counter_width(0), NoPmu::Inconsistent),
    ] {
        let (error, cpu) = start(machine);
        assert_eq!(error, Some(Error::NoPmu(why)));
        assert_eq!(cpu.truth().pmu_accesses, 0, "{why:?}");
    }
}

#[test]
fn a_leaf_above_the_highest_is_not_believed() {
    // Asked for leaf 0xA, this processor repeats leaf 6, which looks like a PMU of version 3.
    let old = machine("haswell")
        .with_cpuid(0, 0, |leaf| leaf.eax = 6)
        .with_cpuid(6, 0, |leaf| leaf.eax = 0x0730_0403);
    assert_eq!(old.cpuid(0xA, 0).eax, 0x0730_0403);
    assert_eq!(start(old).0, Some(Error::NoPmu(NoPmu::TooOld)));
}

#[test]
fn a_pmu_that_cpuid_promises_and_that_faults_is_an_error() {
    let (error, _) = start(machine("skylake").with_lying_msr(0x186, MsrLie::Faults));
    assert_eq!(error, Some(Error::NoPmu(NoPmu::Inconsistent)));
}

#[test]
fn every_version_and_every_preset_counts_and_samples_without_a_fault() {
    for machine in (1..=6).map(with_version).chain(WORKING_PRESETS.map(machine)) {
        let is_guest = machine.cpuid(1, 0).ecx >> 31 == 1;
        let rig = Rig::on(machine);
        counts_on_all_counters(&rig);
        assert!(is_guest || rig.cpu.truth().faults == 0);
    }
}

#[test]
fn capabilities_are_not_read_without_pdcm() {
    let rig = Rig::on(machine("skylake").with_cpuid(1, 0, |leaf| leaf.ecx &= !(1 << 15)));
    assert!(!rig.pmu.capabilities().unwrap().full_width_writes);
    counts_on_all_counters(&rig);
    assert_eq!(rig.cpu.truth().faults, 0);
}

#[test]
fn events_are_missing_if_flagged_or_past_the_end_of_the_list() {
    let rig = Rig::on(
        machine("skylake").with_cpuid(0xA, 0, |leaf| (leaf.eax, leaf.ebx) = (0x0530_0404, 1 << 3)),
    );
    assert_eq!(rig.refusal(Event::CACHE_REFERENCES), Refusal::NotOnThisCore);
    assert_eq!(rig.refusal(Event::BRANCHES), Refusal::NotOnThisCore);
    rig.open(Event::CACHE_MISSES);
}

#[test]
fn unreported_fixed_counters_are_assumed_only_on_the_early_parts_and_on_bare_metal() {
    let early_core_2 =
        with_version(2)
            .with_cpuid(1, 0, |leaf| leaf.eax = 0x6F6)
            .with_cpuid(0xA, 0, |leaf| leaf.edx = 0);
    let guest = as_guest(early_core_2.clone());
    // A hypervisor may hide its bit.
    let later = machine("skylake").with_cpuid(0xA, 0, |leaf| leaf.edx = 0);
    for (machine, fixed) in [(early_core_2, 0b111), (guest, 0), (later, 0)] {
        let rig = Rig::on(machine);
        assert_eq!(rig.pmu.capabilities().unwrap().counters.fixed(), fixed);
        counts_on_all_counters(&rig);
    }
}

#[test]
fn counters_are_a_set_with_holes_that_each_core_reports_for_itself() {
    let small_core = machine("graniterapids")
        .with_cpuid(0x1A, 0, |leaf| leaf.eax = 0x2000_0003)
        .with_cpuid(0x23, 1, |leaf| (leaf.eax, leaf.ebx) = (0b1011_1101, 0x77));
    let rig = Rig::on(small_core);
    assert_eq!(rig.pmu.capabilities().unwrap().counters, CounterSet::new(0b1011_1101, 0x77));
    counts_on_all_counters(&rig);
}

#[test]
fn alder_lakes_big_core_gets_the_counters_that_it_does_not_report() {
    let counters = |machine| Rig::on(machine).pmu.capabilities().unwrap().counters;
    assert_eq!(counters(machine("alderlake-p")), CounterSet::new(0xFF, 0xF));
    assert_eq!(counters(machine("alderlake-e")), CounterSet::new(0x3F, 0x7));
    let guest = as_guest(machine("alderlake-p"));
    assert_eq!(counters(guest), CounterSet::new(0x3F, 0x7));
}

#[test]
fn a_server_of_small_cores_is_known_by_its_model_where_the_core_type_is_hidden() {
    for (signature, design) in [(0xA_06F3, Microarch::Crestmont), (0xD_06D1, Microarch::Darkmont)] {
        let guest = machine("alderlake-e")
            .with_cpuid(1, 0, |leaf| (leaf.eax, leaf.ecx) = (signature, leaf.ecx | 1 << 31))
            .with_cpuid(0x1A, 0, |leaf| leaf.eax = 0);
        let cpuid = Enumeration::read(&|leaf, subleaf| guest.cpuid(leaf, subleaf));
        assert_eq!(Microarch::of(&cpuid), design);
    }
}

#[test]
fn a_hybrid_model_with_no_core_type_has_big_cores_unless_a_hypervisor_hides_that() {
    let design = |signature, core, is_guest: bool| {
        let machine = machine("alderlake-p")
            .with_cpuid(1, 0, |leaf| {
                (leaf.eax, leaf.ecx) = (signature, leaf.ecx | u32::from(is_guest) << 31)
            })
            .with_cpuid(0x1A, 0, |leaf| leaf.eax = core);
        Microarch::of(&Enumeration::read(&|leaf, subleaf| machine.cpuid(leaf, subleaf)))
    };
    let (alder_lake, bartlett_lake, small) = (0x90675, 0xD0670, 0x2000_0001);
    assert_eq!(design(alder_lake, 0, false), Microarch::GoldenCove);
    assert_eq!(design(alder_lake, 0, true), Microarch::Unknown);
    assert_eq!(design(alder_lake, small, false), Microarch::Gracemont);
    // This one has no small cores.
    assert_eq!(design(bartlett_lake, 0, true), Microarch::GoldenCove);
}

#[test]
fn an_event_whose_only_counter_failed_the_self_test_is_refused() {
    let rig = Rig::on(machine("haswell").with_dead_counter(2));
    assert!(rig.pmu.self_test().is_err());
    // L1D_PEND_MISS.PENDING is for counter 2 alone.
    assert_eq!(rig.refusal(Event::raw(0x0148)), Refusal::FailedSelfTest);
}

#[test]
fn a_guest_tries_what_only_the_model_promises() {
    let off_core = |response| Event::raw(0x01B7).config1(response);
    for lie in [MsrLie::Faults, MsrLie::ReadsZero] {
        let rig = Rig::on(
            machine("skylake")
                .with_boot_write(0x1A7, 0x40)
                .with_lying_msr(0x1A6, lie)
                .with_lying_msr(0x10F, lie),
        );
        assert_eq!(rig.msr(0x1A7), 0x40, "the probe did not put the register back");
        assert_eq!(rig.pmu.capabilities().unwrap().usable_counters().general(), 0b111);
        rig.open(off_core(1));
        assert_eq!(rig.msr(0x1A7), 1);
        assert!(matches!(rig.pmu.open(off_core(2)), Err(Error::Conflict(_))));
    }
    assert_eq!(Rig::new("kvm-v2").refusal(off_core(1)), Refusal::NoExtraRegister);
}

#[test]
fn firmwares_counters_go_on_counting_undisturbed() {
    let rig = Rig::new("firmware-owned");
    assert_eq!(rig.pmu.capabilities().unwrap().held_by_firmware, CounterSet::new(0b1, 0b10));
    let cycles = rig.open(Event::CYCLES.period(100));
    rig.user(500);
    assert_eq!(rig.pmu.close(cycles).unwrap().count.exact(), Some(500));
    counts_on_all_counters(&rig);
    assert_eq!((rig.msr(0xC1), rig.msr(0x30A)), (3000, 3000));
}

#[test]
fn with_every_counter_held_there_is_no_pmu() {
    let all_held =
        (0..4).fold(with_version(1), |machine, n| machine.with_boot_write(0x186 + n, 0x43_003C));
    assert_eq!(start(all_held).0, Some(Error::NoPmu(NoPmu::AllCountersHeld)));
}

#[test]
fn what_an_earlier_kernel_left_behind_is_put_into_a_known_state() {
    let dirty = machine("skylake").with_dirty_boot();
    assert_eq!(
        Rig::on(dirty.clone()).pmu.capabilities().unwrap().held_by_firmware,
        CounterSet::new(1, 1)
    );

    let rig = Rig::with(dirty, Rig::options().reclaim_counters(true));
    let [select, fixed_control, status, control, pebs] =
        [0x186, 0x38D, 0x38E, 0x38F, 0x3F1].map(|address| rig.msr(address));
    assert_eq!([select, fixed_control, status, control, pebs], [0; 5]);
    assert_eq!(rig.msr(0x1D9), 1 << 14 | 1, "freeze-on-PMI goes, and the LBR is not the driver's");
    counts_on_all_counters(&rig);
}

#[test]
fn user_code_cannot_read_what_an_earlier_kernel_counted() {
    let cpu = Simulator::new(machine("skylake"));
    [0xC3, 0x30A].into_iter().for_each(|address| cpu.write_msr(address, 77).unwrap());
    let pmu = Driver::new();
    pmu.init(cpu.clone(), Options::new()).unwrap();
    pmu.allow_user_rdpmc(true).unwrap();
    assert_eq!([2, 1 << 30 | 1].map(|index| cpu.read_pmc(index, Ring::User)), [Ok(0); 2]);
}

#[test]
fn without_their_fixed_counter_slots_are_counted_on_another() {
    let three_fixed = |leaf: &mut pmu_core::Cpuid| (leaf.ecx, leaf.edx) = (7, leaf.edx & !31 | 3);
    let rig = Rig::on(machine("icelake").with_cpuid(0xA, 0, three_fixed));
    rig.open(Event::SLOTS);
    assert_eq!(rig.msr(0x186) & 0xFFFF, 0x01A4);
}

#[test]
fn the_driver_starts_once_and_not_on_an_exceptions_vector() {
    let (pmu, cpu) = (Driver::new(), Simulator::new(machine("skylake")));
    assert_eq!(pmu.open(Event::CYCLES), Err(Error::NotInitialised));
    assert_eq!(
        pmu.init(cpu.clone(), Options::new().pmi(Pmi::Vector(31))).err(),
        Some(Error::ReservedVector(31))
    );
    assert!(pmu.init(cpu.clone(), Options::new()).is_ok());
    assert_eq!(pmu.init(cpu, Options::new()).err(), Some(Error::AlreadyInitialised));
}

#[test]
fn a_disabled_apic_is_an_error_if_the_pmi_is_wanted() {
    let machine = machine("skylake").with_disabled_apic();
    assert_eq!(start(machine.clone()).0, Some(Error::ApicDisabled));
    Rig::with(machine, Options::new()).open(Event::CYCLES);
}

#[test]
fn firmwares_limit_on_cpuid_matters_only_if_it_hides_the_pmus_leaf() {
    for (highest, error) in [(9, Some(Error::NoPmu(NoPmu::CpuidLimitedByFirmware))), (0xA, None)] {
        let limited = machine("nehalem").with_misc_enable(0x40_0089);
        assert_eq!(start(limited.with_cpuid(0, 0, |leaf| leaf.eax = highest)).0, error);
    }
}
