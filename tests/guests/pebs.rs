//! A guest's own PEBS.

use crate::ept::*;
use crate::vm::*;
use pmu_core::vpmu::{Emulated, GuestFault, GuestPmi, Lack, Mode, Policy, VmxControls, VpmuError};
use pmu_core::{
    BranchFilter, CounterSet, Cpuid, Event, Hardware, Interrupted, Precision, Ring, Vpmu,
};
use pmu_sim::vmx::{Exit, Step};
use pmu_sim::{Branch, Hostility, Instruction, Moment, Simulator, Surprise};
use pmu_tests::{Rig, machine};

pub(crate) fn rigs() -> impl Iterator<Item = (&'static str, Rig, Mode)> {
    PRESETS.into_iter().flat_map(|preset| MODES.map(|mode| (preset, Rig::new(preset), mode)))
}

/// Each has its own address, and sets RBX to its number.
pub(crate) fn branch(number: u64) -> Instruction {
    let ip = GUEST_IP + 16 * number;
    Instruction::at(ip, Ring::User).setting(3, number).branch(Branch::Jump, ip + 16)
}

/// In a guest, a VM exit follows each.
pub(crate) fn run(kernel: &mut impl Kernel, numbers: std::ops::Range<u64>) {
    numbers.for_each(|number| kernel.repeat(branch(number), 1));
}

/// The number of the branch that each record is for.
fn causes(kernel: &mut impl Kernel) -> Vec<u64> {
    let ip = if kernel.is_architectural() { 2 } else { 1 };
    Vec::from_iter(kernel.records().iter().map(|words| (words[ip] - GUEST_IP) / 16))
}

#[test]
fn a_guest_gets_the_records_of_a_bare_processor_with_an_exit_after_every_event() {
    for (preset, rig, mode) in rigs() {
        fn scene(kernel: &mut impl Kernel) -> (Vec<Vec<u64>>, Vec<[u64; 2]>) {
            kernel.start_pebs(3 * 176, false);
            let seen = (0..600).map(|number| {
                kernel.repeat(branch(number), 1);
                [PMC0 + PRECISE, STATUS].map(|msr| kernel.read(msr))
            });
            let seen = Vec::from_iter(seen);
            (kernel.records(), seen)
        }
        let mut guest = EptVm::new(&rig, mode);
        guest.write(LVT, 0x400);
        assert!(scene(&mut guest) == scene(&mut Bare::new(preset)), "{preset}, {mode:?}");
        assert_eq!(
            (causes(&mut guest), &guest.vm.pmis[..]),
            (vec![130, 261, 392, 523], &[GuestPmi::Nmi][..])
        );
    }
}

#[test]
fn a_guests_cpuid_describes_architectural_pebs_within_what_the_processor_has() {
    for (preset, rig, mode) in rigs() {
        let vpmu = EptVm::new(&rig, mode).vm.vcpu.vpmu;
        let [real, told] = [None, Some(&vpmu)].map(|vpmu| {
            [1, 4, 5].map(|subleaf| {
                let real = rig.cpu.cpuid(0x23, subleaf);
                vpmu.map_or(real, |vpmu| vpmu.cpuid(0x23, subleaf, real))
            })
        });
        let [counters, groups, precise] = told;
        if !rig.pmu.capabilities().unwrap().cpuid.architectural_pebs {
            assert_eq!([groups, precise], [Cpuid::default(); 2], "{preset}");
            continue;
        }
        // Bit 29 is for the general registers, and bits 3 to 6 for the counters' values.
        assert_eq!(groups.ebx & (!real[1].ebx | 1 << 29 | 0x78), 1 << 29, "{preset}");
        let expected = Cpuid {
            eax: real[2].eax & counters.eax,
            ebx: real[2].ebx & counters.eax,
            ecx: real[2].ecx & counters.ebx,
            edx: real[2].edx & counters.ebx,
        };
        assert_eq!(precise, expected, "{preset}");
    }
}

#[test]
fn host_and_guests_each_get_only_their_own_records() {
    for (preset, rig, mode) in rigs() {
        rig.cpu.set_hostility(Hostility::default().late_records());
        rig.enable_pebs(64 << 10);
        let mut guests = [(); 3].map(|()| EptVm::new(&rig, mode));
        guests[..2].iter_mut().for_each(|guest| guest.start_pebs(0x2000, false));
        // The third only counts, on the same counter.
        guests[2].write(FULL_PMC0 + PRECISE, (1 << 48) - 50);
        guests[2].write(SELECT0 + PRECISE, BRANCHES);
        let id = rig.open(Event::BRANCHES.user_only().period(200).precise(Precision::Record));
        for first in (0..700).step_by(100) {
            guests.iter_mut().for_each(|guest| guest.repeat(branch(first), 100));
            rig.branches(100);
        }
        let samples = rig.detailed();
        assert!(samples.iter().map(|it| it.0.interrupted.unwrap().ip).eq([Simulator::USER_IP; 3]));
        assert_eq!((rig.raw(id), guests[2].read(PMC0 + PRECISE)), (700, 650), "{preset}");
        assert_eq!(
            (guests[0].records().len(), guests[1].records().len(), rig.cpu.truth().records),
            (5, 5, 13)
        );
    }
}

#[test]
fn a_counter_that_was_disarmed_for_somebody_else_records_one_event_late() {
    for (preset, rig, mode) in rigs() {
        let mut guest = EptVm::new(&rig, mode);
        guest.start_pebs(0x2000, false);
        run(&mut guest, 0..130);
        rig.pmu.close(rig.open(Event::BRANCHES)).unwrap();
        run(&mut guest, 130..300);
        assert_eq!(causes(&mut guest), [131, 262], "{preset}, {mode:?}");
    }
}

#[test]
fn an_overflow_on_an_emulated_instruction_still_leads_to_a_record() {
    for (preset, rig, mode) in rigs() {
        let mut guest = EptVm::new(&rig, mode);
        guest.start_pebs(0x2000, false);
        run(&mut guest, 0..129);
        guest
            .vm
            .vcpu
            .vpmu
            .count_emulated(&rig.pmu, Interrupted::at(GUEST_IP, Ring::User), Emulated::Jump)
            .unwrap();
        run(&mut guest, 130..300);
        assert_eq!(causes(&mut guest), [131, 262], "{preset}, {mode:?}");
    }
}

#[test]
fn a_guest_moves_by_bytes_in_the_middle_of_sampling() {
    for (preset, rig, mode) in rigs() {
        // The second move comes between an overflow and its record.
        for (at, expected) in [(200, [130, 261, 392]), (261, [130, 262, 393])] {
            let (mut guest, other) = (EptVm::new(&rig, mode), Rig::new(preset));
            guest.start_pebs(0x2000, false);
            run(&mut guest, 0..at);
            let mut moved = guest.moved_to(&other);
            run(&mut moved, at..400);
            assert_eq!(causes(&mut moved), expected, "{preset}, {mode:?}");
        }
    }
}

#[test]
fn a_record_has_none_of_the_hosts_branches_even_if_the_guests_lbr_is_off() {
    for (preset, rig, mode) in rigs() {
        let mut guest = EptVm::new(&rig, mode);
        rig.pmu.record_branches(Some(BranchFilter::ANY)).unwrap();
        rig.branches(40);
        // An interrupt in the host would have set the last event record.
        rig.cpu.write_msr(0x1DD, Simulator::USER_IP).unwrap();
        guest.start_pebs(0x2000, true);
        run(&mut guest, 0..131);
        let [record] = &guest.records()[..] else { panic!("{preset}") };
        assert!(record.len() > 96 && !record.contains(&Simulator::USER_IP), "{preset}");

        let without = guest.vm.vcpu.vpmu.policy().without_lbr();
        let (msr, bits) = if guest.is_architectural() { (CFG_C0, 3 << 40) } else { (DATA_CFG, 8) };
        assert_eq!(without.check_write(msr, bits), Err(GuestFault::Reserved(bits)));
    }
}

#[test]
fn no_guest_can_ask_for_the_values_of_counters_or_for_records_in_a_trace() {
    for (preset, rig, mode) in rigs() {
        let mut guest = EptVm::new(&rig, mode);
        let writes = [
            (DATA_CFG, 1 << 4),
            (PEBS_ENABLE, 1 << 61),
            (CFG_C0, 1 << 36),
            (DS_AREA, 1 << 62),
            (PEBS_BASE, 1 << 60),
        ];
        for (msr, value) in writes {
            assert!(guest.vm.faults(Step::Wrmsr(msr, value)), "{preset}, {msr:#x}");
        }
        assert!([4, 5, 15].contains(&(guest.read(0x345) >> 8 & 0xF)));
    }
}

/// The return from an SMI starts every counter that has a selector, if the host freezes them in SMM.
#[test]
fn an_smi_around_the_entry_does_not_make_a_guests_record_in_the_host() {
    for (_, rig, mode) in rigs() {
        let mut guest = EptVm::new(&rig, mode);
        let secret = rig.cpu.pin(8192);
        let smi_and_host_code = || {
            rig.cpu.surprise(Surprise::Smi(10), Moment::AfterInstructions(1));
            rig.kernel(5);
            rig.branches(1000);
        };
        let id = rig.open(Event::CYCLES);
        guest.start_pebs(0x2000, false);
        let (msr, address) = if guest.is_architectural() {
            (PEBS_BASE, secret.physical().0)
        } else {
            (DS_AREA, secret.linear())
        };
        guest.write(msr, address);
        guest.vm.user(1);
        smi_and_host_code();

        let vcpu = &mut guest.vm.vcpu;
        let entry = vcpu.vpmu.enter_with(&rig.pmu, vcpu.controls).unwrap();
        vcpu.apply(&entry);
        smi_and_host_code();
        rig.cpu.run_guest(&mut vcpu.vmcs, &mut vcpu.guest).unwrap();
        smi_and_host_code();
        vcpu.vpmu.exit(&rig.pmu).unwrap();
        rig.pmu.close(id).unwrap();
        let truth = rig.cpu.truth();
        assert_eq!((truth.smis, truth.records, truth.skipped_records), (3, 0, 0));
    }
}

#[test]
fn a_buffer_outside_the_guests_memory_is_an_ept_violation() {
    for (_, rig, mode) in rigs() {
        let (mut guest, secret) = (EptVm::new(&rig, mode), rig.cpu.pin(8192));
        guest.start_pebs(0x2000, false);
        let (msr, address) = if guest.is_architectural() {
            (PEBS_BASE, secret.physical().0)
        } else {
            (DS_AREA, secret.linear())
        };
        guest.write(msr, address);
        guest.vm.vcpu.guest.push(Step::Run(branch(0), 131));
        let exit = guest.vm.vcpu.run_once(&rig.cpu, &rig.pmu).unwrap();
        assert!(matches!(exit, Exit::EptViolation(at) if at & !0xFFF == address), "{exit:?}");
        assert_eq!(rig.cpu.truth().records, 0);
    }
}

#[test]
fn a_throttled_guests_precise_counters_stand_still_and_its_totals_say_so() {
    let rig = Rig::with(machine("pantherlake-p"), Rig::options().throttle(2, u64::MAX));
    let mut guest = EptVm::new(&rig, Mode::PassThrough);
    guest.start_pebs(16, false);
    guest.repeat(branch(0), 131 * 20);
    assert_eq!((rig.cpu.truth().pmis, guest.records().len()), (2, 2));
    assert_eq!(guest.vm.vcpu.vpmu.totals().unbacked, CounterSet::new(1 << PRECISE, 0));
}

#[test]
fn pebs_and_intel_pt_are_offered_only_where_they_are_safe() {
    let ice_lake_server = machine("icelake").with_cpuid(1, 0, |leaf| leaf.eax = 0x606A6);
    let nested = machine("graniterapids").with_cpuid(1, 0, |leaf| leaf.ecx |= 1 << 31);
    for (machine, expected) in [
        (machine("skylake"), (false, false)),
        (machine("icelake"), (false, true)),
        (machine("alderlake-p"), (false, true)),
        (ice_lake_server, (true, true)),
        (machine("pantherlake-e"), (true, true)),
        (nested, (false, false)),
        // Its ToPA tables have one entry.
        (machine("icelake").with_cpuid(0x14, 0, |leaf| leaf.ecx = 5), (false, false)),
    ] {
        let rig = Rig::on(machine);
        let policy = offer(&rig);
        assert_eq!((policy.has_pebs(), policy.has_trace()), expected);
    }

    let rig = Rig::new("pantherlake-p");
    let offers = |controls: VmxControls, secondary: u64, tertiary| {
        // SAFETY: no guest runs with them.
        let controls = unsafe { controls.with_ept(secondary << 32, tertiary) };
        let policy = rig.pmu.extended_guest_policy(Mode::Emulated, controls).unwrap();
        (policy.has_pebs(), policy.has_trace())
    };
    let all = VmxControls::ALL;
    assert_eq!(offers(all, !0, !0), (true, true));
    assert_eq!(offers(all, !2, !0), (false, false));
    assert_eq!(offers(all, !0, !(1 << 12)), (false, true));
    assert_eq!(offers(all.without_global_control(), !0, !0), (false, true));
    for bit in [19, 24] {
        assert_eq!(offers(all, !(1 << bit), !0), (true, false));
    }
    for (entry, exit) in [(1 << 17, 0), (1 << 18, 0), (0, 1 << 24), (0, 1 << 25)] {
        assert_eq!(offers(VmxControls::new(!entry, !exit), !0, !0), (true, false));
    }
}

#[test]
fn a_hypervisor_that_has_not_promised_ept_cannot_give_them_even_to_a_restored_guest() {
    for (_, rig, mode) in rigs() {
        let basic = rig.pmu.guest_policy(mode).unwrap();
        assert!(!basic.has_pebs() && !basic.has_trace() && basic.version() == 5);
        let all = *EptVm::new(&rig, mode).vm.vcpu.vpmu.policy();
        for policy in [all.without_pebs(), all.without_trace()] {
            let saved = Vpmu::new(policy).save(&rig.pmu).unwrap();
            let mut restored = Vpmu::restore(&rig.pmu, &saved).unwrap();
            assert_eq!(restored.enter(&rig.pmu).err(), Some(VpmuError::NeedsEpt));
        }
    }
}

#[test]
fn a_policy_keeps_them_in_its_bytes_and_two_machines_share_only_what_both_have() {
    let rigs = ["pantherlake-p", "pantherlake-e", "graniterapids"].map(Rig::new);
    let [big, small, server] = rigs.each_ref().map(offer);
    for policy in [big, small, server] {
        assert_eq!(Policy::from_bytes(&policy.to_bytes()), Ok(policy));
    }
    // Only the big core times its records, and only the small one has linear addresses in its trace.
    let both = big.common(&small).unwrap();
    assert_eq!((Ok(both), both.has_pebs(), both.has_trace()), (small.common(&big), false, false));
    let both = big.common(&server).unwrap();
    assert_eq!((both.has_pebs(), both.has_trace()), (false, true));
    assert_eq!((both.check(&rigs[0].pmu), both.check(&rigs[2].pmu)), (Ok(()), Ok(())));

    let hidden = Rig::on(machine("graniterapids").with_misc_enable(0x1089).with_cpuid(
        0x14,
        0,
        |leaf| leaf.ebx &= !0x10,
    ));
    assert_eq!(server.check(&hidden.pmu), Err(VpmuError::Lacks(Lack::Pebs)));
    assert_eq!(server.without_pebs().check(&hidden.pmu), Err(VpmuError::Lacks(Lack::Trace)));
}

/// The file is never made again. Its guest had started PEBS and a trace, and had run 130 branches.
#[test]
fn a_kept_guest_with_pebs_and_a_trace_is_read_whole() {
    let rig = Rig::new("pantherlake-p");
    let mut guest = EptVm::new(&rig, Mode::PassThrough);
    guest.start_trace();
    guest.vm.vcpu.vpmu =
        Vpmu::restore(&rig.pmu, include_bytes!("../fixtures/format-2/pantherlake.guest")).unwrap();
    run(&mut guest, 130..140);
    assert_eq!(causes(&mut guest), [131]);
    assert_eq!([TRACE_CTL, OUTPUT_BASE].map(|msr| guest.read(msr)), [0x250D, RAM + TOPA]);
    assert!(guest.stop_trace().len() > 130);
}

#[test]
fn entries_and_exits_cost_pebs_and_intel_pt_only_what_the_manual_says() {
    let mut costs = Vec::new();
    for preset in ["sapphirerapids", "pantherlake-p"] {
        for start in [None, Some(false), Some(true)] {
            let rig = Rig::new(preset);
            let mut guest = EptVm::new(&rig, Mode::PassThrough);
            match start {
                None => {}
                Some(false) => guest.start_pebs(0x2000, false),
                Some(true) => guest.start_trace(),
            }
            guest.vm.user(1);
            let vcpu = &mut guest.vm.vcpu;
            let entry = rig.accesses(|| vcpu.vpmu.enter_with(&rig.pmu, vcpu.controls).unwrap());
            let exit = rig.accesses(|| vcpu.vpmu.exit(&rig.pmu).unwrap());
            if start == Some(false) {
                guest.write(
                    if preset == "sapphirerapids" { PEBS_ENABLE } else { CFG_C0 + 4 * PRECISE },
                    0,
                );
                guest.vm.user(1);
                let vcpu = &mut guest.vm.vcpu;
                let plain_entry =
                    rig.accesses(|| vcpu.vpmu.enter_with(&rig.pmu, vcpu.controls).unwrap());
                let plain_exit = rig.accesses(|| vcpu.vpmu.exit(&rig.pmu).unwrap());
                costs.push([entry - plain_entry, exit - plain_exit]);
            } else {
                costs.push([entry, exit]);
            }
        }
    }
    assert_eq!(costs, [[0, 0], [0, 0], [0, 4], [0, 0], [0, 1], [0, 4]]);
}
