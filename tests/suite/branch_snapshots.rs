//! LBR snapshots, with no PMI.

use crate::branch_sampling::{FORMATS, jump, sources};
use pmu_core::{BranchFilter as Filter, Event, Hardware, Options, Ring};
use pmu_sim::{Hostility, Moment, Surprise};
use pmu_tests::{Rig, machine, with_lbr_format};
use std::sync::{Arc, Mutex};

fn snapshot(rig: &Rig) -> Vec<u64> {
    sources(rig.pmu.snapshot_branches().unwrap().entries())
}

/// The registers that say whether and how the LBR records.
fn controls(rig: &Rig) -> [Option<u64>; 3] {
    [0x1D9, 0x1C8, 0x14CE].map(|msr| rig.cpu.read_msr(msr).ok())
}

#[test]
fn a_snapshot_needs_no_interrupt_and_leaves_recording_as_it_found_it() {
    for format in FORMATS {
        let rig = Rig::with(with_lbr_format(format).with_boot_write(0x1D9, 2), Options::new());
        assert!(rig.pmu.snapshot_branches().is_none());
        rig.pmu.record_branches(Some(Filter::ANY)).unwrap();
        let before = controls(&rig);
        jump(&rig, Ring::Kernel, [0x1000, 0x2000]);
        assert_eq!((snapshot(&rig), controls(&rig)), (vec![0x2000, 0x1000], before), "{format:?}");
        jump(&rig, Ring::Kernel, [0x3000]);
        assert_eq!(snapshot(&rig), [0x3000, 0x2000, 0x1000], "{format:?}");
        rig.pmu.record_branches(None).unwrap();
        assert_eq!(rig.accesses(|| assert!(rig.pmu.snapshot_branches().is_none())), 0);
    }
}

#[test]
fn the_reading_of_a_snapshot_adds_nothing_to_it() {
    let rig = Rig::new("skylake");
    rig.pmu.record_branches(Some(Filter::ANY)).unwrap();
    jump(&rig, Ring::Kernel, (1..=40).map(|n| n << 12));
    // This simulator takes a branch before each access, also before the two that stop it.
    rig.cpu.set_hostility(Hostility::default().access_branches(1));
    assert_eq!(snapshot(&rig)[2..], (11..=40).rev().map(|n| n << 12).collect::<Vec<_>>());
}

#[test]
fn a_pmi_at_any_access_of_a_snapshot_spoils_neither_that_nor_the_sample() {
    for preset in ["haswell", "skylake", "sapphirerapids"] {
        for accesses in 0..110 {
            let rig = Rig::new(preset).skid(u32::MAX);
            let depth = u64::from(rig.pmu.enable_lbr().unwrap().depth);
            rig.pmu.record_branches(Some(Filter::ANY)).unwrap();
            rig.open(Event::BRANCHES.period(100).with_branches(Filter::ANY));
            let before = controls(&rig);
            jump(&rig, Ring::User, (1..=100).map(|n| n << 12));
            let expected: Vec<_> = (0..depth).map(|age| (100 - age) << 12).collect();

            rig.cpu.surprise(Surprise::PmiArrives, Moment::AfterAccesses(accesses));
            assert_eq!(snapshot(&rig), expected, "{preset}, after {accesses}");
            rig.cpu.surprise(Surprise::PmiArrives, Moment::AfterInstructions(0));
            rig.user(1);
            let (_, details) = rig.detailed().pop().unwrap();
            assert_eq!(sources(&details.branches().collect::<Vec<_>>()), expected);
            assert_eq!(controls(&rig), before, "{preset}, after {accesses}");
            jump(&rig, Ring::User, [0x7_0000]);
            assert!(snapshot(&rig)[..3].contains(&0x7_0000), "{preset}, after {accesses}");
        }
    }
}

#[test]
fn a_snapshot_can_be_taken_inside_the_driver_and_inside_another() {
    let rig = Rig::on(machine("haswell"));
    rig.pmu.record_branches(Some(Filter::ANY)).unwrap();
    let (pmu, taken) = (Arc::downgrade(&rig.pmu), Arc::new(Mutex::new(Vec::new())));
    let log = taken.clone();
    let callback = Box::leak(Box::new(move |_: &_| {
        let snapshot = pmu.upgrade().unwrap().snapshot_branches().unwrap();
        log.lock().unwrap().push(sources(snapshot.entries()));
    }));
    rig.open(Event::BRANCHES.period(40).on_overflow(callback));
    rig.cpu.set_hostility(Hostility::default().skid(u32::MAX..=u32::MAX));
    jump(&rig, Ring::User, (1..=40).map(|n| n << 12));
    rig.cpu.surprise(Surprise::PmiArrives, Moment::AfterAccesses(10));
    let outer = snapshot(&rig);
    assert_eq!((outer[0], &*taken.lock().unwrap()), (40 << 12, &vec![outer]));
    assert_eq!((rig.msr(0x1D9) & 1, rig.cpu.read_lvt()), (1, 0x400));
}

#[test]
fn recording_goes_on_after_a_debug_exception_has_stopped_it() {
    for (preset, control) in [("skylake", 0x1D9), ("sapphirerapids", 0x14CE)] {
        let rig = Rig::new(preset);
        assert_eq!(rig.accesses(|| rig.pmu.after_debug_exception()), 0);
        rig.pmu.record_branches(Some(Filter::ANY)).unwrap();
        rig.cpu.write_msr(control, rig.msr(control) & !1).unwrap();
        jump(&rig, Ring::Kernel, [0x1000]);
        rig.pmu.after_debug_exception();
        jump(&rig, Ring::Kernel, [0x2000]);
        assert_eq!(snapshot(&rig), [0x2000]);
    }
}

#[test]
fn an_abort_that_haswell_records_twice_is_shown_once() {
    let with_tsx = |preset| pmu_tests::machine(preset).with_cpuid(7, 0, |leaf| leaf.ebx |= 1 << 11);
    for preset in ["haswell", "skylake"] {
        let rig = Rig::on(with_tsx(preset));
        rig.pmu.record_branches(Some(pmu_core::BranchFilter::ANY)).unwrap();
        rig.branches(1);
        for from in [0x1000, 0x2000] {
            rig.cpu.abort_transaction(from, 0x3000, Ring::User);
        }
        rig.branches(1);
        let snapshot = rig.pmu.snapshot_branches().unwrap();
        let aborts = snapshot.entries().iter().map(|it| it.is_abort.then_some(it.from));
        assert_eq!(Vec::from_iter(aborts), [None, Some(0x2000), Some(0x1000), None], "{preset}");
    }
}
