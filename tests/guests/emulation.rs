//! Instructions that exit, and counters that the host has taken.

use crate::vm::*;
use pmu_core::{Event, Ring};
use pmu_sim::vmx::Step;
use pmu_sim::{Branch, Instruction};
use pmu_tests::Rig;

#[test]
fn emulated_instructions_count_by_the_guests_enables_and_rings() {
    for (rig, mode) in rigs() {
        let host = rig.open(Event::BRANCHES.user_only().guests_only().exact());
        let mut vm = Vm::new(&rig, mode);
        for (number, selector) in (0..).zip([INSTRUCTIONS, BRANCHES, INSTRUCTIONS]) {
            vm.write(SELECT0 + number, selector);
        }
        vm.write(FIXED_CTRL, 2);
        vm.write(CONTROL, 1 << 32 | 3);
        let plain = Instruction::at(GUEST_IP, Ring::User);
        for _ in 0..10 {
            vm.user(5);
            vm.step(Step::Exiting(plain));
            vm.step(Step::Exiting(plain.branch(Branch::Jump, GUEST_IP)));
            // More of these than of branches, or the two could change places unseen.
            vm.step(Step::Exiting(plain));
            vm.step(Step::Cpuid(0, 0));
        }
        let truth = vm.vcpu.guest.truth(Ring::User);
        assert_eq!((truth.instructions, rig.cpu.truth().user.instructions), (80, 50));
        assert_eq!([PMC0, PMC0 + 1, PMC0 + 2, FIXED0].map(|msr| vm.read(msr)), [80, 10, 0, 80]);
        assert_eq!(rig.exact(host), truth.branches);
    }
}

#[test]
fn an_emulated_instruction_counts_for_each_event_as_one_that_retires() {
    use Branch::*;
    let plain = Instruction::at(GUEST_IP, Ring::User);
    let kinds = [NotTaken, Taken, Jump, IndirectJump, Far];
    let mut instructions = Vec::from(kinds.map(|kind| plain.branch(kind, GUEST_IP)));
    instructions.extend([plain, plain.load_from(8), plain.store_to(8)]);
    instructions.extend([Call, IndirectCall].map(|kind| plain.branch(kind, GUEST_IP).store()));
    instructions.push(plain.branch(Return, GUEST_IP).load());
    let mut judged = 0;
    for preset in pmu_tests::WORKING_PRESETS {
        let rig = Rig::new(preset);
        let is_followed = |name: &str| {
            ["BR_INST_RETIRED.", "INST_RETIRED.ANY", "INST_RETIRED.PREC"]
                .iter()
                .any(|it| name.starts_with(it))
                || ["_RETIRED.ALL_LOADS", "_RETIRED.ALL_STORES"].iter().any(|it| name.ends_with(it))
        };
        for named in pmu_core::builtin::all().map(|it| it.event).filter(|it| is_followed(it.name()))
        {
            let Ok(event) = Event::named(named).encoding(rig.pmu.capabilities().unwrap()) else {
                continue;
            };
            let Some(counter) = event.counters.iter().find(|it| !it.is_fixed()) else { continue };
            let counter = u32::from(counter.number());
            let mut vm = Vm::new(&rig, pmu_core::vpmu::Mode::Emulated);
            if vm.faults(Step::Wrmsr(SELECT0 + counter, event.config | 0x41_0000)) {
                continue;
            }
            for &instruction in &instructions {
                let [retired, emulated] = [Step::Run(instruction, 1), Step::Exiting(instruction)]
                    .map(|step| {
                        vm.write(PMC0 + counter, 0);
                        vm.step(step);
                        vm.read(PMC0 + counter)
                    });
                assert_eq!(emulated, retired, "{preset}: {} of {instruction:?}", named.name());
                judged += retired;
            }
        }
    }
    assert!(judged > 400, "{judged}");
}

#[test]
fn an_overflow_on_an_emulated_instruction_interrupts_and_freezes() {
    for (rig, mode) in rigs() {
        let mut vm = Vm::new(&rig, mode);
        vm.write(DEBUGCTL, FREEZE);
        vm.arm(INSTRUCTIONS, 100);
        vm.user(99);
        vm.step(Step::Exiting(Instruction::at(GUEST_IP, Ring::User)));
        vm.user(10);
        assert_eq!((vm.pmis.len(), vm.read(STATUS) & 1, vm.read(PMC0)), (1, 1, 0));
    }
}

#[test]
fn the_time_that_a_guests_counter_is_not_backed_is_reported() {
    for mode in MODES {
        let rig = Rig::new("skylake");
        let mut vm = Vm::new(&rig, mode);
        vm.write(SELECT0, BRANCHES);
        vm.write(SELECT0 + 1, BRANCHES);
        vm.branches(GUEST_IP, 10);
        let events = [Event::BRANCHES.with_guests(); 3];
        let two_runs = || (0..2).for_each(|_| vm.branches(GUEST_IP, 250));
        let ((), counts) = rig.pmu.measure(events, two_runs).unwrap();
        vm.branches(GUEST_IP, 10);
        assert_eq!(counts.map(|count| count.exact()), [Some(500); 3]);
        assert_eq!([vm.read(PMC0), vm.read(PMC0 + 1)], [520, 20]);
        let totals = vm.vcpu.vpmu.totals();
        assert_eq!((totals.unbacked.to_string(), totals.time_unbacked), ("gp1".into(), 500));
    }
}

#[test]
fn a_guest_is_kept_off_a_counter_that_failed_the_self_test() {
    for mode in MODES {
        let rig = Rig::on(pmu_tests::machine("skylake").with_dead_counter(1));
        assert!(rig.pmu.self_test().is_err());
        let mut vm = Vm::new(&rig, mode);
        vm.write(SELECT0 + 1, BRANCHES);
        vm.branches(GUEST_IP, 500);
        assert_eq!(vm.read(PMC0 + 1), 500, "{mode:?}");
        assert!(vm.vcpu.vpmu.totals().unbacked.is_empty());
    }
}

#[test]
fn a_guests_off_core_event_gets_an_extra_register_beside_the_hosts() {
    for mode in MODES {
        let rig = Rig::new("skylake");
        let own = rig.open(Event::raw(0x01B7).config1(4).exact());
        let shared = rig.open(Event::raw(0x01B7).config1(1).with_guests().exact());
        let mut vm = Vm::new(&rig, mode);
        vm.write(0x1A6, 2);
        vm.write(SELECT0, 0x41_01B7);
        let request = |kind| Instruction::at(GUEST_IP, Ring::User).causing(0x01B7, 1, kind);
        for (kind, times) in [(1, 10), (2, 200), (4, 3000)] {
            vm.step(Step::Run(request(kind), times));
            rig.cpu.execute(request(kind));
        }
        assert_eq!([rig.exact(shared), vm.read(PMC0), rig.exact(own)], [11, 200, 1]);
    }
}

#[test]
fn the_hosts_events_count_an_emulated_instruction_by_their_side_ring_and_state() {
    for excludes_smm in [false, true] {
        let options = Rig::options().multiplex(true).exclude_smm(excludes_smm);
        let rig = Rig::with(pmu_tests::machine("icelake"), options);
        let (mut vm, guests) = (Vm::new(&rig, MODES[0]), Event::BRANCHES.guests_only());
        let events = [guests, guests.exact(), guests.kernel_only(), Event::BRANCHES, guests];
        let ids = events.map(|event| rig.open(event));
        vm.step(Step::Exiting(Instruction::at(GUEST_IP, Ring::User).branch(Branch::Jump, 0)));
        rig.pmu.disable(ids[4]).unwrap();
        vm.step(Step::Exiting(Instruction::at(GUEST_IP, Ring::User).branch(Branch::Jump, 0)));
        assert_eq!(ids.map(|id| rig.raw(id)), [2, 2, 0, 0, 1]);
    }
}
