//! The manual's table of processors, against what the driver does with real ones' CPUID.

use pmu_core::vpmu::Mode;
use pmu_core::{Enumeration, Microarch, TopDown, TraceConfig, TraceMode};
use pmu_sim::Machine;
use pmu_tests::{Rig, shared, workspace};
use std::collections::BTreeMap;

/// In the order of the table's columns.
fn offers(machine: &Machine) -> [bool; 7] {
    let on_fresh = |test: &dyn Fn(&Rig) -> bool| {
        test(&Rig::with(machine.clone(), Rig::options().multiplex(true)))
    };
    let trace = TraceConfig::new(TraceMode::Ring);
    [
        on_fresh(&|rig| rig.pmu.self_test().is_ok()),
        on_fresh(&|rig| rig.pmu.request_freeze(true).is_ok()),
        on_fresh(&|rig| TopDown::open(&*rig.pmu, |event| event).is_ok()),
        on_fresh(&|rig| rig.pmu.enable_pebs(rig.cpu.pin(1 << 16)).is_ok()),
        on_fresh(&|rig| rig.pmu.enable_lbr().is_ok()),
        on_fresh(&|rig| rig.pmu.new_trace(trace, rig.cpu.pin(1 << 16)).is_ok()),
        on_fresh(&|rig| rig.pmu.guest_policy(Mode::Emulated).is_ok()),
    ]
}

#[test]
#[ignore = "needs ../shared/cpus"]
fn the_table_has_each_design_with_its_dumps_and_what_they_offer() {
    let mut found = BTreeMap::<String, (u32, [bool; 7])>::new();
    for row in std::fs::read_to_string(shared("cpus/expected.tsv")).unwrap().lines().skip(1) {
        let path = shared(&format!("cpus/{}", row.split('\t').next().unwrap()));
        let machine =
            Machine::from_dump(&std::fs::read_to_string(path).unwrap()).unwrap().remove(0);
        let design =
            Microarch::of(&Enumeration::read(&|leaf, subleaf| machine.cpuid(leaf, subleaf)));
        if design != Microarch::Unknown && machine.cpuid(0xA, 0).eax != 0 {
            let (dumps, offered) = found.entry(format!("{design:?}")).or_default();
            *dumps += 1;
            offered.iter_mut().zip(offers(&machine)).for_each(|(any, this)| *any |= this);
        }
    }

    let page = std::fs::read_to_string(workspace().join("docs/processors.md")).unwrap();
    let rows = page.lines().map(|line| Vec::from_iter(line.split('|').map(str::trim)));
    let stated = BTreeMap::from_iter(rows.filter(|cells| cells.len() == 13).filter_map(|cells| {
        let offered = std::array::from_fn(|column| !cells[5 + column].is_empty());
        Some((cells[1].replace(' ', ""), (cells[3].parse().ok()?, offered)))
    }));
    assert_eq!(stated, found);
}
