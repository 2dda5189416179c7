//! The profiler of a whole kernel: its self-test, its way to the timer, its stack walk and its records.

use pmu_bare::walk_frames;
use pmu_core::{BranchFilter, CodeChange, LogFormat, Refusal, Ring, SelfTestError, Started};
use pmu_core::{Error, Event, Interrupted, Pmi, Precision, Profiler, ProfilerConfig};
use pmu_sim::{Branch, Hostility, Instruction, Simulator};
use pmu_tests::{Rig, WORKING_PRESETS, machine, with_version};
use std::sync::Arc;

#[test]
fn the_self_test_passes_on_every_working_pmu_and_leaves_nothing_behind() {
    for (preset, pmi) in
        WORKING_PRESETS.into_iter().flat_map(|it| [(it, Pmi::Nmi), (it, Pmi::Vector(40))])
    {
        let rig = Rig::with(machine(preset), Rig::options().pmi(pmi));
        rig.cpu
            .set_hostility(Hostility::seeded(1).skid(0..=5000).access_cost(3).interrupt_cost(50));
        assert_eq!(rig.pmu.self_test(), Ok(()), "{preset}");
        // Fixed counters 4 and 5 count what the test's loop does not cause.
        let usable = rig.pmu.capabilities().unwrap().usable_counters();
        let counters =
            u64::from(usable.general().count_ones() + (usable.fixed() & !0x30).count_ones());
        assert_eq!((rig.samples(), rig.cpu.truth().pmis), (vec![], counters), "{preset}");
    }
}

#[test]
fn the_self_test_names_the_fault_of_each_lying_pmu_and_what_to_change() {
    for (preset, fault) in [
        ("never-counts", "does not count instructions"),
        ("miscounts", "instructions of 2000"),
        ("never-interrupts", "its interrupt never came"),
    ] {
        let said = Rig::new(preset).pmu.self_test().unwrap_err().to_string();
        assert!(said.contains(fault) && said.contains("-cpu host"), "{preset}: {said}");
    }
}

#[test]
fn the_self_test_notices_a_handler_that_does_not_call_the_driver() {
    let rig = Rig::new("skylake");
    rig.cpu.on_interrupt(|_| ());
    assert_eq!(rig.pmu.self_test(), Err(Error::SelfTest(SelfTestError::NeverInterrupts)));
}

#[test]
fn a_cpu_samples_by_timer_just_when_its_pmu_is_of_no_use() {
    for (machine, why) in [
        (machine("skylake"), None),
        (machine("kvm-v2"), None),
        (machine("no-pmu"), Some("no usable PMU")),
        (machine("qemu-tcg"), Some("-cpu host")),
        (machine("never-interrupts"), Some("self-test")),
        (machine("skylake").with_disabled_apic(), Some("APIC is disabled")),
    ] {
        let (cpu, profiler) = (Simulator::new(machine), Arc::new(Profiler::<_, 1, 64>::new()));
        cpu.connect(&profiler, |profiler, interrupt| _ = profiler.handle_pmi(0, interrupt.state));
        static EVENTS: [Event; 1] = [Event::INSTRUCTIONS.period(1000)];
        let config = ProfilerConfig::new().events(&EVENTS);
        let started = profiler.start(0, cpu.clone(), &config, None).unwrap().to_string();
        assert!(started.contains(why.unwrap_or("sampling by PMI")), "{started}");
        for _ in 0..5 {
            cpu.run(2000, Ring::Kernel);
            profiler.tick(0, Interrupted::at(0x1234, Ring::Kernel));
        }
        let samples = profiler.driver(0).unwrap().drain();
        let by_timer: Vec<_> = samples.map(|it| it.interrupted.unwrap().ip == 0x1234).collect();
        assert_eq!(
            by_timer,
            if why.is_some() { vec![true; 5] } else { vec![false; 10] },
            "{started}"
        );
        assert_eq!(profiler.start(1, cpu, &config, None), Err(Error::NoSuchCpu { cpus: 1 }));
    }
}

#[test]
fn without_pebs_a_profiler_refuses_only_the_events_that_demand_it() {
    static PREFERS: [Event; 1] = [Event::BRANCHES.period(1000).precise(Precision::IfPossible)];
    static DEMANDS: [Event; 1] = [Event::BRANCHES.period(1000).precise(Precision::ExactIp)];
    for (events, starts) in [(&PREFERS, true), (&DEMANDS, false)] {
        let (cpu, profiler) =
            (Simulator::new(machine("kvm-v2")), Arc::new(Profiler::<_, 1, 64>::new()));
        cpu.connect(&profiler, |profiler, interrupt| _ = profiler.handle_pmi(0, interrupt.state));
        let memory = Some(cpu.pin(256 << 10));
        let started = profiler.start(0, cpu, &ProfilerConfig::new().events(events), memory);
        assert_eq!(started.as_ref().is_ok_and(|it| it.why_timer.is_none()), starts, "{started:?}");
    }
}

/// Walks a stack whose words are given as functions of its address, stopped at `code`.
fn walk(code: &[u8], fp_index: u64, words: impl Fn(u64) -> Vec<u64>) -> Vec<u64> {
    let mut stack = [0u64; 8];
    let base = stack.as_mut_ptr().expose_provenance() as u64;
    stack.iter_mut().zip(words(base)).for_each(|(to, from)| *to = from);
    let ip = std::hint::black_box((&stack, code)).1.as_ptr().expose_provenance() as u64;
    let readable =
        |address| if address == ip { ip..ip + code.len() as u64 } else { base..base + 64 };
    let state = Interrupted::from_frame(ip, 8, base).with_frame_pointer(base + 8 * fp_index);
    let mut found = Vec::new();
    // SAFETY: both ranges are live slices.
    unsafe {
        walk_frames(&state, readable, &mut |address| {
            found.push(address);
            found.len() < 100
        })
    };
    found
}

#[test]
fn the_walk_by_frame_pointer_keeps_the_caller_at_both_ends_of_a_function() {
    let stack = |base: u64| vec![70, 71, base + 32, 1, 0, 2];
    for (code, expected) in [
        (&[0x90][..], &[1, 2][..]),
        (&[0x55], &[70, 1, 2]),
        (&[0xC3], &[70, 1, 2]),
        (&[0x48, 0x89, 0xE5], &[71, 1, 2]),
    ] {
        assert_eq!(walk(code, 2, stack), expected, "{code:x?}");
    }
}

#[test]
fn the_walk_ends_at_a_frame_that_loops_leaves_the_stack_or_is_askew() {
    for next in [0, -16, 56, 64, 20, i64::MAX] {
        let stack = |base: u64| vec![base.wrapping_add_signed(next), 1, 9, 9, 9, 9, 9, 9];
        assert_eq!(walk(&[0x90], 0, stack), [1], "{next}");
    }
    assert_eq!(walk(&[0x90], 1 << 40, |_| vec![]), [0u64; 0]);
}

#[test]
fn a_profiler_takes_up_to_six_events() {
    static EVENTS: [Event; 8] = [Event::BRANCHES.period(1000); 8];
    for given in 6..=8 {
        let (cpu, profiler) =
            (Simulator::new(machine("icelake")), Arc::new(Profiler::<_, 1, 64>::new()));
        cpu.connect(&profiler, |profiler, interrupt| _ = profiler.handle_pmi(0, interrupt.state));
        let error =
            profiler.start(0, cpu, &ProfilerConfig::new().events(&EVENTS[..given]), None).err();
        assert_eq!(error, (given > 6).then_some(Error::TooManyEvents { capacity: 6 }));
    }
}

#[test]
fn a_dump_ends_the_trace_before_it_reads_the_branches() {
    let (cpu, profiler) =
        (Simulator::new(machine("icelake")), Arc::new(Profiler::<_, 1, 64>::new()));
    cpu.connect(&profiler, |profiler, interrupt| _ = profiler.handle_pmi(0, interrupt.state));
    let config = ProfilerConfig::new().flight_recorder(true);
    profiler.start(0, cpu.clone(), &config, Some(cpu.pin(256 << 10))).unwrap();

    // An NMI looks at both enable bits, just before the third access.
    let (sender, seen) = std::sync::mpsc::channel();
    let enables = |cpu: &Simulator| [0x570, 0x1D9].map(|msr| cpu.read_msr(msr).unwrap() & 1);
    let watched = Arc::new(cpu.clone());
    cpu.connect(&watched, move |cpu, _| sender.send(enables(cpu)).unwrap());
    assert_eq!(enables(&cpu), [1, 1]);
    cpu.surprise(pmu_sim::Surprise::ForeignNmi, pmu_sim::Moment::AfterAccesses(2));
    profiler.dump(0, &"", |_| ());
    assert_eq!(seen.try_recv(), Ok([0, 1]));
}

#[test]
fn the_self_test_leaves_out_the_counters_of_pinned_events_and_fails_if_that_is_all() {
    let rig = Rig::on(with_version(1));
    (0..3).for_each(|_| _ = rig.open(Event::BRANCHES.pinned()));
    assert_eq!(rig.pmu.self_test(), Ok(()));
    rig.open(Event::BRANCHES.pinned());
    assert!(matches!(rig.pmu.self_test(), Err(Error::Conflict(_))));
}

/// One CPU, whose PMI handler makes two calls on its way to the profiler.
struct Kernel {
    cpu: Simulator,
    profiler: Profiler<Simulator, 1, 64>,
}

/// Kinds of record.
const EVENT: u64 = 1;
const SAMPLE: u64 = 2;
const TOTAL: u64 = 3;
const CODE: u64 = 7;
const DETAIL: u64 = 11;

impl Kernel {
    fn boot(preset: &str) -> Arc<Self> {
        let kernel =
            Arc::new(Self { cpu: Simulator::new(machine(preset)), profiler: Profiler::new() });
        kernel.cpu.connect(&kernel, |kernel, interrupt| {
            [0xA000, 0xB000].into_iter().for_each(|ip| kernel.branch(ip, Branch::Call));
            _ = kernel.profiler.handle_pmi(0, interrupt.state);
            [0xC000, 0xD000].into_iter().for_each(|ip| kernel.branch(ip, Branch::Return));
        });
        kernel
    }

    fn branch(&self, ip: u64, kind: Branch) {
        self.cpu.execute(Instruction::at(ip, Ring::Kernel).branch(kind, ip + 0x1000));
    }

    fn start(&self, config: ProfilerConfig) -> Result<Started, Error> {
        let memory = Some(self.cpu.pin(96 << 10));
        self.profiler.start(0, self.cpu.clone(), &config.format(LogFormat::Binary), memory)
    }

    fn write(&self, kind: u64) -> Vec<Vec<u64>> {
        let mut records = Vec::new();
        self.profiler.write(|frame| records.extend(fields(frame, kind)));
        records
    }
}

/// The fields of a binary record of this kind, all read as numbers.
fn fields(frame: &[u8], kind: u64) -> Option<Vec<u64>> {
    let mut numbers = (frame[7..frame.len() - 4].split_inclusive(|byte| byte & 0x80 == 0))
        .map(|it| it.iter().rfold(0, |all, byte| all << 7 | u64::from(byte & 0x7F)));
    (numbers.nth(1) == Some(kind)).then(|| numbers.collect())
}

fn sampling(event: Event) -> ProfilerConfig {
    ProfilerConfig::new().events(&[event.period(1000)])
}

#[test]
fn a_stack_from_the_lbr_lacks_the_handlers_calls_at_every_start() {
    let kernel = Kernel::boot("skylake");
    for _ in 0..2 {
        let started = kernel.start(sampling(Event::INSTRUCTIONS).stacks_by_lbr(true)).unwrap();
        assert_eq!(started.to_string(), "sampling by PMI, with stacks from the LBR");
        kernel.branch(0x1000, Branch::Call);
        kernel.cpu.run(1100, Ring::Kernel);
        kernel.profiler.stop(0).unwrap();
    }
    let samples = kernel.write(SAMPLE);
    let stacks = samples.iter().map(|it| (it[5], it[7], it.len()));
    assert_eq!(Vec::from_iter(stacks), [(1 | 2 | 256, 1, 9); 2]);
}

#[test]
fn where_a_core_cannot_keep_branches_and_a_trace_it_keeps_what_its_events_allow() {
    let (kernel, plain) = (Kernel::boot("skylake"), Event::BRANCHES);
    for (event, is_on, keeps, enables) in [
        (plain, true, ", keeping a trace", [1, 0]),
        (plain.with_branches(BranchFilter::CALL), true, ", keeping the last branches", [0, 1]),
        (plain, false, "", [0, 0]),
    ] {
        let started = kernel.start(sampling(event).flight_recorder(is_on)).unwrap();
        assert_eq!(started.to_string(), format!("sampling by PMI{keeps}"));
        assert_eq!([0x570, 0x1D9].map(|msr| kernel.cpu.read_msr(msr).unwrap() & 1), enables);
        kernel.profiler.stop(0).unwrap();
    }
    let by_timer = Kernel::boot("no-pmu").start(sampling(plain).flight_recorder(true)).unwrap();
    assert!(!by_timer.has_branches && !by_timer.has_trace);
}

#[test]
fn a_start_refuses_what_its_log_cannot_hold_and_turns_on_what_its_events_need() {
    let (kernel, event) = (Kernel::boot("pantherlake-e"), Event::BRANCHES);
    for (event, has_recorder) in [(event.into_trace(), true), (event.with_trace(64), false)] {
        let refused = kernel.start(sampling(event).flight_recorder(has_recorder));
        assert!(matches!(refused, Err(Error::Refused { reason: Refusal::NotInProfiler, .. })));
    }
    kernel.start(sampling(event.reloaded_by(1))).unwrap();
    kernel.profiler.stop(0).unwrap();
    kernel.start(sampling(event.with_trace(1024)).flight_recorder(true)).unwrap();
    (0..1100).for_each(|n| kernel.branch(n << 12, Branch::IndirectJump));
    // The length in bytes, and 128 words.
    let pieces = Vec::from_iter(kernel.write(DETAIL).iter().map(|it| it[3..7].to_vec()));
    assert_eq!(pieces, [[3, 129, 0, 64], [3, 129, 64, 64], [3, 129, 128, 1]]);
}

#[test]
fn a_start_takes_the_lbr_for_exact_addresses_and_the_unwinder_for_what_it_samples() {
    let (kernel, exact) = (Kernel::boot("ivybridge"), Event::BRANCHES.precise(Precision::ExactIp));
    let config = ProfilerConfig::new().events(&[exact.period(1000), Event::CYCLES]);
    let config = config.options(|it| it.instruction_length(&|_| Some(4)));
    kernel.start(config.stacks(&|_, _| ())).unwrap();
    // The flags are the twelfth field from the end.
    assert!(kernel.write(EVENT).iter().map(|it| it[it.len() - 12]).eq([4 | 8 | 16, 4 | 8]));
}

#[test]
fn a_dump_has_each_version_of_code_in_pieces_and_lost_code_by_its_length() {
    let kernel = Kernel::boot("skylake");
    kernel.start(ProfilerConfig::new().flight_recorder(true)).unwrap();
    let bytes = &Vec::from_iter((0..200).map(|n| n / 2));
    for change in [
        CodeChange::Load { address: 0x1000, bytes },
        CodeChange::LivePatch { address: 0x2000, old: bytes },
    ] {
        kernel.branch(0x1000, Branch::IndirectJump);
        kernel.profiler.driver(0).unwrap().before_code_change(change).unwrap();
    }
    let mut records = Vec::new();
    kernel.profiler.dump(0, &"", |frame| records.extend(fields(frame, CODE)));
    // The flags, the address, the length and the first byte.
    let found = Vec::from_iter(records.iter().map(|it| (it[1], it[3], it[4], it.get(5).copied())));
    let loaded = [(1, 0x1000, 192, Some(0)), (1, 0x10C0, 8, Some(96))];
    let patched = [(0, 0x2000, 192, Some(0)), (0, 0x20C0, 8, Some(96)), (3, 0x2000, 200, None)];
    assert_eq!(found, [&loaded[..], &patched].concat());
    assert!(records.iter().all(|it| (1..0x1000).contains(&it[2])), "{records:?}");
}

#[test]
fn a_running_cpu_has_a_total_only_once_it_has_lost_samples() {
    for (preset, flags, count) in [("no-pmu", 1 | 2, 71), ("kvm-v2", 2 | 4, 0)] {
        let kernel = Kernel::boot(preset);
        kernel.start(ProfilerConfig::new().events(&[Event::INSTRUCTIONS.period(100_000)])).unwrap();
        let [first, second] = [1, 70].map(|samples| {
            for _ in 0..samples {
                kernel.cpu.run(100_010, Ring::Kernel);
                kernel.profiler.tick(0, Interrupted::at(0x1000, Ring::Kernel));
            }
            kernel.write(TOTAL)
        });
        assert_eq!((first, second), (vec![], vec![vec![0, 0, 0, flags, count, 6, 1]]), "{preset}");
    }
}

#[test]
fn with_a_pmu_a_tickless_kernel_ticks_100_times_a_second_and_a_late_tick_stays_due() {
    let kernel = Kernel::boot("kvm-v2");
    kernel.start(ProfilerConfig::new()).unwrap();
    let next = |now| kernel.profiler.next_tick(0, now).unwrap();
    let first = next(0);
    assert_eq!(1_000_000_000 / (first / 10), 997);
    assert_eq!([first, 2 * first, 3 * first, 0].map(next), [first, first, 4 * first, first]);
}
