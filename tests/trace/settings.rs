//! Filters and packets, and the settings that a processor does not offer.

use crate::bench::*;
use crate::program::Program;
use pmu_core::TraceMode::{Stream, UntilFull};
use pmu_core::{
    Hardware, NoTrace, Options, PhysicalAddress, PinnedMemory, Ring, TraceConfig, TraceMode,
    TraceStatus,
};
use pmu_pt::{EventKind, Listing};
use pmu_sim::{Instruction, MsrLie, Simulator};
use pmu_tests::{Rig, machine};

const PLAIN: TraceConfig = TraceConfig::new(UntilFull);
const RING: TraceConfig = TraceConfig::new(TraceMode::Ring);

#[test]
fn what_cpuid_does_not_offer_is_refused_before_it_can_fault() {
    let three_ranges = PLAIN.only_in(1..=2).only_in(3..=4).stop_in(5..=6);
    let no_cr3 = machine("skylake").with_cpuid(0x14, 0, |leaf| leaf.ebx &= !1);
    let only_ranges = machine("skylake").with_cpuid(0x14, 0, |leaf| leaf.ecx = 4);
    for (machine, config, reason) in [
        (machine("haswell"), PLAIN, "does not offer Intel PT"),
        (machine("kvm-v2"), PLAIN, "does not offer Intel PT"),
        (machine("skylake").with_lying_msr(0x570, MsrLie::Faults), PLAIN, "does not offer"),
        (machine("broadwell"), PLAIN.mtc(0), "no MTC"),
        (machine("broadwell"), PLAIN.cyc(0), "no CYC"),
        (machine("broadwell"), PLAIN.psb_period(0), "PSB period"),
        (machine("broadwell"), PLAIN.only_in(1..=2), "only 0 address ranges"),
        (machine("broadwell"), PLAIN.branches(false), "without branches"),
        (machine("broadwell"), RING.single_range(), "no single-range"),
        (machine("skylake"), PLAIN.ptwrite(true), "no PTWRITE"),
        (machine("skylake"), PLAIN.mtc(1), "MTC period; bit n of 0x249"),
        (machine("skylake"), PLAIN.mtc(200), "MTC period"),
        (machine("skylake"), PLAIN.cyc(14), "CYC threshold"),
        (machine("skylake"), PLAIN.psb_period(6), "PSB period"),
        (machine("skylake"), three_ranges, "only 2 address ranges"),
        (machine("skylake"), PLAIN.only_in(1 << 50..=1 << 51), "no canonical address"),
        (machine("skylake"), PLAIN.single_range(), "only for a ring"),
        (no_cr3, PLAIN.cr3(0x1000), "CR3"),
        (only_ranges, PLAIN, "table of regions"),
    ] {
        let refusal = Rig::on(machine).try_trace(config, 16 * KIB).unwrap_err().to_string();
        assert!(refusal.contains(reason), "{refusal}");
    }
}

#[test]
fn a_ring_always_holds_a_psb() {
    let rig = Rig::new("skylake");
    assert_eq!(rig.try_trace(RING.psb_period(3), 16 * KIB).unwrap_err(), NoTrace::PsbPeriodTooLong);
    assert_eq!(rig.try_trace(RING.psb_period(2), 16 * KIB).unwrap().control() >> 24 & 0xF, 2);
    let period = |size| rig.try_trace(RING, size).unwrap().control() >> 24 & 0xF;
    assert_eq!([4, 16, 1024].map(|size| period(size * KIB)), [0, 1, 3]);
}

#[test]
fn memory_that_the_processor_cannot_use_is_refused() {
    let rig =
        Rig::on(
            machine("skylake")
                .with_cpuid(0x8000_0000, 0, |leaf| leaf.eax = 0x8000_0008)
                .with_cpuid(0x8000_0008, 0, |leaf| leaf.eax = 0x3027),
        );
    let refusal = |memory| cause(rig.pmu.new_trace(PLAIN, memory).unwrap_err());
    for bytes in [0, 8, 8 * KIB] {
        assert_eq!(refusal(rig.cpu.pin(bytes)), NoTrace::MemoryTooSmall(12 * KIB));
    }
    for physical in [1 << 39, 0x1_0080, !0xFFF] {
        // SAFETY: the address is false, which the driver must see before it is used.
        let memory =
            unsafe { PinnedMemory::new(rig.cpu.pin(64 * KIB).words(), PhysicalAddress(physical)) };
        assert_eq!(refusal(memory), NoTrace::BadPhysicalAddress);
    }
}

#[test]
fn a_cpu_has_one_trace_and_a_stream_needs_the_pmi() {
    let rig = Rig::with(machine("icelake"), Options::new());
    let start =
        |config| rig.pmu.start_trace(rig.try_trace(config, 16 * KIB).unwrap()).map_err(cause);
    assert_eq!(rig.pmu.stop_trace().map_err(cause).unwrap_err(), NoTrace::NotOn);
    assert_eq!(start(TraceConfig::new(Stream)), Err(NoTrace::NeedsPmi));
    assert_eq!([start(RING), start(RING)], [Ok(()), Err(NoTrace::AlreadyOn)]);
}

/// Runs a user's program under two page tables and a kernel's, in turns. Returns the listing, and
/// what ran in each turn: of the user, the kernel, the user under the other tables, and so on.
fn in_turns(preset: &str, config: TraceConfig) -> (Listing, Vec<Vec<u64>>) {
    let rig = Rig::new(preset);
    let mut programs = [Program::user(1), Program::at(Simulator::KERNEL_IP, Ring::Kernel, 2)];
    rig.start(config, 64 * KIB);
    let turns = Vec::from_iter((0..40).map(|turn| {
        rig.cpu.set_cr3([0x5000, 0x6000][turn / 2 % 2]);
        programs[turn % 2].run(&rig.cpu, 100);
        std::mem::take(&mut programs[turn % 2].ran)
    }));
    (decode(&rig.stop(), &programs.each_ref()), turns)
}

#[test]
fn the_filters_by_ring_cr3_and_address_keep_what_they_name() {
    let user = Simulator::USER_IP;
    for (preset, config, kept) in [
        ("broadwell", PLAIN, &[0, 1, 2, 3][..]),
        ("broadwell", PLAIN.user_only(), &[0, 2]),
        ("broadwell", PLAIN.kernel_only(), &[1, 3]),
        ("broadwell", PLAIN.cr3(0x6018), &[2, 3]),
        ("skylake", PLAIN.only_in(user..=user + 0xFFF), &[0, 2]),
        ("skylake", PLAIN.only_in(1..=2).only_in(Simulator::KERNEL_IP..=!0).cr3(0x5000), &[1]),
    ] {
        let (listing, turns) = in_turns(preset, config);
        let seen = (0..).zip(turns).filter(|(turn, _)| kept.contains(&(turn % 4)));
        assert_exact(&listing, &Vec::from_iter(seen.flat_map(|(_, ran)| ran)), config);
    }
}

#[test]
fn range_ends_are_inclusive_and_are_made_canonical() {
    let rig = Rig::new("alderlake-e");
    let config =
        PLAIN.branches(false).ptwrite(true).only_in(0x2000..=0x2FFF).only_in(1 << 46..=1 << 63);
    rig.start(config, 4 * KIB);
    let ips = [0x1FFF, 0x2000, 0x2FFF, 0x3000, (1 << 47) - 1];
    ips.iter().for_each(|&ip| rig.cpu.execute(Instruction::at(ip, Ring::User).ptwrite(ip)));
    let trace = rig.stop();
    assert_eq!(Vec::from_iter(trace.ranges()), [0x2000..=0x2FFF, 1 << 46..=(1 << 47) - 1]);
    assert_eq!(ptwrites(&decode(&trace, &[])), [ips[1], ips[2], ips[4]]);
}

#[test]
fn a_stop_range_ends_the_trace_for_good() {
    for mode in [UntilFull, TraceMode::Ring, Stream] {
        let (rig, mut program) = (Rig::new("icelake"), Program::user(3));
        rig.start(TraceConfig::new(mode).stop_in(0x9000..=0x9FFF), 16 * KIB);
        program.run(&rig.cpu, 1000);
        rig.cpu.execute(Instruction::at(0x9000, Ring::User));
        for _ in 0..2 {
            program.run(&rig.cpu, 1000);
            assert_eq!(rig.pmu.with_trace(|trace| trace.status()), Ok(TraceStatus::Stopped));
        }
        assert_exact(&decode(&rig.stop(), &[&program]), &program.ran[..1000], mode);
    }
}

fn ptwrites(listing: &Listing) -> Vec<u64> {
    let payload =
        |kind| if let EventKind::PtWrite { payload, .. } = kind { Some(payload) } else { None };
    listing.events.iter().filter_map(|(_, event)| payload(event.kind)).collect()
}

#[test]
fn ptwrites_come_after_their_instructions_and_compression_saves_bytes() {
    let run = |config| {
        let (rig, mut program) = (Rig::new("sapphirerapids"), Program::user(4));
        rig.start(config, 64 * KIB);
        program.run(&rig.cpu, 5000);
        let trace = rig.stop();
        let listing = decode(&trace, &[&program]);
        assert_exact(&listing, &program.ran, config);
        (listing, trace.positions().end)
    };
    assert!(run(PLAIN).1 < run(PLAIN.return_compression(false)).1);
    assert_eq!(ptwrites(&run(PLAIN).0), [0u64; 0]);
    for (listing, _) in [run(PLAIN.ptwrite(true)), run(PLAIN.ptwrite(true).ptwrite_ip(true))] {
        let events = listing.events.iter().filter(|(_, event)| event.kind.name() == "ptwrite");
        assert_eq!(
            ptwrites(&listing),
            Vec::from_iter(events.map(|(before, _)| *before as u64 - 1))
        );
        assert!(ptwrites(&listing).len() > 50);
    }
}

#[test]
fn a_trace_carries_what_a_decoder_needs_to_tell_the_time() {
    // 77 ticks of the time stamp to 2 of the crystal.
    let machine = machine("sapphirerapids").with_cpuid(0x15, 0, |leaf| leaf.ebx = 77);
    for (config, error) in [(PLAIN.mtc(3), 8 * 39), (PLAIN.mtc(0), 39), (PLAIN.mtc(6).cyc(0), 40)] {
        let (rig, mut program) = (Rig::on(machine.clone()), Program::user(5));
        rig.cpu.idle(1 << 40);
        rig.start(config.ptwrite(true).psb_period(5), 256 * KIB);
        let times = Vec::from_iter((0..20_000).map(|_| {
            rig.cpu.idle(20);
            program.run(&rig.cpu, 1);
            rig.cpu.timestamp()
        }));
        let trace = rig.stop();
        assert_eq!((trace.source().model, trace.source().tsc_to_crystal), (0x8F, Some((77, 2))));
        let listing = decode(&trace, &[&program]);
        assert_exact(&listing, &program.ran, config);
        for (before, event) in listing.events.iter().filter(|(_, it)| it.kind.name() == "ptwrite") {
            let (told, truth) = (event.time.unwrap(), times[before - 1]);
            assert!(told.abs_diff(truth) <= error, "{config:?}, {before}: {told} for {truth}");
        }
    }
    let rig = Rig::new("skylake");
    rig.start(PLAIN.tsc(false), 4 * KIB);
    let mut program = Program::user(5);
    program.run(&rig.cpu, 100);
    assert!(decode(&rig.stop(), &[&program]).events.iter().all(|(_, event)| event.time.is_none()));
}

#[test]
fn a_plain_trace_needs_none_of_the_optional_features() {
    let rig = Rig::on(machine("skylake").with_cpuid(0x14, 0, |leaf| leaf.ebx = 0));
    let mut program = Program::user(1);
    rig.start(PLAIN, 16 * KIB);
    program.run(&rig.cpu, 1000);
    assert_exact(&decode(&rig.stop(), &[&program]), &program.ran, "no features");
}

#[test]
fn each_setting_has_the_bits_that_intel_gives_it() {
    let rig = Rig::new("alderlake-n");
    // OS, User, ToPA, TSCEn and BranchEn are 0x250C.
    for (config, control) in [
        (PLAIN, 0x250C),
        (PLAIN.tsc(true).kernel_only().user_only(), 0x2508),
        (PLAIN.mtc(3).cyc(2), 0x10_E70E),
        (PLAIN.ptwrite_ip(true).cr3(0x1000), 0x35AC),
        (PLAIN.only_in(1..=1).stop_in(2..=3), 0x21_0000_250C),
        (PLAIN.tnt(true).event_trace(false).return_compression(false), 0x2D0C),
    ] {
        assert_eq!(rig.try_trace(config, 4 * KIB).unwrap().control(), control, "{config:?}");
    }
    let memory = [0, 4096, 4097, 8192].map(|log| PLAIN.code_log(log).memory_for(4 * KIB) / KIB);
    assert_eq!(memory, [12, 12, 16, 16]);
    let too_small = rig.try_trace(TraceConfig::new(Stream), 4 * KIB).unwrap_err();
    assert_eq!(too_small, NoTrace::MemoryTooSmall(16 * KIB));
    assert!(rig.try_trace(PLAIN.psb_period(5), 4 * KIB).is_ok());
}

#[test]
fn a_trace_knows_the_address_width_and_the_clocks_of_its_processor() {
    for (bits, crystal, first) in [(48, (0, 2), !0 << 47), (57, (77, 0), 1 << 50)] {
        let machine = machine("icelake")
            .with_cpuid(0x8000_0000, 0, |leaf| leaf.eax = 0x8000_0008)
            .with_cpuid(0x8000_0008, 0, |leaf| leaf.eax = bits << 8 | 46)
            .with_cpuid(0x15, 0, |leaf| (leaf.ebx, leaf.eax) = crystal);
        let rig = Rig::on(machine);
        let trace = rig.try_trace(PLAIN.only_in(1 << 50..=!0), 4 * KIB).unwrap();
        assert_eq!(Vec::from_iter(trace.ranges()), [first..=!0]);
        let (source, ratio) = (trace.source(), rig.msr(0xCE).to_le_bytes()[1]);
        assert_eq!((source.tsc_to_crystal, source.nominal_ratio), (None, Some(ratio)));
    }
}

#[test]
fn a_ring_takes_the_kind_of_output_that_the_processor_has() {
    for (outputs, size, has_table) in [(0b100, 16, 0), (0b011, 4, 1)] {
        let rig = Rig::on(machine("icelake").with_cpuid(0x14, 0, |leaf| leaf.ecx = outputs));
        let found = rig.msr(0x560);
        rig.start(RING, size * KIB);
        let mut trace = rig.pmu.shut_down().unwrap().trace.unwrap();
        assert_eq!((trace.control() >> 8 & 1, rig.msr(0x560)), (has_table, found));
        assert!(trace.take_reader().is_none() && trace.into_memory(None).is_some());
    }
}
