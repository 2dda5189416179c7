//! The presets with no PMU, or with one that lies. The right result is a clean refusal.

use crate::coverage::Coverage;
use crate::host::Temper;
use fastrand::Rng;
use pmu_core::vpmu::Mode;
use pmu_core::{Error, Event, Handled, Interrupted, NoPmu, Ring, SelfTestError, TopDown};
use pmu_sim::Simulator;
use pmu_tests::{Driver, Rig, machine};

type IsExpected = fn(Error) -> bool;

pub(crate) fn refusal_of(preset: &str) -> Option<IsExpected> {
    Some(match preset {
        "no-pmu" => |error| error == Error::NoPmu(NoPmu::HiddenByHypervisor),
        "qemu-tcg" => |error| error == Error::NoPmu(NoPmu::NotIntelGuest),
        "never-counts" => |error| matches!(error, Error::SelfTest(SelfTestError::NeverCounts(_))),
        "miscounts" => {
            |error| matches!(error, Error::SelfTest(SelfTestError::CountsWrongly { .. }))
        }
        "never-interrupts" => |error| error == Error::SelfTest(SelfTestError::NeverInterrupts),
        _ => return None,
    })
}

pub(crate) fn assert_is_refused(preset: &str, expected: IsExpected, random: &mut Rng) -> Coverage {
    // A machine that sends spurious PMIs does interrupt, and no test can tell those from its own.
    let surprises = if preset == "never-interrupts" { 0 } else { random.u32(20..200) };
    let hostility = Temper::random(random).hostility(random, surprises);
    let (cpu, pmu) = (Simulator::new(machine(preset)), std::sync::Arc::new(Driver::new()));
    cpu.set_hostility(hostility);
    cpu.connect(&pmu, |pmu, interrupt| _ = pmu.handle_pmi(interrupt.state));
    let started = pmu.init(cpu.clone(), Rig::options()).map(drop);
    let error = started.and_then(|()| pmu.self_test()).expect_err("the machine was accepted");
    assert!(expected(error), "{error}");

    if started.is_err() {
        let answers = [
            pmu.open(Event::CYCLES.period(1000)).err(),
            pmu.enable_pebs(cpu.pin(4096)).err().map(Error::from),
            pmu.enable_lbr().err(),
            pmu.with_trace(|_| ()).err(),
            pmu.request_freeze(true).err(),
            TopDown::open(&pmu, Event::user_only).err(),
            pmu.suspend().err(),
            pmu.resume().err(),
            pmu.tick().err(),
        ];
        assert_eq!(answers, [Some(Error::NotInitialised); _]);
        assert!(pmu.guest_policy(Mode::Emulated).is_err());
        assert_eq!(pmu.handle_pmi(Interrupted::at(0, Ring::Kernel)), Handled::NotOurs);
        assert_eq!(cpu.truth().pmu_accesses, 0);
    }
    assert_eq!((cpu.truth().faults, cpu.take_warnings()), (0, Vec::new()));
    let mut coverage = Coverage::default();
    coverage.note("refusals of a machine", true);
    coverage
}
