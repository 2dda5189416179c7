//! The checks, with the simulator in the place of silicon.

use pmu_conformance::{Detail, NmiHandler, Program, Simulated, Subject, Summary, examine};
use pmu_core::{Capabilities, Cpuid, Enumeration, MsrFault, PinnedMemory, Vpmu};
use pmu_sim::{Hostility, Machine, Moment, Surprise};
use std::collections::HashSet;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

fn preset(name: &str) -> Machine {
    Machine::preset(name).unwrap()
}

/// With single spaces.
fn report(subject: impl Subject + 'static, detail: Detail) -> (String, Summary) {
    let mut text = String::new();
    let summary = examine(Arc::new(subject), detail, &mut text).unwrap();
    let lines = text.lines().map(|line| Vec::from_iter(line.split_whitespace()).join(" ") + "\n");
    (lines.collect(), summary)
}

/// The line of each check.
fn verdicts(report: &str) -> impl Iterator<Item = &str> {
    let groups = ["Registers: ", "Counting: ", "PMI: ", "LBR: ", "PEBS: ", "PT: ", "Driver: "];
    report.lines().filter(move |line| groups.iter().any(|group| line.starts_with(group)))
}

#[track_caller]
fn assert_has(report: &str, parts: &[&str]) {
    parts.iter().for_each(|part| assert!(report.contains(part), "no `{part}` in:\n{report}"));
}

type Change<T> = Box<dyn Fn(&Simulated, u32, T) -> T + Send + Sync>;
type Runner = dyn Fn(&Simulated, &Program) -> Result<(), MsrFault> + Send + Sync;

/// A simulator with something in front of it.
struct Odd {
    inner: Simulated,
    on_read: Change<Result<u64, MsrFault>>,
    on_write: Change<Result<u64, MsrFault>>,
    run: Box<Runner>,
}

fn run(inner: &Simulated, program: &Program) -> Result<(), MsrFault> {
    // SAFETY: a simulator writes only to the memory that it has given out.
    unsafe { inner.run(program) }
}

impl Odd {
    fn new(machine: Machine) -> Self {
        let same = |_: &Simulated, _, value| value;
        let (on_read, on_write) = (Box::new(same), Box::new(same));
        Self { inner: Simulated::new(machine), on_read, on_write, run: Box::new(run) }
    }
}

impl Subject for Odd {
    fn cpuid(&self, leaf: u32, subleaf: u32) -> Cpuid {
        self.inner.cpuid(leaf, subleaf)
    }

    fn rdmsr(&self, msr: u32) -> Result<u64, MsrFault> {
        (self.on_read)(&self.inner, msr, self.inner.rdmsr(msr))
    }

    unsafe fn wrmsr(&self, msr: u32, value: u64) -> Result<(), MsrFault> {
        // SAFETY: as for `run`.
        unsafe { self.inner.wrmsr(msr, (self.on_write)(&self.inner, msr, Ok(value))?) }
    }

    fn rdpmc(&self, index: u32) -> Result<u64, MsrFault> {
        (self.on_read)(&self.inner, index, self.inner.rdpmc(index))
    }

    fn read_lvt(&self) -> u32 {
        self.inner.read_lvt()
    }

    fn mask_lvt(&self, is_masked: bool) {
        self.inner.mask_lvt(is_masked);
    }

    fn timestamp(&self) -> u64 {
        self.inner.timestamp()
    }

    fn spin(&self, turns: u64) {
        self.inner.spin(turns);
    }

    fn on_nmi(&self, handler: NmiHandler) {
        self.inner.on_nmi(handler);
    }

    unsafe fn memory(&self) -> PinnedMemory {
        // SAFETY: a simulator gives new memory each time.
        unsafe { self.inner.memory() }
    }

    fn code_address(&self) -> u64 {
        self.inner.code_address()
    }

    unsafe fn run(&self, program: &Program) -> Result<(), MsrFault> {
        (self.run)(&self.inner, program)
    }
}

#[test]
fn no_processor_differs_from_itself_and_checks_skip_only_what_it_lacks() {
    for (name, skipped) in [
        ("nehalem", "top-down, call stacks, PT: , Driver: PT"),
        ("haswell", "top-down, PT: , Driver: PT"),
        ("broadwell", "top-down, PT: address ranges"),
        ("skylake", "top-down"),
        ("icelake", ""),
        ("sapphirerapids", ""),
        ("graniterapids", ""),
        ("goldmont", "top-down, load latency"),
        ("alderlake-p", ""),
        ("alderlake-e", "top-down"),
    ] {
        let (report, summary) = report(Simulated::new(preset(name)), Detail::Differences);
        assert!(summary.same > 180 && summary.different + summary.unsteady == 0, "{report}");
        for line in verdicts(&report) {
            let is_lacking = skipped.split_terminator(", ").any(|check| line.contains(check));
            assert_eq!(line.contains("skipped"), is_lacking, "{name}: {line}");
        }
    }
}

/// Two sides that both saw nothing would agree too.
#[test]
fn the_checks_see_what_their_programs_do() {
    for (name, record) in [("skylake", 200), ("sapphirerapids", 176)] {
        let (report, _) = report(Simulated::new(preset(name)), Detail::Everything);
        let record = format!("bytes in a record with the registers: {record}\n");
        assert_has(
            &report,
            &[
                "instructions in 100 turns, on fixed counter 0: 300\n",
                "event 0x02c4 in 100 turns of a mixed loop: 300\n",
                "NMIs for an overflow of general counter 0: 1\n",
                "after a PMI: counting no, status bits 0,59,",
                "all near branches: jcc, jmp*, call, call*, ret, jmp, ret, jmp\n",
                "the stack within a call and an indirect call: call, call*\n",
                "the newest entry after a PMI in a loop: jcc\n",
                &record,
                "counter 2, reloaded with -256, in a slow loop: 257 x4; 124 after the last\n",
                "fup +0x61, tip_pgd; results TNNTT\n",
                "with INT and STOP: entry 0, trace status bit 5, global status bit 55, 1 NMIs\n",
                "the self-test: passes\n",
                "2 periods and a quarter: 2 overflows, 2 samples in the loop\n",
                "asks for indirect calls: call* x32\n",
                "what 2 periods more add to the total: 8000\n",
            ],
        );
    }
}

#[test]
fn every_check_that_compares_can_fail() {
    let hollow = Odd {
        on_read: Box::new(|_, msr, value| match msr {
            0x345 => value.map(|value| value ^ 1 << 12),
            0x1A0 | 0x561 | 0x560 | 0x600 => value,
            _ => Ok(0),
        }),
        on_write: Box::new(|_, msr, value| if msr == 0xC1 { Err(MsrFault) } else { value }),
        run: Box::new(|_, _| Ok(())),
        ..Odd::new(preset("icelake"))
    };
    let (report, _) = report(hollow, Detail::Differences);
    let passing = Vec::from_iter(verdicts(&report).filter(|line| !line.contains("DIFFERENT")));
    assert_eq!(
        passing,
        [
            "PMI: skid measured only",
            "LBR: after a debug exception measured only",
            "Driver: load latency measured only",
        ]
    );
}

#[test]
fn a_difference_is_given_with_both_answers() {
    let (miscounts, _) = report(Simulated::new(preset("miscounts")), Detail::Differences);
    let on_fixed_0 = "instructions in 100 turns, on fixed counter 0";
    assert_has(&miscounts, &[&format!("DIFFERENT {on_fixed_0}\nsilicon 600\nsimulator 300\n")]);

    let refuses_freeze = Odd {
        on_write: Box::new(|_, msr, value| match (msr, value) {
            (0x1D9, Ok(value)) if value & 1 << 12 != 0 => Err(MsrFault),
            _ => value,
        }),
        ..Odd::new(preset("haswell").with_perf_capabilities(0x32C3))
    };
    assert_has(
        &report(refuses_freeze, Detail::Differences).0,
        &[
            "IA32_PERF_CAPABILITIES (0x345)\nsilicon 0x32c3\nsimulator 0x32c4\n",
            "IA32_DEBUGCTL (0x1d9) takes\nsilicon bits 0-1,6-11,13-14\nsimulator bits 0-1,6-14\n",
            "how the check ends\nsilicon #GP on writing 0x1000 to IA32_DEBUGCTL (0x1d9)\n",
        ],
    );
}

#[test]
fn the_drivers_own_fault_is_survived_and_named() {
    let refuses_pebs = Odd {
        on_write: Box::new(|_, msr, value| if msr == 0x600 { Err(MsrFault) } else { value }),
        ..Odd::new(preset("goldmont"))
    };
    let (report, _) = report(refuses_pebs, Detail::Differences);
    assert_has(&report, &["silicon the driver has a #GP on IA32_DS_AREA (0x600)\n"]);
}

#[test]
fn skid_is_measured_and_is_no_difference() {
    let skidding = Simulated::new(preset("icelake"));
    skidding.simulator().set_hostility(Hostility::seeded(1).skid(17..=17));
    let (report, summary) = report(skidding, Detail::Differences);
    assert_has(&report, &["from the overflow of general counter 0 to its PMI: 17 x9\n"]);
    assert_eq!((summary.different, summary.unsteady), (0, 0), "{report}");
}

#[test]
fn firmware_that_runs_once_makes_an_answer_unsteady_and_not_different() {
    let has_come = AtomicBool::new(false);
    let disturbed = Odd {
        run: Box::new(move |inner, program| {
            if !has_come.swap(true, SeqCst) {
                inner.simulator().surprise(Surprise::Smi(50), Moment::AfterInstructions(20));
            }
            run(inner, program)
        }),
        ..Odd::new(preset("haswell"))
    };
    let (report, summary) = report(disturbed, Detail::Differences);
    assert_has(&report, &["silicon 350, 300 x3; then 300 x4\nsimulator 300 x4\n"]);
    assert_eq!((summary.different, summary.unsteady), (0, 1));
}

#[test]
fn only_the_pmus_registers_are_written_and_only_its_memory() {
    for name in ["broadwell", "sapphirerapids"] {
        let watched = Odd {
            on_write: Box::new(|_, msr, value| {
                assert!(Vpmu::handles(msr), "{msr:#x} is written");
                value
            }),
            ..Odd::new(preset(name).with_dirty_boot())
        };
        let cpu = watched.inner.simulator().clone();
        let (report, summary) = report(watched, Detail::Differences);
        assert_has(&report, &["Running at the start: IA32_PERFEVTSEL0 (0x186) = 0x5300c0,"]);
        assert_eq!((summary.different, summary.unsteady), (0, 0), "{report}");
        let warnings = cpu.take_warnings();
        let has_strayed = format!("{warnings:?}").contains("StrayAccess");
        assert!(warnings.len() < 64 && !has_strayed, "{warnings:?}");
        assert_eq!([0x38F, 0x3F1, 0x1D9, 0x570].map(|msr| cpu.read_msr(msr)), [Ok(0); 4]);
    }
}

#[test]
fn with_no_pmu_it_says_why_and_writes_nothing() {
    for (machine, why) in [
        (preset("no-pmu"), "the hypervisor hides the PMU"),
        (preset("skylake").with_cpuid(0, 0, |leaf| leaf.ebx = 0), "this is not an Intel processor"),
        (preset("skylake").with_misc_enable(1), "firmware has turned performance monitoring off"),
    ] {
        let on_write = Box::new(|_: &Simulated, msr: u32, _| panic!("{msr:#x} is written"));
        let (report, summary) = report(Odd { on_write, ..Odd::new(machine) }, Detail::Differences);
        assert_has(&report, &[&format!("Nothing was checked: {why}")]);
        assert_eq!(summary, Summary::default());
    }
}

#[test]
fn a_whole_report_reads_back_as_the_processor_that_it_is_of() {
    let machine = preset("alderlake-e").with_microcode(0x42E).with_perf_capabilities(0x1_74FF);
    let (first, _) = report(Simulated::new(machine), Detail::Everything);
    assert_has(&first, &["an E-core, on bare metal\n", "microcode 0x42e", "silicon 0x174ff\n"]);
    let [read] = &Machine::from_dump(&first).unwrap()[..] else { panic!("{first}") };
    assert_eq!(report(Simulated::new(read.clone()), Detail::Everything).0, first);
}

#[test]
fn registers_that_give_nonsense_cause_no_panic_and_no_hang() {
    for (seed, name) in (1..).zip(["skylake", "sapphirerapids"]) {
        let random = Mutex::new(fastrand::Rng::with_seed(seed));
        let babbling = Odd {
            on_read: Box::new(move |_, msr, value| match msr {
                0x1A0 | 0x345 | 0x560 | 0x600 => value,
                0x561 if value == Ok(0x7F) => value,
                _ => Ok(random.lock().unwrap().u64(..)),
            }),
            ..Odd::new(preset(name))
        };
        let (report, summary) = report(babbling, Detail::Differences);
        assert!(summary.different > 50 && report.contains("\nSummary: "), "{report}");
    }
}

/// One processor of each design, or with `PMU_EVERY_DUMP` every kind of core of every dump.
#[test]
#[ignore = "needs ../shared/cpus"]
fn the_checks_run_to_their_end_on_the_dumps_of_real_processors() {
    let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/../../shared/cpus");
    let mut paths = Vec::from_iter(std::fs::read_dir(folder).unwrap().map(|it| it.unwrap().path()));
    paths.retain(|path| path.extension().is_some_and(|it| it == "cpuid"));
    paths.sort();
    let (mut seen, takes_all) = (HashSet::new(), std::env::var_os("PMU_EVERY_DUMP").is_some());
    for path in paths {
        let dump = std::fs::read_to_string(&path).unwrap();
        for machine in Machine::from_dump(&dump).unwrap() {
            let cpuid = Enumeration::read(&|leaf, subleaf| machine.cpuid(leaf, subleaf));
            let design = Capabilities::expected(cpuid).map(|it| it.microarch);
            if seen.insert(format!("{design:?} {:?}", takes_all.then_some(&path))) {
                let (report, summary) = report(Simulated::new(machine), Detail::Differences);
                let has_stopped = |line: &str| line.contains("skipped") && line.contains("#GP");
                // A dump may give the real IA32_PERF_CAPABILITIES, which is then not the guess.
                let differs =
                    |line: &str| line.contains("DIFFERENT") && !line.contains("the model");
                let is_wrong = verdicts(&report).any(|line| has_stopped(line) || differs(line));
                assert!(!is_wrong && summary.unsteady == 0, "{path:?}: {report}");
            }
        }
    }
    assert!(seen.len() > 20, "{seen:?}");
}
