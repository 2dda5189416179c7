//! Last branch records.

use crate::{DEBUGCTL, Registers, STATUS, UNMASKED_NMI, simulator, user, with_capabilities};
use pmu_core::{Hardware, Ring};
use pmu_sim::Branch::{self, *};
use pmu_sim::{Hostility, Instruction, Moment, Simulator, Surprise, Warning};

const SELECT: u32 = 0x1C8;
const TOS: u32 = 0x1C9;
const CTL: u32 = 0x14CE;
const DEPTH: u32 = 0x14CF;
const KERNEL: u64 = Simulator::KERNEL_IP;
const KINDS: [Branch; 8] = [Taken, NotTaken, Jump, IndirectJump, Call, IndirectCall, Return, Far];
/// The writes that record every branch, and those that keep a user's call stack.
const ALL: [(&str, &[(u32, u64)]); 2] =
    [("skylake", &[(DEBUGCTL, 1)]), ("sapphirerapids", &[(CTL, 0x7F_0007)])];
const STACKS: [(&str, &[(u32, u64)]); 2] =
    [("skylake", &[(SELECT, 0x3C5), (DEBUGCTL, 1)]), ("sapphirerapids", &[(CTL, 0x38_000D)])];

fn recording(preset: &str, writes: &[(u32, u64)]) -> Simulator {
    let cpu = simulator(preset);
    cpu.set(writes);
    cpu
}

/// The sources, newest first, up to an empty entry.
fn sources(cpu: &Simulator) -> Vec<u64> {
    let address = |age: u32| match cpu.read_msr(TOS) {
        Ok(top) => {
            0x680
                + (top as u32).wrapping_sub(age) % if cpu.read_msr(0x690).is_ok() { 32 } else { 16 }
        }
        Err(_) => 0x1500 + age,
    };
    (0..32).map_while(|age| cpu.read_msr(address(age)).ok().filter(|&from| from != 0)).collect()
}

/// The kinds of branch that are recorded in user code.
fn recorded(cpu: Simulator) -> Vec<Branch> {
    (1..).zip(KINDS).for_each(|(ip, kind)| cpu.execute(user(ip).branch(kind, 0x100)));
    sources(&cpu).iter().rev().map(|&ip| KINDS[ip as usize - 1]).collect()
}

#[test]
fn each_legacy_format_has_its_own_layout() {
    let (from, to) = (KERNEL + 0x10, KERNEL + 0x20);
    let wrong = 1 << 63;
    for (format, entry) in [
        (0, [0x8100_0020_8100_0010, 0, 0]),
        (1, [from, to, 0]),
        (2, [from, to, 0]),
        (3, [0x7FFF_FFFF_8100_0010, to, 0]),
        (4, [0x1FFF_FFFF_8100_0010, to, 0]),
        (5, [from, to, 8]),
        (6, [0x7FFF_FFFF_8100_0010, 0x0008_FFFF_8100_0020, 0]),
        (7, [from, to, 8]),
    ] {
        let cpu = Simulator::new(with_capabilities("skylake", 0x3F, format));
        cpu.set(&[(DEBUGCTL, 1)]);
        let branch = Instruction::at(from, Ring::Kernel).branch(Jump, to);
        for instruction in [branch, branch, branch.mispredicted()] {
            cpu.run(7, Ring::Kernel);
            cpu.execute(instruction);
        }
        let read =
            |slot: u32| [0x680, 0x6C0, 0xDC0].map(|base| cpu.read_msr(base + slot).unwrap_or(0));
        let flag = match format {
            3 | 4 | 6 => [wrong, 0, 0],
            5 | 7 => [0, 0, wrong],
            _ => [0; 3],
        };
        assert_eq!((cpu.get(TOS), read(2)), (3, entry), "format {format}");
        assert_eq!(read(3), [0, 1, 2].map(|part| entry[part] | flag[part]), "format {format}");
    }
}

#[test]
fn architectural_entries_have_types_and_cycles_and_hide_a_filtered_source() {
    let cpu = recording("alderlake-p", &[(DEPTH, 8), (CTL, 0x7F_0005), (DEBUGCTL, 1)]);
    cpu.execute(user(0x10).branch(Far, KERNEL).entering(Ring::Kernel));
    cpu.execute(Instruction::at(KERNEL, Ring::Kernel).branch(Far, 0x14).entering(Ring::User));
    cpu.run(100_000, Ring::User);
    cpu.execute(user(0x20).branch(IndirectCall, 0x30).mispredicted());
    let read = |entry: u32| [0x1500, 0x1600, 0x1200].map(|base| cpu.get(base + entry));
    assert_eq!(
        [0, 1, 2].map(read),
        [[0x20, 0x30, 0x9300_0000_0000_FFFF], [!0, 0x14, 8 << 56], [0; 3]]
    );
    assert!(cpu.read_msr(0x1508).is_err() && cpu.get(DEBUGCTL) == 0);
    assert!(cpu.refusal(DEPTH, 24).contains("does not list"));
    cpu.set(&[(DEPTH, 8)]);
    assert_eq!(sources(&cpu), []);
}

#[test]
fn the_newest_branches_are_kept_however_they_are_batched() {
    for (preset, writes) in ALL {
        let (batched, single) = (recording(preset, writes), recording(preset, writes));
        for (ip, times) in [(1, 1001), (2, 30)] {
            batched.repeat(user(ip).branch(Taken, 9), times);
            (0..times).for_each(|_| single.execute(user(ip).branch(Taken, 9)));
        }
        assert_eq!(sources(&batched), [&[2; 30][..], &[1; 2]].concat());
        assert_eq!(batched.read_msr(TOS), single.read_msr(TOS));
    }
}

#[test]
fn select_suppresses_what_ctl_permits_and_nehalem_is_coarser() {
    for (kind, suppresses, permits) in [
        (Taken, 2, 16),
        (Call, 3, 19),
        (IndirectCall, 4, 20),
        (Return, 5, 21),
        (IndirectJump, 6, 18),
        (Jump, 7, 17),
        (Far, 8, 22),
    ] {
        assert_eq!(
            recorded(recording("skylake", &[(SELECT, 0x1FC ^ 1 << suppresses), (DEBUGCTL, 1)])),
            [kind]
        );
        assert_eq!(recorded(recording("alderlake-e", &[(CTL, 5 | 1 << permits)])), [kind]);
    }
    assert_eq!(recorded(recording("skylake", &[(SELECT, 2), (DEBUGCTL, 1)])), []);
    assert_eq!(recorded(recording("nehalem", &[(SELECT, 0xC0), (DEBUGCTL, 1)])), [Taken, Far]);
}

#[test]
fn a_call_stack_pushes_pops_and_loses_its_oldest_frames() {
    for (preset, writes) in STACKS {
        let cpu = recording(preset, writes);
        let ret = user(0x900).branch(Return, 0x800);
        cpu.repeat(ret, 3);
        (1..=40).for_each(|ip| cpu.execute(user(ip).branch(Call, 0x100)));
        cpu.execute(user(0x50).branch(Call, 0x54));
        cpu.repeat(ret, 29);
        assert_eq!((sources(&cpu), cpu.take_warnings()), (vec![11, 10, 9], vec![]), "{preset}");
    }
}

#[test]
fn a_call_stack_with_another_filter_or_with_freeze_draws_a_warning() {
    let warnings = |preset, writes| recording(preset, writes).take_warnings();
    assert_eq!(warnings("haswell", &[(SELECT, 0x200), (DEBUGCTL, 1)]), [Warning::CallStackFilter]);
    assert_eq!(warnings("alderlake-p", &[(CTL, 0x39_000D)]), [Warning::CallStackFilter]);
    assert_eq!(
        warnings("haswell", &[(SELECT, 0x3C5), (DEBUGCTL, 0x801)]),
        [Warning::CallStackFreezes]
    );
}

#[test]
fn a_pmi_freezes_the_records_at_its_request_in_either_scheme() {
    for (preset, status, debugctl) in [("haswell", 1, 0x800), ("skylake", 1 | 1 << 58, 0x801)] {
        let cpu =
            recording(preset, &[(DEBUGCTL, 0x801), (0x186, 0x51_00C4), (0xC1, -40i32 as u64)]);
        cpu.repeat(user(1).branch(Jump, 9), 39);
        cpu.repeat(user(2).branch(Jump, 9), 10);
        assert_eq!(sources(&cpu)[..2], [2, 1]);
        assert_eq!((cpu.get(STATUS), cpu.get(DEBUGCTL)), (status, debugctl));
        cpu.set(&[(0x390, status), (DEBUGCTL, 0x801)]);
        cpu.execute(user(3).branch(Jump, 9));
        assert_eq!(sources(&cpu)[..2], [3, 2]);
    }
}

#[test]
fn an_interrupt_its_handlers_branches_and_its_return_are_recorded() {
    let driver = Simulator::DRIVER_IP;
    for (select, expected) in [(0, &[driver, driver, driver, 0x14][..]), (1, &[driver])] {
        let cpu = recording("skylake", &[UNMASKED_NMI, (SELECT, select), (DEBUGCTL, 1)]);
        let handle = std::sync::Arc::new(cpu.clone());
        cpu.set_hostility(Hostility::default().access_branches(2));
        cpu.connect(&handle, |cpu, _| _ = cpu.read_lvt());
        cpu.surprise(Surprise::ForeignNmi, Moment::AfterInstructions(1));
        cpu.execute(user(0x10));
        assert_eq!(sources(&cpu), expected);
        assert_eq!(cpu.get(0x6C0 + cpu.get(TOS) as u32), 0x14);
    }
}

#[test]
fn only_a_deep_sleep_wipes_the_records() {
    for (preset, writes) in ALL {
        let cpu = recording(preset, writes);
        cpu.execute(user(1).branch(Jump, 9));
        cpu.idle(100);
        assert_eq!(sources(&cpu), [1]);
        cpu.deep_idle(100);
        cpu.execute(user(2).branch(Jump, 9));
        assert_eq!(sources(&cpu), [2]);
    }
}

#[test]
fn without_tsx_a_format_4_kernel_address_cannot_be_written_back_as_it_was_read() {
    let cpu = recording("haswell", &[(DEBUGCTL, 1)]);
    cpu.execute(Instruction::at(KERNEL, Ring::Kernel).branch(Jump, KERNEL));
    assert!(cpu.refusal(0x681, cpu.get(0x681)).contains("not sign-extended"));
    cpu.set(&[(0x681, cpu.get(0x681) | 3 << 61)]);
    assert!(simulator("skylake").refusal(0x6C0, 1 << 47).contains("not sign-extended"));
}

#[test]
fn intel_pt_takes_the_records_away_on_skylake_and_not_on_ice_lake() {
    for (preset, excludes) in [("skylake", true), ("broadwell", true), ("icelake", false)] {
        let cpu = recording(preset, &[(DEBUGCTL, 1)]);
        let memory = cpu.pin(8192);
        crate::fill(&memory, 0, &[memory.physical().0 + 4096, memory.physical().0 | 1]);
        cpu.execute(user(1).branch(Jump, 9));
        cpu.set(&[(0x560, memory.physical().0), (0x570, 0x2101), (SELECT, 1)]);
        cpu.execute(user(2).branch(Jump, 9));
        cpu.set(&[(0x570, 0x2100)]);
        assert_eq!(sources(&cpu), if excludes { vec![] } else { vec![2, 1] });
        assert_eq!(cpu.get(SELECT), u64::from(!excludes));
        assert_eq!(
            cpu.take_warnings(),
            Vec::from_iter(excludes.then_some(Warning::LbrBesideTrace))
        );
    }
}
