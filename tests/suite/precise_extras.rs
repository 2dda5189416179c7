//! The rarer parts of precise samples, and precision on older cores.

use pmu_core::{BranchFilter, TraceConfig, TraceMode};
use pmu_core::{
    Details, Error, Event, LargeDetails, MemoryLevel, Precision, Refusal, RegisterSet, Ring,
    SampleFlags,
};
use pmu_pt::packet::{Packet, Packets};
use pmu_sim::{Branch, Instruction, Machine, WideRegisters};
use pmu_tests::{Rig, machine};

const LOADS: Event = Event::raw(0x81D0).user_only();
const PSB: [u8; 4] = [0x02, 0x82, 0x02, 0x82];

fn large<const N: usize>(rig: &Rig<N>) -> Vec<LargeDetails> {
    rig.pmu.flush().unwrap();
    let mut details = LargeDetails::with_room();
    std::iter::from_fn(|| rig.pmu.next_sample(&mut details).map(|_| details.clone())).collect()
}

#[test]
fn a_sample_has_the_retire_latency_of_its_own_instruction() {
    for preset in ["graniterapids", "lunarlake-p", "pantherlake-p"] {
        let rig = Rig::new(preset);
        rig.enable_pebs(64 << 10);
        rig.open(Event::INSTRUCTIONS.user_only().period(131).with_retire_latency());
        (1..2000).for_each(|n| {
            rig.cpu.execute(Instruction::at(16 * n, Ring::User).retiring_after(n as u16))
        });
        let samples = rig.detailed();
        assert_eq!(samples.len(), 15, "{preset}");
        for (sample, details) in samples {
            assert_eq!(
                details.retire_latency().map(u64::from),
                Some(sample.interrupted.unwrap().ip / 16)
            );
        }
    }
    let rig = Rig::new("sapphirerapids");
    rig.enable_pebs(64 << 10);
    assert_eq!(rig.refusal(LOADS.period(131).with_retire_latency()), Refusal::NotInRecords);
}

#[test]
fn a_physical_address_is_looked_up_before_its_page_can_change_and_only_for_the_privileged() {
    let event = LOADS.period(130).with_physical_address();
    let plain = Rig::new("icelake");
    plain.enable_pebs(64 << 10);
    assert_eq!(plain.refusal(event.privileged()), Refusal::NeedsPhysicalAddresses);
    let rig = Rig::with(
        machine("icelake"),
        Rig::options().physical_addresses(&|it| (it < 0x9000).then_some(it + 0x7000_0000)),
    );
    rig.enable_pebs(64 << 10);
    assert_eq!(rig.refusal(event), Refusal::NeedsPrivilege);
    rig.open(event.privileged());
    [0x8008, 0x9008].into_iter().for_each(|address| {
        rig.cpu.repeat(Instruction::at(0x1000, Ring::User).load_from(address), 130)
    });
    assert_eq!(rig.interrupts().len(), 2);
    let found = Vec::from_iter(rig.detailed().iter().map(|(_, it)| it.physical_address()));
    assert_eq!(found, [Some(0x7000_8008), None]);
}

#[test]
fn every_set_of_registers_is_found_among_the_others() {
    use RegisterSet::*;
    let wide = WideRegisters::default();
    let all: [(_, &[u64]); 5] = [
        (YmmHigh, &wide.ymm_upper),
        (Apx, &wide.apx),
        (Opmask, &wide.opmask),
        (ZmmHigh, &wide.zmm_upper),
        (Zmm16To31, &wide.high_zmm),
    ];
    for chosen in 1..32 {
        let rig =
            Rig::on(machine("pantherlake-p").with_cpuid(0x23, 4, |leaf| leaf.ebx |= 0xE8_0000));
        rig.enable_pebs(64 << 10);
        rig.pmu.enable_lbr().unwrap();
        let is_chosen = |at: usize| chosen >> at & 1 == 1;
        let sets = all.iter().enumerate().filter(|(at, _)| is_chosen(*at));
        let event = Event::BRANCHES
            .user_only()
            .period(130)
            .with_branches(BranchFilter::ANY)
            .with_retire_latency();
        rig.open(sets.fold(event, |event, (_, (set, _))| event.with_register_set(*set)));
        // The processor marks them as not written until the script has given them values.
        rig.branches(130);
        rig.cpu.set_wide_registers(wide.clone());
        rig.branches(260);
        rig.pmu.flush().unwrap();
        let mut small = Details::new();
        rig.pmu.next_sample(&mut small).unwrap();
        assert!(
            all.iter().all(|(set, _)| small.register_set(*set).is_none()) && !small.lacks_room()
        );
        rig.pmu.next_sample(&mut small).unwrap();
        assert!(small.retire_latency().is_some() && (small.lacks_room() || !is_chosen(4)));
        let [details] = &large(&rig)[..] else { panic!() };
        for (at, (set, words)) in all.iter().enumerate() {
            assert_eq!(details.register_set(*set), is_chosen(at).then_some(*words), "{chosen:#b}");
        }
        assert!(details.branches().len() == 32 && details.xmm().is_some() && !details.lacks_room());
    }
    let rig = Rig::new("pantherlake-p");
    rig.enable_pebs(64 << 10);
    assert_eq!(rig.refusal(LOADS.period(130).with_register_set(Apx)), Refusal::NotInRecords);
}

#[test]
fn cycles_with_the_least_skid_come_a_period_apart_from_ivy_bridge_to_skylake() {
    for preset in ["haswell", "broadwell", "skylake"] {
        let rig = Rig::new(preset);
        rig.enable_pebs(64 << 10);
        let id = rig.open(Event::CYCLES.user_only().period(1024).precise(Precision::LeastSkid));
        (1..=4100).for_each(|n| rig.cpu.execute(Instruction::at(16 * n, Ring::User)));
        assert_eq!(rig.msr(0x187) & 0xFF80_FFFF, 0x1080_01C0, "{preset}");
        let places =
            Vec::from_iter(rig.detailed().iter().map(|(it, _)| it.interrupted.unwrap().ip / 16));
        assert_eq!((places, rig.exact(id)), (vec![1024, 2048, 3072, 4096], 4100), "{preset}");
    }
}

#[test]
fn before_haswell_the_lbr_leads_back_to_the_cause_even_past_later_branches() {
    // Three blocks of instructions with several lengths, which jump to each other.
    const LENGTHS: [u8; 4] = [3, 1, 7, 2];
    fn length_at(address: u64) -> Option<u8> {
        [0, 3, 4, 11].iter().position(|start| address & 0xFFF == *start).map(|at| LENGTHS[at])
    }
    let program = Vec::from_iter((0..12).map(|n: usize| {
        let ip = 0x1_0000 * (1 + n as u64 / 4) + [0, 3, 4, 11][n % 4];
        let plain = Instruction::at(ip, Ring::User).of_length(LENGTHS[n % 4]);
        if n % 4 == 3 {
            plain.branch(Branch::Jump, 0x1_0000 * (1 + (n as u64 / 4 + 1) % 3))
        } else {
            plain
        }
    }));
    let event = Event::INSTRUCTIONS.user_only().period(133).precise(Precision::ExactIp);
    for (preset, skid) in [("ivybridge", 0), ("ivybridge", 6), ("nehalem", 6)] {
        let without = Rig::new(preset);
        without.enable_pebs(64 << 10);
        assert_eq!(without.refusal(event), Refusal::NoExactIp);
        without.pmu.enable_lbr().unwrap();
        assert_eq!(without.refusal(event.with_branches(BranchFilter::ANY)), Refusal::NoExactIp);
        let rig =
            Rig::with(machine(preset), Rig::options().instruction_length(&length_at)).skid(skid);
        rig.enable_pebs(64 << 10);
        assert_eq!(rig.refusal(event), Refusal::NeedsLbr);
        rig.pmu.enable_lbr().unwrap();
        rig.open(event);
        program.iter().cycle().take(133 * 24 + 10).for_each(|it| rig.cpu.execute(*it));
        let samples = rig.detailed();
        assert_eq!(samples.len(), 24);
        for (sample, details) in samples {
            let cause = program[(sample.count as usize - 1) % 12].ip;
            assert_eq!(sample.interrupted.unwrap().ip, cause, "{preset}, skid {skid}");
            assert!(sample.flags.contains(SampleFlags::EXACT_IP) && details.branches().len() == 0);
        }
    }
}

fn trace<const N: usize>(rig: &Rig<N>, config: TraceConfig) {
    rig.pmu
        .start_trace(rig.pmu.new_trace(config, rig.cpu.pin(config.memory_for(1 << 16))).unwrap())
        .unwrap();
}

fn indirect_jumps<const N: usize>(rig: &Rig<N>, times: u64) {
    (1..=times).for_each(|n| {
        rig.cpu.execute(
            Instruction::at(n << 12, Ring::User).branch(Branch::IndirectJump, (n + 1) << 12),
        )
    });
}

#[test]
fn a_sample_has_the_end_of_the_trace_unless_that_would_show_the_kernel() {
    let event = Event::BRANCHES.user_only().period(3000).with_trace(4099);
    let ring = TraceConfig::new(TraceMode::Ring).psb_period(0);
    for precision in [Precision::None, Precision::Record] {
        let rig = Rig::<4096>::sized(machine("icelake"), Rig::options());
        rig.enable_pebs(64 << 10);
        assert_eq!(rig.refusal(event), Refusal::NeedsTrace);
        trace(&rig, ring.user_only());
        rig.open(event.precise(precision));
        indirect_jumps(&rig, 3000);
        let whole = rig.pmu.with_trace(|trace| Vec::from_iter(trace.bytes())).unwrap();
        let stretch = Vec::from_iter(large(&rig)[0].trace().unwrap());
        assert!(stretch.len() == 4099 && stretch.windows(4).any(|it| it == PSB));
        let start = whole.windows(4099).rposition(|it| it == stretch).unwrap();
        assert!(whole.len() - (start + 4099) < 64, "{precision:?}");

        rig.pmu.stop_trace().unwrap();
        trace(&rig, ring);
        indirect_jumps(&rig, 3000);
        assert!(large(&rig)[0].trace().is_none());
    }
}

#[test]
fn records_go_into_the_trace_a_period_apart_and_name_their_counters() {
    let rig = Rig::new("alderlake-n");
    assert!(rig.pmu.enable_pebs(rig.cpu.pin(64 << 10)).unwrap().can_write_to_trace);
    trace(&rig, TraceConfig::new(TraceMode::Ring).user_only());
    let events = [Event::BRANCHES.period(500), Event::INSTRUCTIONS.period(701)]
        .map(|it| it.user_only().into_trace());
    let group = rig.pmu.open_group(&events).unwrap();
    let counters = Vec::from_iter(group.ids().map(|id| rig.pmu.counter_in_trace(id).unwrap()));
    assert_eq!(rig.refusal(LOADS.period(500).precise(Precision::Record)), Refusal::OtherPebsOutput);
    assert_eq!(rig.refusal(events[0]), Refusal::OtherPebsOutput);
    for _ in 0..10 {
        indirect_jumps(&rig, 310);
        // This takes the events off their counters, which must not lose their places in their periods.
        group.ids().for_each(|id| assert_eq!(rig.pmu.read(id).unwrap().estimate(), None));
        assert!(group.ids().map(|id| rig.pmu.counter(id).unwrap()).eq(counters.iter().copied()));
    }
    let bytes = Vec::from_iter(rig.pmu.stop_trace().unwrap().bytes());
    let named =
        Vec::from_iter(Packets::new(&bytes, &Default::default()).filter_map(
            |it| match it.1.unwrap() {
                Packet::Bip { id: 1, payload } => Some(payload),
                _ => None,
            },
        ));
    let of = |event: usize| {
        named.iter().filter(|it| **it == 1 << counters[event].unwrap().number()).count()
    };
    assert_eq!((of(0), of(1), rig.samples().len(), rig.interrupts().len()), (6, 4, 0, 0));

    let other = Rig::new("icelake");
    other.enable_pebs(64 << 10);
    assert_eq!(other.refusal(events[0]), Refusal::NotIntoTrace);
}

#[test]
fn the_newer_settings_of_a_trace_are_taken_where_cpuid_has_them() {
    let plain = TraceConfig::new(TraceMode::Ring);
    for (config, bit) in
        [(plain.event_trace(true), 31), (plain.tnt(false), 55), (plain.power_events(true), 4)]
    {
        let [new, old] = ["alderlake-n", "skylake"].map(Rig::new);
        trace(&new, config);
        assert_eq!(new.msr(0x570) >> bit & 1, 1);
        let refused = old.pmu.new_trace(config, old.cpu.pin(1 << 16)).unwrap_err().error;
        assert!(matches!(refused, Error::NoTrace(pmu_core::NoTrace::Lacks(_))));
    }
}

fn with_core(preset: &str, core: u32) -> Machine {
    machine(preset)
        .with_cpuid(1, 0, |leaf| leaf.eax = 0x30_0F10)
        .with_cpuid(0x1A, 0, |leaf| leaf.eax = core)
}

#[test]
fn the_newest_cores_data_sources_are_decoded() {
    use MemoryLevel::*;
    for (machine, config) in [
        (with_core("pantherlake-p", 0x4000_0005), 0x01CD),
        (with_core("pantherlake-e", 0x2000_0005), 0x05D0),
    ] {
        let rig = Rig::on(machine);
        rig.enable_pebs(64 << 10);
        rig.open(Event::raw(config).config1(4).user_only().period(130).with_memory());
        let levels = [L1, FillBuffer, L2, L3, Dram];
        use pmu_sim::MemoryLevel as Served;
        [Served::L1, Served::FillBuffer, Served::L2, Served::L3, Served::Memory]
            .into_iter()
            .for_each(|level| {
                rig.cpu.repeat(
                    Instruction::at(0x1000, Ring::User)
                        .load_from(8)
                        .served_by(level, 50)
                        .missing_tlb(),
                    130,
                )
            });
        let found =
            Vec::from_iter(rig.detailed().iter().map(|(it, _)| it.access.unwrap().source()));
        assert_eq!(Vec::from_iter(found.iter().map(|it| it.level)), levels);
        assert!(found.iter().all(|it| it.missed_tlb == Some(true) && it.is_locked == Some(false)));
    }
}

#[test]
fn the_newest_extra_registers_filter_their_events() {
    for (machine, codes) in [
        (with_core("pantherlake-p", 0x4000_0005), &[0x012A, 0x012A, 0x014F, 0x01D6][..]),
        (with_core("pantherlake-e", 0x2000_0005), &[0x08B7, 0x01B7, 0x0127, 0x0227]),
        (machine("lunarlake-e"), &[0x0127, 0x0227]),
    ] {
        let rig = Rig::on(machine);
        for (filter, &code) in (1..).zip(codes) {
            let counter =
                rig.pmu.counter(rig.open(Event::raw(code).config1(filter))).unwrap().unwrap();
            let [number, umask, ..] =
                rig.msr(0x1901 + 4 * u32::from(counter.number())).to_le_bytes();
            let first = if number == 0x27 { 0x1328 } else { 0x3E0 };
            assert_eq!((number, rig.msr(first + umask.trailing_zeros())), (code as u8, filter));
        }
    }
}
