//! What changes hands at a VM entry and exit.

use crate::vm::*;
use pmu_core::vpmu::{Emulated, Mode, VpmuError};
use pmu_core::{BranchFilter, Error, Event, Interrupted, Ring};
use pmu_sim::vmx::{Exit, Step};
use pmu_sim::{Hostility, Instruction, Moment, Surprise};
use pmu_tests::{Rig, machine};

#[test]
fn host_and_guests_each_count_only_their_own_work() {
    for (rig, mode) in rigs().chain([(Rig::new("nehalem"), Mode::Emulated)]) {
        let hosts = [Event::INSTRUCTIONS, Event::BRANCHES].map(|event| rig.open(event.exact()));
        let mut vms = [Vm::new(&rig, mode), Vm::new(&rig, mode)];
        for vm in &mut vms {
            vm.write(SELECT0, BRANCHES);
            vm.write(FIXED_CTRL, 2);
            vm.write(CONTROL, 1 << 32 | 1);
        }
        for _ in 0..3 {
            vms[0].branches(GUEST_IP, 100);
            rig.branches(7);
            vms[1].branches(GUEST_IP, 2000);
            vms[1].user(1);
            rig.kernel(10);
        }
        let counts = vms.each_mut().map(|vm| [vm.read(PMC0), vm.read(FIXED0)]);
        assert_eq!(counts, [[300, 300], [6000, 6003]], "{mode:?}");
        assert_eq!(hosts.map(|id| rig.exact(id)), [51, 21], "{mode:?}");
    }
}

#[test]
fn the_hosts_lbr_and_freeze_are_back_after_an_exit() {
    for (rig, mode) in rigs() {
        rig.pmu.request_freeze(true).unwrap();
        rig.open(Event::CYCLES);
        rig.pmu.record_branches(Some(BranchFilter::ANY)).unwrap();
        let before = rig.msr(DEBUGCTL);
        Vm::new(&rig, mode).branches(GUEST_IP, 5);
        rig.branches(3);
        assert_eq!(rig.msr(DEBUGCTL), before);
        assert_eq!(rig.pmu.snapshot_branches().unwrap().entries().len(), 3);
    }
}

#[test]
fn an_smi_in_a_guest_is_not_counted_and_starts_no_counter() {
    for (rig, mode) in rigs() {
        let (host, in_guests) = (Event::INSTRUCTIONS, Event::INSTRUCTIONS.guests_only());
        let ids = [host, in_guests].map(|event| rig.open(event));
        let mut vm = Vm::new(&rig, mode);
        [SELECT0, SELECT0 + 1].into_iter().for_each(|msr| vm.write(msr, INSTRUCTIONS | 3 << 16));
        vm.write(CONTROL, 3);
        vm.user(10);
        vm.write(CONTROL, 1);
        let values = |vm: &Vm<'_>| [0, 1].map(|counter| vm.vcpu.vpmu.read_pmc(counter).unwrap());
        let before = values(&vm);
        rig.cpu.surprise(Surprise::Smi(4000), Moment::AfterInstructions(500));
        vm.user(1000);
        assert_eq!(values(&vm), [before[0] + 1000, before[1]]);
        rig.cpu.surprise(Surprise::Smi(4000), Moment::AfterInstructions(5));
        rig.user(10);
        let guest = [Ring::User, Ring::Kernel].map(|ring| vm.vcpu.guest.truth(ring).instructions);
        assert_eq!(ids.map(|id| rig.exact(id)), [10, guest[0] + guest[1]], "{mode:?}");
        assert_eq!((rig.cpu.truth().smis, vm.vcpu.vpmu.totals().has_counted_smm), (2, false));
    }
}

#[test]
fn a_guest_that_has_counted_an_smi_is_reported() {
    let rig = Rig::on(machine("skylake").with_perf_capabilities(0x23C5));
    let mut vm = Vm::new(&rig, Mode::Emulated);
    vm.arm(INSTRUCTIONS, 1 << 20);
    rig.cpu.surprise(Surprise::Smi(40), Moment::AfterInstructions(5));
    rig.user(10);
    vm.user(100);
    assert!(!vm.vcpu.vpmu.totals().has_counted_smm);
    rig.cpu.surprise(Surprise::Smi(40), Moment::AfterInstructions(5));
    vm.user(100);
    assert!(vm.vcpu.vpmu.totals().has_counted_smm);
}

#[test]
fn what_a_debug_exception_clears_stays_clear() {
    const BTF: u64 = 2;
    for ((rig, mode), is_injected) in [false, true].into_iter().flat_map(|it| rigs().zip([it; 8])) {
        let mut vm = Vm::new(&rig, mode);
        let is_architectural = rig.pmu.capabilities().unwrap().cpuid.architectural_lbr;
        let (control, filter) = if is_architectural { (0x14CE, 0x7F_0006) } else { (DEBUGCTL, 0) };
        vm.write(control, filter | 1);
        let debugctl = vm.read(DEBUGCTL) | BTF;
        vm.write(DEBUGCTL, debugctl);
        vm.user(5);
        assert_eq!((vm.read(DEBUGCTL), vm.read(control) & 1), (debugctl, 1));
        match is_injected {
            true => vm.vcpu.vpmu.debug_exception(),
            false => _ = vm.step(Step::DebugException),
        }
        vm.user(5);
        assert_eq!([vm.read(DEBUGCTL), vm.read(control)], [0, filter], "{mode:?}");
    }
}

#[test]
fn no_register_is_touched_while_nobody_uses_the_pmu() {
    for (rig, mode) in rigs() {
        let mut vm = Vm::new(&rig, mode);
        assert_eq!(rig.accesses(|| vm.user(100)), 0);
        vm.write(SELECT0, INSTRUCTIONS);
        rig.pmu.measure([Event::CYCLES], || vm.user(100)).unwrap();
        vm.write(SELECT0, 0);
        assert_eq!(rig.accesses(|| assert_eq!(vm.read(PMC0), 100)), 0);
    }
}

#[test]
fn an_entry_and_exit_take_the_accesses_that_the_manual_states() {
    let manual = include_str!("../../docs/benchmarks.md");
    for cost in pmu_tests::costs::transitions() {
        let ([a, b], [c, d]) = (cost.emulated, cost.pass_through);
        let row = format!("| {} | {a} + {b} | {c} + {d} |", cost.situation);
        assert!(manual.contains(&row), "{row}");
    }
}

#[test]
fn in_pass_through_no_access_to_a_counter_exits() {
    let rig = Rig::new("icelake");
    let mut vm = Vm::new(&rig, Mode::PassThrough);
    vm.write(SELECT0, INSTRUCTIONS);
    let run = Step::Run(Instruction::at(GUEST_IP, Ring::User), 5);
    for step in [Step::Wrmsr(FULL_PMC0, 1 << 40), run, Step::Rdpmc(0), Step::Rdmsr(FIXED0)] {
        vm.vcpu.guest.push(step);
    }
    assert!(matches!(vm.vcpu.run_once(&rig.cpu, &rig.pmu), Ok(Exit::Halt)));
    assert_eq!(vm.vcpu.guest.take_answers(), [Ok(0), Ok((1 << 40) + 5), Ok(0)]);
}

#[test]
fn a_virtual_cpu_keeps_its_counts_as_it_moves_between_hybrid_cores() {
    for mode in MODES {
        let cores = [Rig::new("alderlake-p"), Rig::new("alderlake-e")];
        let [big, small] = cores.each_ref().map(|core| core.pmu.guest_policy(mode).unwrap());
        let mut vm = Vm::with(&cores[0], big.common(&small).unwrap());
        vm.arm(INSTRUCTIONS, 1000);
        for core in cores.iter().cycle().take(7) {
            vm.vcpu.vpmu.unload(&vm.rig.pmu).unwrap();
            vm.rig = core;
            vm.user(150);
            core.user(1000);
        }
        assert_eq!((vm.read(PMC0), vm.pmis.len()), (50, 1));
        let refused = Vm::with(&cores[0], big).vcpu.vpmu.enter(&cores[1].pmu);
        assert!(matches!(refused, Err(VpmuError::Lacks(_))));
    }
}

#[test]
fn top_down_metrics_survive_another_owner() {
    for mode in MODES {
        let rig = Rig::new("sapphirerapids");
        let host = rig.pmu.open_group(&[Event::SLOTS, Event::TOPDOWN_RETIRING]).unwrap();
        let mut vm = Vm::new(&rig, mode);
        vm.write(FIXED_CTRL, 2 << 12);
        assert_eq!(vm.read(METRICS), 0);
        vm.write(CONTROL, 1 << 48 | 1 << 35);
        for _ in 0..3 {
            vm.user(8500);
            rig.user(100);
        }
        // One of six slots retires in each cycle.
        let metrics = vm.step(Step::Rdpmc(1 << 29)).unwrap().unwrap();
        assert_eq!(vm.read(FIXED0 + 3), 6 * 25_500);
        assert!(matches!(metrics as u8, 42 | 43), "{metrics:#x}");
        assert_eq!(rig.pmu.read(host.get(0).unwrap()).unwrap().raw(), 6 * 300);
        vm.write(METRICS, 0xFF00);
        assert_eq!(vm.read(METRICS), 0xFF00);
    }
}

#[test]
fn firmwares_counters_are_neither_shown_nor_disturbed() {
    let rig = Rig::new("firmware-owned");
    let capabilities = rig.pmu.capabilities().unwrap();
    let mut vm = Vm::new(&rig, Mode::Emulated);
    let general = vm.vcpu.vpmu.policy().counters().general().count_ones();
    assert_eq!(general, capabilities.usable_counters().general().count_ones());
    (0..general).for_each(|number| vm.write(SELECT0 + number, BRANCHES));
    vm.branches(GUEST_IP, 9);
    assert!((0..general).all(|number| vm.read(PMC0 + number) == 9));
}

#[test]
fn the_hosts_user_code_and_its_firmware_find_nothing_of_a_guest() {
    for mode in MODES {
        let rig = Rig::with(machine("skylake"), Rig::options().exclude_smm(true));
        rig.pmu.allow_user_rdpmc(true).unwrap();
        let mut vm = Vm::new(&rig, mode);
        vm.write(SELECT0, INSTRUCTIONS);
        vm.user(77);
        rig.cpu.surprise(Surprise::Smi(10), Moment::AfterInstructions(1));
        rig.user(100);
        assert!((0..4).all(|counter| rig.cpu.read_pmc(counter, Ring::User) == Ok(0)));
        assert_eq!(vm.read(PMC0), 77);
    }
}

#[test]
fn the_end_of_an_smi_starts_no_counter_of_the_other_side() {
    for mode in MODES {
        let rig = Rig::with(machine("skylake"), Rig::options().exclude_smm(true));
        let (event, mut vm) = (Event::INSTRUCTIONS.user_only(), Vm::new(&rig, mode));
        let mut task = pmu_core::Task::<1>::new(1);
        let guests = rig.pmu.open_for(&mut task, &[event.guests_only()]).unwrap().get(0).unwrap();
        assert_eq!(rig.pmu.switch(None, Some(&mut task)).unwrap().stranded, None);
        let hosts = rig.open(event);
        assert_eq!(rig.exact(guests), 0);
        for _ in 0..2 {
            rig.cpu.surprise(Surprise::Smi(10), Moment::AfterInstructions(1));
            rig.user(100);
            rig.cpu.surprise(Surprise::Smi(10), Moment::AfterInstructions(1));
            vm.user(7);
        }
        assert_eq!([hosts, guests].map(|id| rig.exact(id)), [200, 14]);

        // With no event of the guest's side, nothing else makes the entry move the host's.
        rig.pmu.switch(Some(&mut task), None).unwrap();
        _ = vm.vcpu.vpmu.enter(&rig.pmu).unwrap();
        rig.cpu.surprise(Surprise::Smi(10), Moment::AfterInstructions(1));
        rig.user(7);
        vm.vcpu.vpmu.exit(&rig.pmu).unwrap();
        assert_eq!(rig.exact(hosts), 200);
    }
}

#[test]
fn a_guest_that_takes_over_the_hosts_event_on_nehalem_gets_the_reset_sequence() {
    let rig = Rig::with(machine("nehalem"), Rig::options().exclude_smm(true));
    let mut vm = Vm::new(&rig, Mode::Emulated);
    vm.arm(BRANCHES, 1000);
    let hosts = [(); 4].map(|()| rig.open(Event::BRANCHES.user_only()));
    vm.branches(GUEST_IP, 7);
    rig.branches(5);
    assert_eq!((vm.read(PMC0) as i16, hosts.map(|id| rig.exact(id))), (7 - 1000, [5; 4]));
    assert_eq!(rig.cpu.take_warnings(), []);
}

#[test]
fn a_guests_event_that_finds_no_room_beside_the_cpus_own_is_not_exact() {
    let rig = Rig::with(machine("skylake"), Rig::options().multiplex(true));
    let mut task = pmu_core::Task::<1>::new(1);
    let id = rig.pmu.open_for(&mut task, &[Event::CYCLES.guests_only()]).unwrap().get(0).unwrap();
    for crowd in [0, 16] {
        (0..crowd).for_each(|_| _ = rig.open(Event::BRANCHES));
        rig.pmu.switch(None, Some(&mut task)).unwrap();
        Vm::new(&rig, Mode::Emulated).user(10);
        rig.pmu.switch(Some(&mut task), None).unwrap();
        assert_eq!(task.totals(id).unwrap().count.exact(), (crowd == 0).then_some(10));
    }
}

#[test]
fn the_drivers_own_instructions_are_never_billed_to_a_guest() {
    for (rig, mode) in rigs() {
        rig.cpu.set_hostility(Hostility::default().access_cost(3).interrupt_cost(20));
        rig.open(Event::INSTRUCTIONS.period(997));
        let mut vm = Vm::new(&rig, mode);
        vm.write(SELECT0, INSTRUCTIONS | KERNEL);
        for _ in 0..50 {
            vm.user(10);
            rig.kernel(100);
        }
        // The write that started the counter is its first instruction.
        assert_eq!(vm.read(PMC0), 501);
    }
}

#[test]
fn calls_out_of_order_are_refused_and_change_nothing() {
    let (rig, other) = (Rig::new("icelake"), Rig::new("icelake"));
    let id = rig.open(Event::INSTRUCTIONS.exact());
    let [mut first, mut second] = [(); 2].map(|()| Vm::new(&rig, Mode::Emulated).vcpu.vpmu);
    assert_eq!(first.exit(&rig.pmu), Err(VpmuError::NotEntered));
    _ = first.enter(&rig.pmu).unwrap();
    assert_eq!(first.enter(&rig.pmu), Err(VpmuError::Entered));
    assert_eq!(first.save(&rig.pmu), Err(VpmuError::Entered));
    let (at, load) = (Interrupted::at(GUEST_IP, Ring::User), Emulated::Load);
    assert_eq!(first.count_emulated(&rig.pmu, at, load), Err(VpmuError::Entered));
    assert_eq!(second.enter(&rig.pmu), Err(VpmuError::Driver(Error::InGuest)));
    assert_eq!(rig.pmu.close(id), Err(Error::InGuest));
    assert_eq!(first.exit(&other.pmu), Err(VpmuError::NotEntered));
    first.exit(&rig.pmu).unwrap();
    rig.pmu.suspend().unwrap();
    assert_eq!(first.enter(&rig.pmu), Err(VpmuError::Suspended));
    rig.pmu.resume().unwrap();
    rig.user(5);
    assert_eq!(rig.exact(id), 5);
    rig.pmu.shut_down().map(drop).unwrap();
    let refusals = [first.enter(&rig.pmu).err(), first.count_emulated(&rig.pmu, at, load).err()];
    assert_eq!(refusals, [Some(VpmuError::Driver(Error::NotInitialised)); 2]);
}

#[test]
fn a_guests_counts_survive_the_hosts_sleep() {
    for (rig, mode) in rigs() {
        let mut vm = Vm::new(&rig, mode);
        vm.write(SELECT0, INSTRUCTIONS);
        vm.user(40);
        rig.pmu.suspend().unwrap();
        rig.cpu.power_cycle();
        rig.pmu.resume().unwrap();
        vm.user(2);
        assert_eq!(vm.read(PMC0), 42);
    }
}
