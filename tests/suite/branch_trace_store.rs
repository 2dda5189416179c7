use pmu_core::{
    BranchFilter, Error, Event, NoBts, Options, Pmi, Pmu, Precision, Ring, TraceConfig, TraceMode,
};
use pmu_sim::{Branch, Hostility, Instruction, Simulator};
use pmu_tests::{Rig, machine};
use std::ops::Range;
use std::sync::{Arc, Mutex};

const KERNEL: u64 = Simulator::KERNEL_IP;

fn jumps(cpu: &Simulator, numbers: Range<u64>) {
    numbers.for_each(|n| {
        cpu.execute(Instruction::at(n << 4, Ring::User).branch(Branch::Jump, (n + 1) << 4))
    });
}

fn drained(rig: &Rig) -> (Vec<u64>, bool) {
    let mut sources = Vec::new();
    let found = rig.pmu.drain_bts(|entry| sources.push(entry.from >> 4)).unwrap();
    assert_eq!(found.records, sources.len());
    (sources, found.has_lost)
}

#[test]
fn a_handler_that_drains_it_gets_every_branch_through_a_small_buffer() {
    for preset in ["nehalem", "haswell", "skylake", "goldmont", "sapphirerapids", "pantherlake-p"] {
        let (cpu, pmu) = (Simulator::new(machine(preset)), Arc::new(Pmu::<_>::new()));
        let path = Arc::new(Mutex::new(Vec::new()));
        let drain = {
            let path = path.clone();
            move |pmu: &Pmu<Simulator>| {
                assert!(
                    !pmu.drain_bts(|it| path.lock().unwrap().push(it.from >> 4)).unwrap().has_lost
                )
            }
        };
        let in_handler = drain.clone();
        cpu.connect(&pmu, move |pmu, interrupt| {
            assert!(pmu.handle_pmi(interrupt.state).is_ours());
            in_handler(pmu);
        });
        pmu.init(cpu.clone(), Options::new().pmi(Pmi::Nmi)).unwrap();
        cpu.set_hostility(Hostility::default().skid(0..=20));
        pmu.start_bts(cpu.pin(4096), BranchFilter::USER).unwrap();
        jumps(&cpu, 1..5000);
        drain(&pmu);
        // The return from each handler is a record too, with no source.
        let path = Vec::from_iter(path.lock().unwrap().iter().copied().filter(|&from| from != 0));
        assert!(path.into_iter().eq(1..5000) && cpu.take_warnings().is_empty(), "{preset}");
    }
}

#[test]
fn a_buffer_that_nobody_drains_keeps_the_oldest_says_so_and_interrupts_once() {
    let rig = Rig::new("haswell");
    rig.pmu.start_bts(rig.cpu.pin(4096), BranchFilter::USER).unwrap();
    jumps(&rig.cpu, 1..1000);
    let (sources, has_lost) = drained(&rig);
    assert!(has_lost && sources.len() == 149 && sources[..100].iter().copied().eq(1..101));
    assert_eq!(rig.interrupts().len(), 1);
    assert_eq!(rig.accesses(|| assert_eq!(drained(&rig), (vec![], false))), 0);
    jumps(&rig.cpu, 7..9);
    assert_eq!(drained(&rig), (vec![7, 8], false));
}

#[test]
fn a_user_only_store_gives_no_kernel_address_even_where_the_processor_leaks_one() {
    for has_filter in [true, false] {
        let rig = Rig::on(
            machine("haswell").with_cpuid(1, 0, |leaf| leaf.ecx &= !(u32::from(!has_filter) << 4)),
        );
        rig.cpu.set_hostility(Hostility::default().bts_leaks());
        rig.pmu.start_bts(rig.cpu.pin(4096), BranchFilter::USER).unwrap();
        rig.cpu.execute(
            Instruction::at(0x10, Ring::User).branch(Branch::Far, KERNEL).entering(Ring::Kernel),
        );
        rig.cpu.execute(Instruction::at(KERNEL, Ring::Kernel).branch(Branch::Jump, KERNEL + 16));
        rig.cpu.execute(Instruction::at(KERNEL + 16, Ring::Kernel).iret(0x20, Ring::User));
        let mut path = Vec::new();
        rig.pmu.drain_bts(|it| path.push((it.from, it.to))).unwrap();
        assert_eq!(path, [(0x10, 0), (0, 0x20)]);
    }
}

#[test]
fn it_goes_on_beside_pebs_and_through_a_sleep_and_stands_still_in_a_guest() {
    for preset in ["skylake", "sapphirerapids", "pantherlake-p"] {
        let rig = Rig::new(preset);
        rig.pmu.start_bts(rig.cpu.pin(64 << 10), BranchFilter::USER).unwrap();
        jumps(&rig.cpu, 1..100);
        rig.enable_pebs(64 << 10);
        let id = rig.open(Event::BRANCHES.user_only().period(130).precise(Precision::Record));
        jumps(&rig.cpu, 100..400);
        rig.pmu.suspend().unwrap();
        rig.cpu.power_cycle();
        rig.pmu.resume().unwrap();
        jumps(&rig.cpu, 400..500);
        let mut vpmu =
            pmu_core::Vpmu::new(rig.pmu.guest_policy(pmu_core::vpmu::Mode::Emulated).unwrap());
        _ = vpmu.enter(&rig.pmu).unwrap();
        assert_eq!(rig.msr(0x1D9) & 0xC0, 0);
        vpmu.exit(&rig.pmu).unwrap();
        jumps(&rig.cpu, 500..600);
        assert_eq!(rig.pmu.close(id).unwrap().samples.kept, 3, "{preset}");
        rig.pmu.disable_pebs().unwrap();
        jumps(&rig.cpu, 600..700);
        assert_eq!(drained(&rig), (Vec::from_iter(1..700), false), "{preset}");
        assert!(rig.pmu.shut_down().unwrap().bts_memory.is_some());
        assert_eq!((rig.msr(0x1D9), rig.msr(0x600)), (0, 0));
    }
}

#[test]
fn on_core_2_it_takes_turns_with_the_lbr_and_everywhere_with_intel_pt() {
    let rig = Rig::on(pmu_tests::with_lbr_format(Some(1)));
    let start =
        |rig: &Rig| rig.pmu.start_bts(rig.cpu.pin(4096), BranchFilter::USER).map_err(|it| it.error);
    let record = |filter| rig.pmu.record_branches(filter);
    record(Some(BranchFilter::ANY)).unwrap();
    assert_eq!(start(&rig), Err(Error::NoBts(NoBts::BesideLbr)));
    record(None).unwrap();
    start(&rig).unwrap();
    assert!(matches!(record(Some(BranchFilter::ANY)), Err(Error::BranchesRefused(_))));
    rig.pmu.stop_bts().unwrap();
    jumps(&rig.cpu, 1..10);
    assert_eq!(rig.cpu.truth().stored_branches, 0);
    record(Some(BranchFilter::ANY)).unwrap();

    let rig = Rig::new("skylake");
    let trace = rig.pmu.new_trace(TraceConfig::new(TraceMode::Ring), rig.cpu.pin(64 << 10));
    rig.pmu.start_trace(trace.unwrap()).unwrap();
    assert_eq!(start(&rig), Err(Error::NoBts(NoBts::BesideTrace)));
}

#[test]
fn it_is_refused_where_it_cannot_run_and_an_inherited_one_is_stopped() {
    let start = |rig: &Rig, bytes, rings| {
        rig.pmu.start_bts(rig.cpu.pin(bytes), rings).map_err(|it| it.error)
    };
    assert_eq!(
        start(&Rig::new("kvm-v2"), 4096, BranchFilter::USER),
        Err(Error::NoBts(NoBts::NotOffered))
    );
    let rig = Rig::new("skylake");
    assert_eq!(
        start(&rig, 1024, BranchFilter::USER),
        Err(Error::NoBts(NoBts::MemoryTooSmall(4096)))
    );
    assert_eq!(start(&rig, 4096, BranchFilter::ANY), Err(Error::NoBts(NoBts::BadFilter)));
    assert_eq!(rig.pmu.stop_bts().unwrap_err(), Error::NoBts(NoBts::NotOn));
    start(&rig, 4096, BranchFilter::USER).unwrap();
    assert_eq!(start(&rig, 4096, BranchFilter::USER), Err(Error::NoBts(NoBts::AlreadyOn)));
    let trace =
        rig.pmu.new_trace(TraceConfig::new(TraceMode::Ring), rig.cpu.pin(64 << 10)).unwrap();
    assert_eq!(rig.pmu.start_trace(trace).unwrap_err().error, Error::NoBts(NoBts::BesideTrace));

    Pmu::<_>::new().init(rig.cpu.clone(), Options::new()).unwrap();
    jumps(&rig.cpu, 1..10);
    assert_eq!(rig.cpu.truth().stored_branches, 0);
}

#[test]
fn it_gives_the_branches_of_its_rings_whether_or_not_the_processor_filters_them() {
    let (user, kernel) = (BranchFilter::USER, BranchFilter::KERNEL);
    for (rings, off, expected) in [
        (user, 1 << 9, &[1][..]),
        (kernel, 1 << 10, &[KERNEL >> 4]),
        (user | kernel, 0, &[1, KERNEL >> 4]),
    ] {
        for (hidden, off) in [(0, off), (1 << 4, 0)] {
            let rig = Rig::on(machine("haswell").with_cpuid(1, 0, |leaf| leaf.ecx &= !hidden));
            rig.pmu.start_bts(rig.cpu.pin(4096), rings).unwrap();
            jumps(&rig.cpu, 1..2);
            rig.cpu.execute(Instruction::at(KERNEL, Ring::Kernel).branch(Branch::Jump, KERNEL));
            assert_eq!((&drained(&rig).0[..], rig.msr(0x1D9) & 0x7C0), (expected, 0x1C0 | off));
        }
    }
    // A unikernel has ring 0 at low addresses.
    let rig = Rig::new("haswell");
    rig.pmu.start_bts(rig.cpu.pin(4096), kernel).unwrap();
    rig.cpu.execute(Instruction::at(0x10, Ring::Kernel).branch(Branch::Jump, 0x10));
    assert_eq!(drained(&rig).0, [1]);
}

#[test]
fn it_interrupts_when_three_quarters_of_its_149_records_are_written_if_there_is_a_pmi() {
    for (pmi, expected) in [(Pmi::Nmi, &[pmu_core::Handled::Served(1)][..]), (Pmi::None, &[])] {
        let rig = Rig::with(machine("haswell"), Options::new().pmi(pmi));
        rig.pmu.start_bts(rig.cpu.pin(4096), BranchFilter::USER).unwrap();
        rig.branches(111);
        assert_eq!(rig.answers(), []);
        rig.branches(1);
        assert_eq!((&rig.answers()[..], rig.cpu.truth().dropped_pmis), (expected, 0));
    }
}

#[test]
fn it_needs_every_one_of_its_bits_and_registers() {
    for machine in [
        machine("haswell").with_cpuid(1, 0, |leaf| leaf.ecx &= !(1 << 2)),
        machine("haswell").with_misc_enable(0x889),
        machine("haswell").with_lying_msr(0x600, pmu_sim::MsrLie::Faults),
        machine("haswell").with_lying_msr(0x1D9, pmu_sim::MsrLie::ReadsZero),
    ] {
        let rig = Rig::on(machine);
        let refused = rig.pmu.start_bts(rig.cpu.pin(4096), BranchFilter::USER).unwrap_err();
        assert_eq!(refused, Error::NoBts(NoBts::NotOffered));
        assert_eq!(rig.pmu.stop_bts().unwrap_err(), Error::NoBts(NoBts::NotOn));
    }
}
