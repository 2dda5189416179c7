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
    // Single steps are slow, and the APIC does not depend on the PMU, so the presets take these in turn.
    let apics = [(true, Pmi::Nmi), (false, Pmi::Nmi), (false, Pmi::Vector(0xF0))];
    for (preset, (x2apic, pmi)) in WORKING_PRESETS.into_iter().zip(apics.into_iter().cycle()) {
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

#[test]
fn popf_turns_interrupts_on_again_and_pushf_shows_them_off() {
    const IF: u64 = 1 << 9;
    for is_stepped in [false, true] {
        let cpu = Simulator::new(machine("skylake"));
        let (flags, pmis) = with_driver(&cpu, Apic::X2Apic, Pmi::Vector(0xF0), |pmu| {
            pmu.open(Event::INSTRUCTIONS.user_only().period(100)).unwrap();
            let nest = || {
                let (inner, between): (u64, u64);
                // SAFETY: `trap` answers these, and the stack and the flags end as they began.
                unsafe {
                    asm!(
                        "pushfq", "cli", "pushfq", "mov {inner}, [rsp]", "cli", "popfq",
                        "pushfq", "pop {between}", "popfq",
                        inner = out(reg) inner, between = out(reg) between,
                    );
                }
                [inner & IF, between & IF]
            };
            let flags = if is_stepped { pmu_host::step(&cpu, Ring::Kernel, nest) } else { nest() };
            cpu.run(350, Ring::User);
            (flags, pmu.drain().count())
        })
        .unwrap();
        assert_eq!((flags, pmis), ([0, 0], 3));
    }
}

#[test]
fn a_callback_never_sees_the_stepped_threads_half_written_cells() {
    use std::cell::Cell;
    use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
    static LONG: [u8; 1 << 20] = [0; _];
    static SHORT: [u8; 1] = [1];
    static CALLS: AtomicU32 = AtomicU32::new(0);
    static TORN: AtomicU32 = AtomicU32::new(0);
    thread_local!(static SLICE: Cell<&'static [u8]> = const { Cell::new(&SHORT) });

    let rig = pmu_tests::Rig::new("skylake").skid(0);
    rig.open(Event::INSTRUCTIONS.user_only().period(7).on_overflow(&|_| {
        let slice = SLICE.get();
        CALLS.fetch_add(1, Relaxed);
        TORN.fetch_add(((slice.as_ptr() == SHORT.as_ptr()) != (slice.len() == 1)).into(), Relaxed);
    }));
    pmu_host::step(&rig.cpu, Ring::User, || {
        for turn in 0..300 {
            SLICE.set(std::hint::black_box(if turn % 2 == 0 { &LONG[..] } else { &SHORT[..] }));
            std::hint::black_box(SLICE.get());
        }
    });
    assert!(CALLS.load(Relaxed) > 100 && TORN.load(Relaxed) == 0);
}

#[test]
fn cpuid_promises_no_instruction_that_the_real_processor_lacks() {
    use std::arch::x86_64::__cpuid_count;
    const INTEL_PT: u32 = 1 << 25;
    let cpu = Simulator::new(machine("icelake").with_cpuid(7, 0, |leaf| leaf.ecx = !(1 << 24)));
    let ask = || (__cpuid_count(7, 0), __cpuid_count(0xD, 0));
    let (real, trapped) = (ask(), pmu_host::trap(&cpu, |_| None, ask).unwrap());
    assert_eq!((trapped.0.ecx & !real.0.ecx, trapped.0.ebx & INTEL_PT), (0, INTEL_PT));
    assert_eq!(trapped.1, real.1);
}

#[test]
fn a_driver_that_is_called_on_another_cpu_says_so() {
    let [own, other] = [3, 300].map(|id| Simulator::new(machine("icelake").with_apic_id(id)));
    let pmu = Driver::new();
    // SAFETY: `trap` answers the instructions, and no counter overflows.
    let init =
        || pmu.init(unsafe { Processor::new(Apic::X2Apic) }, Options::new().pmi(Pmi::Nmi)).err();
    let open = || init().map_or_else(|| pmu.open(Event::CYCLES), Err);
    let id = pmu_host::trap(&own, pmu_bare::recover, open).unwrap().unwrap();
    let wrong = Some(Error::WrongCpu { owner: 3 });
    pmu_host::trap(&other, pmu_bare::recover, || {
        assert_eq!(init(), wrong);
        if cfg!(debug_assertions) {
            assert_eq!([pmu.read(id).err(), pmu.close(id).err(), pmu.tick().err()], [wrong; 3]);
            let handled = pmu.handle_pmi(pmu_core::Interrupted::at(0, Ring::Kernel));
            assert_eq!(handled, pmu_core::Handled::WrongCpu);
        }
    })
    .unwrap();
    assert_eq!(other.truth().pmu_accesses, 0);
}
