//! The simulator's packets: a few spelt out, and many against libipt.

use crate::libipt::{Decoded, Judge, assert_same_path};
use crate::program::Program;
use crate::trace_registers::*;
use crate::{Registers, bytes, simulator, user};
use pmu_core::{Hardware, PinnedMemory, Ring};
use pmu_sim::{Branch, Hostility, Instruction, Moment, Simulator, Surprise};

/// A trace into one region that is large enough.
struct Traced {
    cpu: Simulator,
    buffer: PinnedMemory,
}

impl Traced {
    fn new(preset: &str, hostility: Hostility, settings: &[(u32, u64)], control: u64) -> Self {
        let cpu = simulator(preset);
        let (table, buffer) = (cpu.pin(4096), cpu.pin(1 << 20));
        crate::fill(&table, 0, &[buffer.physical().0 | 8 << 6, table.physical().0 | 1]);
        cpu.set_hostility(hostility);
        cpu.idle(0x12_3456_789A);
        cpu.set(settings);
        cpu.set(&[(BASE, table.physical().0), (CTL, control | TOPA | ON)]);
        Self { cpu, buffer }
    }

    fn plain(control: u64) -> Self {
        Self::new("sapphirerapids", Hostility::default(), &[], control)
    }

    fn end(&self) -> Vec<u8> {
        stop(&self.cpu);
        assert_eq!(self.cpu.take_warnings(), []);
        bytes(&self.buffer)[..(self.cpu.get(POINTERS) >> 32) as usize].to_vec()
    }

    /// The packets after the first PSB+.
    fn packets(&self) -> Vec<u8> {
        let trace = self.end();
        trace[trace.windows(2).position(|pair| pair == [0x02, 0x23]).unwrap() + 2..].to_vec()
    }

    #[track_caller]
    fn decode(&self, programs: &[&Program]) -> Decoded {
        Judge::default().decode(&self.cpu, &self.end(), programs)
    }
}

/// The liberties in the low four bits of `seed`.
fn liberties(seed: u64) -> Hostility {
    let all =
        [Hostility::deferred_tips, Hostility::padding, Hostility::long_ips, Hostility::long_tnts];
    let taken = (0..).zip(all).filter(|(bit, _)| seed >> bit & 1 == 1);
    taken.fold(Hostility::seeded(seed), |hostility, (_, liberty)| liberty(hostility))
}

fn a_few_branches(cpu: &Simulator) {
    cpu.execute(user(0x1000).branch(Branch::Taken, 0x1010));
    cpu.execute(user(0x1010).branch(Branch::IndirectCall, 0x5_2000));
    cpu.execute(user(0x5_2000).branch(Branch::NotTaken, 0x5_2004));
    cpu.execute(user(0x5_2004).branch(Branch::Return, 0x1014));
}

#[test]
fn a_few_branches_give_the_packets_of_intels_manual() {
    let packets = |hostility, control| {
        let traced = Traced::new("skylake", hostility, &[], USER | BRANCHES | control);
        a_few_branches(&traced.cpu);
        let packets = traced.packets();
        assert_eq!(packets[..5], [0x99, 0x01, 0x31, 0x00, 0x10], "MODE.Exec and TIP.PGE");
        packets[5..].to_vec()
    };
    let (call, end) = ([0x4D, 0x00, 0x20, 0x05, 0x00], [0x5D, 0x14, 0x10, 0x00, 0x00, 0x01]);
    let kind = Hostility::default;
    assert_eq!(packets(kind(), 0), [&[0b110][..], &call, &[0b1010], &end].concat());
    assert_eq!(packets(kind().deferred_tips(), 0), [&[0b11010][..], &call, &end].concat());
    let uncompressed = [0b100, 0x4D, 0x14, 0x10, 0x00, 0x00, 0x3D, 0x14, 0x10, 0x01];
    assert_eq!(packets(kind(), NO_RETC), [&[0b110][..], &call, &uncompressed].concat());
}

#[test]
fn padding_and_long_addresses_make_the_same_branches_longer() {
    let length = |hostility| {
        let traced = Traced::new("skylake", hostility, &[], USER | BRANCHES);
        a_few_branches(&traced.cpu);
        traced.packets().len()
    };
    let kind = Hostility::default;
    assert!(
        length(kind().padding()) > length(kind()) && length(kind().long_ips()) > length(kind())
    );
}

#[test]
fn skylakes_errata_drop_the_address_of_a_direct_exit_and_the_fup_after_an_overflow() {
    let tail = |hostility| {
        let range = [(0x580, 0x1000), (0x581, 0x1FFF)];
        let traced = Traced::new("skylake", hostility, &range, USER | BRANCHES | 1 << 32);
        traced.cpu.surprise(Surprise::TraceOverflow(0), Moment::AfterInstructions(1));
        traced.cpu.execute(user(0x1000));
        traced.cpu.execute(user(0x1004).branch(Branch::Jump, 0x2000));
        let trace = traced.end();
        trace[trace.windows(2).position(|pair| pair == [0x02, 0xF3]).unwrap() + 2..].to_vec()
    };
    assert_eq!(tail(Hostility::default()), [0x7D, 0x04, 0x10, 0, 0, 0, 0, 0x21, 0x00, 0x20]);
    assert_eq!(tail(Hostility::default().trace_errata()), [0x01]);
}

#[test]
fn long_tnt_packets_hold_47_results() {
    let traced = Traced::new("skylake", Hostility::default().long_tnts(), &[], USER | BRANCHES);
    traced.cpu.repeat(user(0x1000).branch(Branch::Taken, 0x1000), 48);
    assert_eq!(traced.packets()[5..14], [0x02, 0xA3, 0xFF, 0xFF, 0xFF, 0xFF, 0xFF, 0xFF, 0b110]);
}

#[test]
fn the_drivers_own_code_is_out_of_context_and_a_new_cr3_is_announced() {
    let hostility = Hostility::default().access_cost(9).access_branches(3);
    let traced = Traced::new("skylake", hostility, &[], KERNEL | BRANCHES);
    traced.cpu.repeat(Instruction::at(0x1000, Ring::Kernel), 2);
    traced.cpu.read_lvt();
    traced.cpu.set_cr3(0x7_6543_2ABC);
    let pip = [0x02, 0x43, 0x00, 0x32, 0x54, 0x76, 0x00, 0x00];
    assert_eq!(traced.packets()[5..], [&[0x3D, 0x08, 0x10, 0x01][..], &pip].concat());
}

#[test]
fn ptwrite_needs_no_branch_packets_and_range_ends_are_inclusive() {
    let range = [(0x580, 0x2000), (0x581, 0x2FFF)];
    let traced = Traced::new("alderlake-p", Hostility::default(), &range, USER | PTW | 1 << 32);
    for (value, ip) in [(1, 0x1FFF), (2, 0x2000), (3, 0x2FFF), (4, 0x3000)] {
        traced.cpu.execute(user(ip).ptwrite_32(value));
    }
    assert_eq!(traced.packets(), [0x02, 0x12, 2, 0, 0, 0, 0x02, 0x12, 3, 0, 0, 0]);
}

#[test]
#[ignore = "needs cc and libipt-dev"]
fn libipt_finds_every_instruction_whatever_liberties_are_taken() {
    let timing = [0, TSC, TSC | MTC, TSC | MTC | CYC, CYC | 3 << 19];
    for seed in 0..80 {
        let options = timing[seed as usize % 5] | [0, 0, NO_RETC][seed as usize % 3];
        let traced = Traced::new("icelake", liberties(seed), &[], USER | BRANCHES | options);
        let mut program = Program::user(seed);
        program.run(&traced.cpu, 12_000);
        assert_same_path(&traced.decode(&[&program]).ips, &program.ran, seed);
    }
}

#[test]
#[ignore = "needs cc and libipt-dev"]
fn libipt_follows_interrupts_between_rings_and_sees_only_the_rings_and_cr3_that_are_traced() {
    for (seed, control) in
        (0..16).zip([USER, KERNEL, USER | KERNEL, USER | KERNEL | CR3].iter().cycle())
    {
        let hostility = liberties(seed).interrupt_cost(3).surprises(200);
        let traced = Traced::new("skylake", hostility, &[(0x572, 0x5000)], control | BRANCHES);
        traced.cpu.on_interrupt(|_| {});
        let mut programs =
            [Program::user(seed), Program::at(Simulator::KERNEL_IP, Ring::Kernel, seed)];
        let (mut random, mut seen) = (fastrand::Rng::with_seed(seed), Vec::new());
        for turn in 0..600 {
            let cr3 = [0x5000, 0x6000][turn / 50 % 2];
            if turn % 50 == 0 {
                traced.cpu.set_cr3(cr3);
            }
            let program = &mut programs[turn % 2];
            program.run(&traced.cpu, random.usize(1..60));
            let is_traced =
                control & [USER, KERNEL][turn % 2] != 0 && (control & CR3 == 0 || cr3 == 0x5000);
            seen.extend(program.ran.drain(..).filter(|_| is_traced));
        }
        assert_same_path(&traced.decode(&programs.each_ref()).ips, &seen, seed);
    }
}

#[test]
#[ignore = "needs cc and libipt-dev"]
fn libipt_sees_what_ran_between_taken_branches_into_and_out_of_a_range() {
    for seed in 0..16 {
        let mut program = Program::user(seed);
        let range = program.base + 200..=program.addresses().end - 200;
        let bounds = [(0x582, *range.start()), (0x583, *range.end())];
        let traced = Traced::new("goldmont", liberties(seed), &bounds, USER | BRANCHES | 1 << 36);
        let (mut is_inside, mut seen) = (false, Vec::new());
        for _ in 0..10_000 {
            let instruction = program.step();
            traced.cpu.execute(instruction);
            seen.extend(is_inside.then_some(instruction.ip));
            if instruction.branch.is_some_and(|kind| kind != Branch::NotTaken) {
                is_inside = range.contains(&instruction.next_ip);
            }
        }
        assert_same_path(&traced.decode(&[&program]).ips, &seen, seed);
    }
}

#[test]
#[ignore = "needs cc and libipt-dev"]
fn libipt_sees_the_trace_end_at_a_stop_range() {
    let bounds = [(0x580, 0x9000), (0x581, 0x9000)];
    let traced = Traced::new("skylake", Hostility::default(), &bounds, USER | BRANCHES | 2 << 32);
    let mut program = Program::user(1);
    program.run(&traced.cpu, 500);
    traced.cpu.execute(user(0x9000));
    program.run(&traced.cpu, 500);
    assert_eq!(traced.cpu.get(STATE) & 0x34, STOPPED);
    let decoded = traced.decode(&[&program]);
    assert_same_path(&decoded.ips, &program.ran[..500], decoded.stops);
    assert_eq!(decoded.stops, 1);
}

#[test]
#[ignore = "needs cc and libipt-dev"]
fn libipt_binds_each_ptwrite_to_its_instruction() {
    for fup in [0, 1 << 5] {
        let (traced, mut program) = (Traced::plain(USER | BRANCHES | PTW | fup), Program::user(2));
        program.run(&traced.cpu, 5000);
        let is_ptwrite =
            |&at: &u64| program.code[(program.ran[at as usize] - program.base) as usize] == 0xF3;
        let decoded = traced.decode(&[&program]);
        assert_same_path(&decoded.ips, &program.ran, fup);
        assert_eq!(decoded.ptwrites, Vec::from_iter((0..5000).filter(is_ptwrite)));
        assert!(decoded.ptwrites.len() > 50);
    }
}

#[test]
#[ignore = "needs cc and libipt-dev"]
fn libipt_goes_on_after_an_overflow_with_the_first_instruction_that_was_not_lost() {
    for seed in 0..32 {
        let has_errata = seed >= 16;
        let hostility = if has_errata { liberties(seed).trace_errata() } else { liberties(seed) };
        let preset = ["icelake", "goldmont"][seed as usize % 2];
        let traced = Traced::new(preset, hostility, &[], USER | BRANCHES | TSC | MTC);
        let mut program = Program::user(seed);
        traced.cpu.surprise(Surprise::TraceOverflow(700), Moment::AfterInstructions(1000));
        program.run(&traced.cpu, 3000);
        let judge = Judge { knows_errata: has_errata, ..Judge::default() };
        let decoded = judge.decode(&traced.cpu, &traced.end(), &[&program]);
        let [gap] = decoded.overflows[..] else { panic!("{:?}", decoded.overflows) };
        assert!((950..1050).contains(&gap), "{gap}");
        assert_same_path(&decoded.ips[..gap], &program.ran[..gap], seed);
        assert_same_path(&decoded.ips[gap..], &program.ran[1700..], seed);
    }
}

#[test]
#[ignore = "needs cc and libipt-dev"]
fn libipt_tells_the_time_to_within_a_period_through_wraps_and_sleeps() {
    // Skylake's time stamp makes 167 ticks to the crystal's one, and Goldmont's 57.
    for (preset, mtc_frequency, cycles, error) in
        [("goldmont", 0, 0, 57), ("skylake", 3, 0, 8 * 167), ("skylake", 3, CYC, 0)]
    {
        let control = USER | BRANCHES | TSC | MTC | cycles | mtc_frequency << 14 | 5 << 24;
        let traced = Traced::new(preset, Hostility::default(), &[], control);
        let (mut program, mut times) = (Program::user(3), Vec::new());
        for step in 0..40_000 {
            traced.cpu.idle(if step == 20_000 { 10_000_000 } else { 9 });
            program.run(&traced.cpu, 1);
            times.push(traced.cpu.timestamp());
        }
        let judge = Judge { mtc_frequency, ..Judge::default() };
        let decoded = judge.decode(&traced.cpu, &traced.end(), &[&program]);
        assert_same_path(&decoded.ips, &program.ran, preset);
        // Time is told only with packets, which can be some dozens of instructions apart.
        for (index, time) in decoded.times.iter().enumerate().take(39_900).skip(100) {
            let window = times[index - 100] - error..=times[index + 100];
            assert!(window.contains(time), "{preset}, {index}: {time} is not in {window:?}");
        }
    }
}
