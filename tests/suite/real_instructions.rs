//! `pmu-bare`'s real instructions, trapped and answered by the simulator.

use pmu_bare::{Apic, Processor};
use pmu_core::{BranchFilter, Error, Event, NoFreeze, NoPmu, Options, Pmi, Pmu, Ring};
use pmu_sim::{Hostility, Simulator};
use pmu_tests::{WORKING_PRESETS, machine};
use std::arch::asm;
use std::sync::Arc;

type Driver = Pmu<Processor, 4, 64>;

fn with_driver<R>(
    cpu: &Simulator,
    apic: Apic,
    pmi: Pmi,
    test: impl FnOnce(&Driver) -> R,
) -> Result<R, Error> {
    let pmu = Arc::new(Driver::new());
    cpu.connect(&pmu, |pmu, interrupt| _ = pmu.handle_pmi(interrupt.state));
    let result = pmu_host::trap(cpu, pmu_bare::recover, || {
        // SAFETY: `trap` answers the instructions, and the simulator delivers the interrupts.
        pmu.init(unsafe { Processor::new(apic) }, Options::new().pmi(pmi))?;
        Ok(test(&pmu))
    });
    assert_eq!(cpu.take_warnings(), []);
    result.unwrap()
}

/// Two instructions for each turn. Returns the loop's address.
#[inline(always)]
fn spin(turns: u64) -> u64 {
    let start;
    // SAFETY: it changes only its own registers.
    unsafe {
        asm!("lea {start}, [rip + 2f]", "2: dec {turns}", "jnz 2b", start = out(reg) start, turns = inout(reg) turns => _)
    };
    start
}

#[test]
fn the_driver_samples_real_code_through_either_kind_of_apic() {
    for preset in WORKING_PRESETS {
        for (x2apic, pmi) in [(true, Pmi::Nmi), (false, Pmi::Nmi), (false, Pmi::Vector(0xF0))] {
            let cpu = Simulator::new(machine(preset));
            cpu.set_hostility(Hostility::seeded(3).skid(0..=9));
            let apic = if x2apic { Apic::X2Apic } else { Apic::XApic(pmu_host::xapic_page(&cpu)) };
            let (start, totals, samples) = with_driver(&cpu, apic, pmi, |pmu| {
                let id = pmu.open(Event::INSTRUCTIONS.user_only().period(101)).unwrap();
                let start = pmu_host::step(&cpu, Ring::User, || spin(1000));
                (start, pmu.close(id).unwrap(), pmu.drain().collect::<Vec<_>>())
            })
            .unwrap();
            assert_eq!(totals.count.exact(), Some(cpu.truth().user.instructions));
            let in_loop = samples
                .iter()
                .filter_map(|sample| sample.interrupted)
                .filter(|state| state.ip.wrapping_sub(start) < 5);
            assert!((19..=20).contains(&in_loop.count()), "{preset}: {samples:x?}");
        }
    }
}

#[test]
fn a_fault_that_the_driver_expects_is_recovered_from() {
    let cpu = Simulator::new(machine("kvm-v2"));
    let freeze = with_driver(&cpu, Apic::X2Apic, Pmi::Nmi, |pmu| pmu.request_freeze(true));
    assert_eq!(freeze, Ok(Err(Error::NoFreeze(NoFreeze::Rejected))));
    assert!(cpu.truth().faults >= 2, "both a read and a write should have faulted");

    let cpu = Simulator::new(machine("no-pmu"));
    assert_eq!(
        with_driver(&cpu, Apic::X2Apic, Pmi::Nmi, |_| ()),
        Err(Error::NoPmu(NoPmu::HiddenByHypervisor))
    );
}

#[test]
fn the_grant_of_rdpmc_reaches_cr4() {
    let cpu = Simulator::new(machine("skylake"));
    let allowed = with_driver(&cpu, Apic::X2Apic, Pmi::None, |pmu| {
        [true, false].map(|allowed| {
            pmu.allow_user_rdpmc(allowed).unwrap();
            cpu.read_pmc(0, Ring::User).is_ok()
        })
    });
    assert_eq!(allowed, Ok([true, false]));
}

#[test]
fn the_newest_entry_of_a_snapshot_is_the_callers_last_branch() {
    for preset in ["nehalem", "skylake", "sapphirerapids", "goldmont"] {
        let cpu = Simulator::new(machine(preset));
        let (target, snapshot) = with_driver(&cpu, Apic::X2Apic, Pmi::None, |pmu| {
            pmu.record_branches(Some(BranchFilter::ANY)).unwrap();
            pmu_host::step(&cpu, Ring::Kernel, || {
                let start = spin(50);
                (start, pmu.snapshot_branches().unwrap())
            })
        })
        .unwrap();
        let entries = snapshot.entries();
        assert!(entries.len() >= 16, "{preset}");
        assert!(entries.iter().all(|entry| entry.to == target), "{preset}: {entries:x?}");
    }
}
