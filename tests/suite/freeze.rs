use pmu_core::{Error, Event, Freeze, NoFreeze, Options, Task};
use pmu_sim::{Hostility, Moment, MsrLie, Surprise};
use pmu_tests::{Rig, machine, with_version};

const FORMS: [(&str, Freeze); 2] = [("haswell", Freeze::Legacy), ("skylake", Freeze::Streamlined)];

fn is_set(rig: &Rig) -> bool {
    rig.msr(0x1D9) >> 12 & 1 == 1
}

#[test]
fn freeze_is_off_until_asked_for_and_then_its_losses_are_marked() {
    for (preset, form) in FORMS {
        let rig = Rig::new(preset).skid(10);
        let counted = rig.open(Event::CYCLES);
        rig.open(Event::INSTRUCTIONS.period(100));
        rig.user(550);
        assert_eq!((rig.pmu.freeze_state(), rig.exact(counted)), (Ok(Freeze::NotRequested), 550));
        assert!(rig.samples().iter().map(|sample| sample.overshoot).eq([10; 5]));

        assert_eq!(rig.pmu.request_freeze(true), Ok(form));
        rig.user(550);
        assert!(rig.samples().iter().map(|sample| sample.overshoot).eq([0; 5]), "{preset}");
        let count = rig.pmu.read(counted).unwrap();
        assert_eq!((count.raw(), count.exact(), count.has_gaps()), (1050, None, true));

        assert_eq!(rig.pmu.request_freeze(false), Ok(Freeze::NotRequested));
        assert!(!is_set(&rig));
    }
}

#[test]
fn an_exact_event_turns_freeze_off_while_it_is_active_whichever_came_first() {
    for (preset, form) in FORMS {
        for exact_first in [true, false] {
            let rig = Rig::new(preset).skid(10);
            let early = exact_first.then(|| rig.open(Event::CYCLES.exact()));
            rig.pmu.request_freeze(true).unwrap();
            rig.open(Event::INSTRUCTIONS.period(100));
            let exact = early.unwrap_or_else(|| rig.open(Event::CYCLES.exact()));
            let state = || (rig.pmu.freeze_state().unwrap(), is_set(&rig));
            assert_eq!(state(), (Freeze::HeldOffBy(exact), false));
            rig.user(1050);
            assert_eq!(rig.exact(exact), 1050);

            rig.pmu.disable(exact).unwrap();
            assert_eq!(state(), (form, true));
            rig.pmu.enable(exact).unwrap();
            let second = rig.open(Event::BRANCHES.exact());
            rig.pmu.close(exact).unwrap();
            assert_eq!(state(), (Freeze::HeldOffBy(second), false));
            rig.pmu.close(second).unwrap();
            assert_eq!(state(), (form, true));
        }
    }
}

#[test]
fn a_tasks_exact_event_holds_freeze_off_only_while_the_task_runs() {
    let (rig, mut task) = (Rig::new("icelake"), Task::<1>::new(1));
    rig.pmu.request_freeze(true).unwrap();
    rig.pmu.open_for(&mut task, &[Event::CYCLES.exact()]).unwrap();
    assert!(is_set(&rig));
    rig.pmu.switch(None, Some(&mut task)).unwrap();
    assert!(!is_set(&rig));
    rig.pmu.switch(Some(&mut task), None).unwrap();
    assert!(is_set(&rig));
}

#[test]
fn an_exact_event_that_opens_while_frozen_loses_nothing() {
    for (preset, _) in FORMS {
        let rig = Rig::new(preset).skid(50);
        rig.pmu.request_freeze(true).unwrap();
        rig.open(Event::INSTRUCTIONS.period(100));
        rig.user(110);
        let exact = rig.open(Event::CYCLES.exact());
        rig.user(60);
        assert_eq!((rig.exact(exact), rig.samples().len()), (60, 1), "{preset}");
    }
}

#[test]
fn the_scheme_follows_the_version_and_not_the_model() {
    let skylake_as_version_3 = machine("skylake").with_cpuid(0xA, 0, |leaf| leaf.eax -= 1);
    for (machine, form) in [
        (skylake_as_version_3, Freeze::Legacy),
        (with_version(2), Freeze::Legacy),
        (with_version(6), Freeze::Streamlined),
    ] {
        let rig = Rig::on(machine);
        assert_eq!(rig.pmu.request_freeze(true), Ok(form));
        rig.open(Event::INSTRUCTIONS.period(100));
        rig.user(1000);
        assert_eq!(rig.samples().len(), 10);
        rig.pmu.request_freeze(false).unwrap();
    }
}

#[test]
fn the_thaw_comes_last_so_the_handler_is_not_counted() {
    let rig = Rig::new("icelake");
    rig.pmu.request_freeze(true).unwrap();
    let handler = rig.open(Event::CYCLES.kernel_only());
    rig.open(Event::INSTRUCTIONS.user_only().period(100));
    rig.cpu.set_hostility(Hostility::default().access_cost(7));
    rig.user(1000);
    rig.cpu.set_hostility(Hostility::default());
    assert_eq!((rig.samples().len(), rig.pmu.read(handler).unwrap().raw()), (10, 0));
}

#[test]
fn a_pmi_that_finds_no_overflow_still_thaws() {
    for (preset, _) in FORMS {
        let rig = Rig::new(preset).skid(50);
        rig.pmu.request_freeze(true).unwrap();
        let [closed, counted] =
            [Event::INSTRUCTIONS.period(100), Event::CYCLES].map(|event| rig.open(event));
        rig.user(110);
        rig.pmu.close(closed).unwrap();
        rig.user(50);
        let before = rig.pmu.read(counted).unwrap().raw();
        rig.user(1000);
        assert_eq!(rig.pmu.read(counted).unwrap().raw(), before + 1000, "{preset}");
    }
}

#[test]
fn other_bits_of_debugctl_are_left_as_their_owners_set_them() {
    let rig = Rig::on(machine("skylake").with_boot_write(0x1D9, 1 << 1));
    rig.pmu.request_freeze(true).unwrap();
    assert_eq!(rig.msr(0x1D9), 1 << 14 | 1 << 12 | 1 << 1);
    rig.cpu.write_msr(0x1D9, 1 << 12 | 1 << 6).unwrap();
    rig.pmu.request_freeze(false).unwrap();
    assert_eq!(rig.msr(0x1D9), 1 << 6);
}

#[test]
fn each_goldmont_freezes_from_the_microcode_that_mended_it() {
    for (signature, first) in [
        (0x506C2, 0x0E),
        (0x506C9, 0x2E),
        (0x506CA, 0x08),
        (0x506F1, 0x28),
        (0x706A1, 0x28),
        (0x706A8, 0x06),
    ] {
        let part = machine("goldmont").with_cpuid(1, 0, move |leaf| leaf.eax = signature);
        let request = |it| Rig::on(part.clone().with_microcode(it)).pmu.request_freeze(true).err();
        let refused = Error::NoFreeze(NoFreeze::OldMicrocode);
        assert_eq!([first - 1, first].map(request), [Some(refused), None], "{signature:#x}");
    }
}

#[test]
fn where_freeze_cannot_be_had_the_error_says_why_and_sampling_works() {
    for (machine, why) in [
        (machine("kvm-v2"), NoFreeze::Rejected),
        (machine("skylake").with_lying_msr(0x1D9, MsrLie::ReadsZero), NoFreeze::Rejected),
        (machine("skylake").with_lying_msr(0x1D9, MsrLie::Faults), NoFreeze::Rejected),
        (machine("goldmont").with_microcode(0x2D), NoFreeze::OldMicrocode),
        (machine("firmware-owned"), NoFreeze::FirmwareCounters),
        (with_version(1), NoFreeze::TooOld),
    ] {
        let rig = Rig::on(machine).skid(5);
        assert_eq!(rig.pmu.request_freeze(true), Err(Error::NoFreeze(why)));
        assert_eq!(rig.pmu.freeze_state(), Ok(Freeze::Unavailable(why)));
        let id = rig.open(Event::INSTRUCTIONS.period(100));
        rig.user(550);
        assert_eq!((rig.samples().len(), rig.exact(id)), (5, 550));
    }
    let without_pmi = Rig::with(machine("skylake"), Options::new());
    assert_eq!(without_pmi.pmu.request_freeze(true), Err(Error::NoFreeze(NoFreeze::NeedsPmi)));
}

#[test]
fn firmwares_code_can_be_left_out_and_does_not_restart_idle_counters() {
    for (exclude, expected) in [(false, 600), (true, 100)] {
        let rig = Rig::with(machine("skylake"), Rig::options().exclude_smm(exclude));
        let [counted, idle] =
            [Event::INSTRUCTIONS, Event::CYCLES.period(50)].map(|event| rig.open(event));
        rig.pmu.disable(idle).unwrap();
        rig.cpu.surprise(Surprise::Smi(500), Moment::AfterInstructions(10));
        rig.user(100);
        assert_eq!((rig.exact(counted), rig.cpu.truth().counted(33)), (expected, 0));
    }
}

#[test]
fn an_smi_at_any_access_of_an_open_starts_no_counter_that_transactions_overwrite() {
    for access in 0..20 {
        let rig = Rig::with(machine("skylake"), Rig::options().exclude_smm(true));
        rig.cpu.set_hostility(pmu_sim::Hostility::default().access_cost(1));
        rig.cpu.surprise(Surprise::Smi(1), Moment::AfterAccesses(access));
        rig.pmu.open_group(&[Event::BRANCHES; 4]).unwrap();
        assert_eq!(rig.cpu.take_warnings(), [], "at access {access}");
    }
}

#[test]
fn an_smi_at_any_access_of_a_move_starts_no_fixed_counter_with_its_last_owners_rings() {
    for access in 0..20 {
        let rig = Rig::with(machine("skylake"), Rig::options().exclude_smm(true));
        let [mut one, mut other] = [1, 2].map(pmu_core::Task::<1>::new);
        rig.pmu.open_for(&mut one, &[Event::INSTRUCTIONS]).unwrap();
        let group = rig.pmu.open_for(&mut other, &[Event::INSTRUCTIONS.user_only()]).unwrap();
        rig.pmu.switch(None, Some(&mut one)).unwrap();
        rig.cpu.set_hostility(pmu_sim::Hostility::default().access_cost(1));
        rig.cpu.surprise(Surprise::Smi(1), Moment::AfterAccesses(access));
        rig.pmu.switch(Some(&mut one), Some(&mut other)).unwrap();
        assert_eq!(rig.exact(group.get(0).unwrap()), 0, "at access {access}");
    }
}
