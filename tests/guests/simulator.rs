//! The simulator's own VM entry and exit, with no driver.

use crate::vm::*;
use pmu_core::Ring;
use pmu_sim::vmx::{Exit, Guest, Step, Vmcs, field};
use pmu_sim::{Branch, Hostility, Instruction, Simulator, Warning};
use pmu_tests::machine;
use std::sync::atomic::Ordering::Relaxed;

const JUMP: Instruction = Instruction::at(GUEST_IP, Ring::User).branch(Branch::Taken, GUEST_IP);

fn programmed(preset: &str, writes: &[(u32, u64)]) -> Simulator {
    let cpu = Simulator::new(machine(preset));
    writes.iter().for_each(|(msr, value)| cpu.write_msr(*msr, *value).unwrap());
    cpu
}

fn run(cpu: &Simulator, vmcs: &mut Vmcs, branches: u64) {
    let mut guest = Guest::default();
    guest.push(Step::Run(JUMP, branches));
    assert!(matches!(cpu.run_guest(vmcs, &mut guest).unwrap(), Exit::Halt));
}

#[test]
fn counters_run_on_across_a_transition_unless_the_vmcs_switches_them() {
    let cpu = programmed("skylake", &[(SELECT0, INSTRUCTIONS), (DEBUGCTL, FREEZE)]);
    let mut vmcs = Vmcs::default();
    run(&cpu, &mut vmcs, 10);
    assert_eq!([PMC0, DEBUGCTL].map(|msr| cpu.read_msr(msr)), [Ok(10), Ok(0)]);

    vmcs.write(field::ENTRY_CONTROLS, 1 << 13);
    vmcs.write(field::EXIT_CONTROLS, 1 << 12);
    vmcs.write(field::HOST_GLOBAL_CTRL, 3);
    vmcs.exit_stores.push((PMC0, 0));
    run(&cpu, &mut vmcs, 10);
    assert_eq!((vmcs.exit_stores[0].1, cpu.read_msr(CONTROL)), (10, Ok(3)));

    vmcs.write(field::GUEST_GLOBAL_CTRL, 1 << 20);
    let refusal = cpu.run_guest(&mut vmcs, &mut Guest::default()).unwrap_err().to_string();
    assert!(refusal.contains("reserved bit 20"), "{refusal}");
}

#[test]
fn an_instruction_that_exits_does_not_retire() {
    let cpu = programmed("skylake", &[(SELECT0, INSTRUCTIONS | KERNEL)]);
    let (mut vmcs, mut guest) = (Vmcs::default(), Guest::default());
    vmcs.intercept(PMC0, false, true);
    guest.push(Step::Rdmsr(PMC0));
    guest.push(Step::Wrmsr(PMC0, 50));
    assert!(matches!(cpu.run_guest(&mut vmcs, &mut guest), Ok(Exit::Step(Step::Wrmsr(PMC0, 50)))));
    guest.complete(Ok(0));
    assert_eq!((cpu.read_msr(PMC0), guest.truth(Ring::Kernel).instructions), (Ok(1), 2));
}

#[test]
fn up_to_version_4_a_late_record_is_written_after_the_entry() {
    for (preset, warnings) in [("skylake", 1), ("icelake", 0)] {
        let cpu = programmed(preset, &[(FULL_PMC0, (1 << 48) - 256)]);
        cpu.set_hostility(Hostility::default().late_records());
        let words = pmu_tests::contents(&cpu.pin(4096));
        let start = words.as_ptr().addr() as u64;
        for (word, offset) in words[4..].iter().zip([1024, 1024, 4096, 4096]) {
            word.store(start + offset, Relaxed);
        }
        [(0x600, start), (0x3F1, 1), (SELECT0, 0x41_01C4)]
            .iter()
            .for_each(|(msr, value)| cpu.write_msr(*msr, *value).unwrap());
        cpu.repeat(JUMP, 257);
        // A list leaves the record no time to settle.
        let mut vmcs = Vmcs::default();
        vmcs.entry_loads.push((0x3F1, 0));
        run(&cpu, &mut vmcs, 1);
        assert_eq!(cpu.truth().records, 1);
        assert_eq!(cpu.take_warnings(), vec![Warning::OtherSidesMemory { by: "PEBS" }; warnings]);
    }
}

#[test]
fn a_guests_trace_may_go_only_to_its_own_memory() {
    for (is_its_own, warnings) in [(false, 1), (true, 0)] {
        let cpu = programmed("icelake", &[(0x561, 0xFFF)]);
        let memory = if is_its_own { cpu.pin_for_guest(4096) } else { cpu.pin(4096) };
        cpu.write_msr(0x560, memory.physical().0).unwrap();
        let mut vmcs = Vmcs::default();
        vmcs.write(field::ENTRY_CONTROLS, 1 << 18);
        vmcs.write(field::EXIT_CONTROLS, 1 << 25);
        vmcs.write(field::GUEST_RTIT_CTL, 0x200D);
        run(&cpu, &mut vmcs, 100);
        assert_eq!(
            cpu.take_warnings(),
            vec![Warning::OtherSidesMemory { by: "Intel PT" }; warnings]
        );
    }
}
