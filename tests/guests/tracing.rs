//! A guest's own Intel PT, and the host's trace of a guest.

use crate::ept::*;
use crate::libipt::{Judge, assert_same_path};
use crate::program::Program;
use crate::vm::*;
use pmu_core::vpmu::{GuestFault, GuestPmi, Mode};
use pmu_core::{Ring, TraceConfig, TraceMode};
use pmu_pt::packet::{Packet, Packets};
use pmu_pt::{Code, Decoder, EventKind, Image, Listing, Options};
use pmu_sim::vmx::{Step, field};
use pmu_sim::{Branch, Instruction, Simulator};
use pmu_tests::Rig;

const VMCS: u64 = 0x7_7777_7000;

fn rigs() -> impl Iterator<Item = (&'static str, Rig, Mode)> {
    let presets = ["icelake", "alderlake-e", "pantherlake-p"];
    presets.into_iter().flat_map(|preset| MODES.map(|mode| (preset, Rig::new(preset), mode)))
}

fn decode(image: &Image, trace: &[u8]) -> Vec<u64> {
    let mut listing = Listing::default();
    Decoder::new(image, &Options::default()).decode(trace, &mut listing);
    let error = listing.events.iter().find(|it| matches!(it.1.kind, EventKind::Error(_)));
    assert!(error.is_none(), "{error:?}");
    listing.addresses
}

fn image_of(program: &Program) -> Image {
    Image::from_iter([Code::new(program.base, &program.code[..])])
}

/// Runs so many stretches of the program, each of which ends in a VM exit.
fn run(guest: &mut EptVm<'_>, program: &mut Program, stretches: usize) {
    for stretch in 0..stretches {
        (0..stretch * 7 % 200).for_each(|_| guest.vm.vcpu.guest.push(Step::Run(program.step(), 1)));
        guest.vm.user(0);
    }
}

fn start_hosts(rig: &Rig, config: TraceConfig) {
    let trace = rig.pmu.new_trace(config, rig.cpu.pin(config.memory_for(1 << 18))).unwrap();
    rig.pmu.start_trace(trace).unwrap();
}

fn hosts_bytes(rig: &Rig) -> Vec<u8> {
    rig.pmu.with_trace(|trace| trace.bytes().collect()).unwrap()
}

/// A guest traces itself beside a host that does too, and moves to another machine halfway.
fn guests_trace(preset: &str, rig: &Rig, mode: Mode) -> (Vec<u8>, Program) {
    let (mut guest, other) = (EptVm::new(rig, mode), Rig::new(preset));
    let (mut program, mut hosts) = (Program::at(GUEST_IP, Ring::User, 1), Program::user(2));
    start_hosts(rig, TraceConfig::new(TraceMode::UntilFull).with_guests());
    guest.vm.vcpu.vmcs.address = VMCS;
    guest.write(LVT, 0x400);
    guest.start_trace();
    for _ in 0..3 {
        run(&mut guest, &mut program, 30);
        hosts.run(&rig.cpu, 500);
    }
    assert_same_path(&decode(&image_of(&hosts), &hosts_bytes(rig)), &hosts.ran, preset);
    assert_eq!(
        (guest.read(STATUS), &guest.vm.pmis[..]),
        (1 << 55, &[GuestPmi::Nmi][..]),
        "{preset}"
    );
    let mut moved = guest.moved_to(&other);
    run(&mut moved, &mut program, 30);
    (moved.stop_trace(), program)
}

#[test]
fn a_guests_trace_has_all_that_it_ran_and_nothing_of_the_hosts() {
    for (preset, rig, mode) in rigs() {
        let (trace, program) = guests_trace(preset, &rig, mode);
        assert_same_path(&decode(&image_of(&program), &trace), &program.ran, (preset, mode));
        let shows_vmx = |(_, packet)| {
            matches!(packet, Ok(Packet::Vmcs(_) | Packet::Pip { non_root: true, .. }))
        };
        assert!(!Packets::new(&trace, &Options::default()).any(shows_vmx));
    }
}

#[test]
#[ignore = "needs cc and libipt-dev"]
fn libipt_decodes_a_guests_trace_and_the_hosts_trace_of_a_guest() {
    let rig = Rig::new("icelake");
    let (trace, program) = guests_trace("icelake", &rig, Mode::PassThrough);
    assert_same_path(
        &Judge::default().decode(&rig.cpu, &trace, &[&program]).ips,
        &program.ran,
        "guest",
    );

    // This judge has one address space, so here each program has addresses of its own.
    let rig = Rig::new("icelake");
    let (trace, programs, ran) = trace_of_host_and_guests(&rig, 0x10_0000);
    assert_same_path(
        &Judge::default().decode(&rig.cpu, &trace, &programs.each_ref()).ips,
        &ran,
        "host",
    );
}

/// The host and two guests take turns. Gives the trace, their programs, and all that has run.
fn trace_of_host_and_guests(rig: &Rig, distance: u64) -> (Vec<u8>, [Program; 3], Vec<u64>) {
    let mut programs =
        [0, 1, 2].map(|it| Program::at(Simulator::USER_IP + it * distance, Ring::User, it));
    let mut guests = [1, 2].map(|number| {
        let mut guest = EptVm::new(rig, Mode::Emulated);
        guest.vm.vcpu.vmcs.address = VMCS + (number << 12);
        guest.vm.vcpu.vmcs.write(field::GUEST_CR3, 0x5000);
        guest
    });
    start_hosts(rig, TraceConfig::new(TraceMode::UntilFull).psb_period(0).with_guests());
    let mut ran = Vec::new();
    for turn in 0..40 {
        let (number, before) = (turn % 3, programs[turn % 3].ran.len());
        match number {
            0 => programs[0].run(&rig.cpu, 300),
            _ => run(&mut guests[number - 1], &mut programs[number], 12),
        }
        ran.extend(&programs[number].ran[before..]);
    }
    (hosts_bytes(rig), programs, ran)
}

#[test]
fn the_decoder_follows_the_hosts_trace_into_guests_with_other_code_at_the_same_addresses() {
    for (preset, rig, _) in rigs().step_by(2) {
        let (trace, programs, ran) = trace_of_host_and_guests(&rig, 0);
        let mut image = Image::from_iter(
            (0..)
                .zip(&programs)
                .map(|(space, it)| Code::new(it.base, &it.code[..]).in_space(space)),
        );
        image.follow_guests(0, &trace, &Options::default(), |guest| {
            assert_eq!(guest.cr3, 0x5000);
            ((guest.vmcs.unwrap() - VMCS) >> 12) as u32
        });
        assert!(trace.len() > 3 * 2048, "there are too few PSBs");
        assert_same_path(&decode(&image, &trace), &ran, preset);
    }
}

#[test]
fn a_full_buffer_stops_a_guests_trace_as_it_does_on_a_bare_processor() {
    for (preset, rig, mode) in rigs() {
        fn scene(kernel: &mut impl Kernel) -> [u64; 3] {
            kernel.start_trace();
            while kernel.read(TRACE_STATUS) & 4 != 0 {
                kernel.repeat(
                    Instruction::at(GUEST_IP, Ring::User).branch(Branch::IndirectJump, GUEST_IP),
                    500,
                );
            }
            kernel.stop_trace();
            [kernel.read(TRACE_STATUS) & 0xFF, kernel.read(OUTPUT_POINTERS), kernel.read(STATUS)]
        }
        assert_eq!(scene(&mut EptVm::new(&rig, mode)), scene(&mut Bare::new(preset)), "{preset}");
    }
}

#[test]
fn a_guest_is_refused_what_the_processor_would_refuse_and_what_would_tell_of_the_host() {
    use GuestFault::*;
    let rig = Rig::new("pantherlake-p");
    let mut guest = EptVm::new(&rig, Mode::Emulated);
    let policy = *guest.vm.vcpu.vpmu.policy();
    for (msr, value, fault) in [
        (TRACE_CTL, 1 << 4, Reserved(1 << 4)),
        (TRACE_CTL, 1 << 6, Reserved(1 << 6)),
        (TRACE_CTL, 1 << 56, Reserved(1 << 56)),
        (TRACE_CTL, 1 << 40, Reserved(1 << 40)),
        (TRACE_CTL, 3 << 32, NotListed),
        (TRACE_CTL, 1 << 14, NotListed),
        (OUTPUT_BASE, 0x40, Reserved(0x40)),
        (OUTPUT_BASE, 1 << 52, Reserved(1 << 52)),
        (0x580, 1 << 60, NotCanonical),
        (0x584, 0, Absent),
    ] {
        assert_eq!(policy.check_write(msr, value), Err(fault), "{msr:#x}, {value:#x}");
    }
    guest.start_trace();
    let vpmu = &mut guest.vm.vcpu.vpmu;
    for (msr, value) in [(TRACE_CTL, 0x2505), (OUTPUT_BASE, 0), (TRACE_STATUS, 0)] {
        assert_eq!(vpmu.write_msr(&rig.pmu, msr, value), Err(Tracing));
        assert_eq!(vpmu.host_write_msr(&rig.pmu, msr, value), Ok(()));
    }
}

#[test]
fn a_guests_filters_are_loaded_and_show_in_its_status() {
    let rig = Rig::new("icelake");
    let filters = [(0x572, 0x5000), (0x582, GUEST_IP), (0x583, GUEST_IP + 64)];
    // TriggerEn is 4, ContextEn 2 and FilterEn 1.
    for (control, status) in [(0x10D, 7), (0x109, 5), (2 << 36 | 0x10D, 7), (1 << 36 | 0x18D, 4)] {
        let mut guest = EptVm::new(&rig, Mode::Emulated);
        guest.start_trace();
        guest.stop_trace();
        filters.into_iter().for_each(|(msr, value)| guest.write(msr, value));
        [control; 2].into_iter().for_each(|value| guest.write(TRACE_CTL, value));
        assert_eq!(guest.read(TRACE_STATUS) & 0xFF, status, "{control:#x}");
    }
    assert_eq!(filters.map(|(msr, _)| (msr, rig.msr(msr))), filters);
}

#[test]
fn a_guest_sees_its_trace_move_to_the_next_table() {
    let rig = Rig::new("icelake");
    let mut guest = EptVm::new(&rig, Mode::Emulated);
    // The second entry is an END, which points to a table at the start of the memory.
    for (offset, entry) in [(TOPA, PACKETS), (TOPA + 8, 1), (0, PACKETS + 4096)] {
        guest.poke(offset, RAM + entry);
    }
    guest.write(OUTPUT_BASE, RAM + TOPA);
    guest.write(OUTPUT_POINTERS, 4090 << 32);
    guest.write(TRACE_CTL, 0x250D);
    guest.vm.branches(GUEST_IP, 50);
    assert_eq!(guest.read(OUTPUT_BASE), RAM);
}
