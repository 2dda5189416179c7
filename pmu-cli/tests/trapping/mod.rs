//! `pmu trap`.

use crate::fixture::{Fixture, Ran};
use pmu_sim::Machine;
use pmu_tests::workspace;
use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::sync::LazyLock;

const STRICT: [&str; 4] = ["-g", "-Wall", "-Wextra", "-Werror"];

/// A folder with `owner`, which has a case for each of its arguments. It is built once.
fn owner() -> Fixture {
    static BUILT: LazyLock<Vec<u8>> = LazyLock::new(|| {
        let (fixture, flags) =
            (Fixture::new(), [&STRICT[..], &["-std=gnu2x", "-pthread", "-no-pie"]].concat());
        std::fs::read(fixture.compile("trapping/programs/owner.c", &flags).path("owner")).unwrap()
    });
    // Another test's child could inherit a file that this process has open, which could then not be run.
    let fixture = Fixture::new();
    fixture.write("bytes", &*BUILT).succeed("install bytes owner");
    fixture
}

impl Fixture {
    #[track_caller]
    fn trap(&self, flags: &str, case: &str) -> Ran {
        let words = format!("pmu trap {flags} -- ./owner {case}");
        self.run(&Vec::from_iter(words.split_whitespace()).join(" "))
    }

    /// The case must print this, and `pmu` nothing.
    #[track_caller]
    fn prints(&self, flags: &str, case: &str, expected: &str) {
        let ran = self.trap(flags, case);
        assert_eq!((ran.status, ran.out.trim(), &*ran.err), (0, expected, ""), "{flags} {case}");
    }

    /// `pmu` must say one thing, which has this text. Returns what the case has printed.
    #[track_caller]
    fn says(&self, flags: &str, case: &str, status: i32, text: &str) -> String {
        let ran = self.trap(flags, case);
        // With `-v` it may also say that this machine cannot make CPUID fault.
        let said =
            Vec::from_iter(ran.err.lines().filter(|it| !it.starts_with("pmu: this machine")));
        let is_said = matches!(said[..], [it] if it.starts_with("pmu: at 0x") && it.contains(text));
        assert!(ran.status == status && is_said, "{case}: {ran:?}");
        ran.out.trim().into()
    }

    fn build_example(&self, flags: &[&str]) -> &Self {
        let source = |name| -> PathBuf { workspace().join("examples/c-driver").join(name) };
        let driver = source("driver.c");
        let flags = [&STRICT[..], flags, &[driver.to_str().unwrap()]].concat();
        self.compile(source("test.c").to_str().unwrap(), &flags)
    }
}

#[test]
fn the_c_driver_passes_its_test() {
    let fixture = Fixture::new();
    for (build, flags) in
        [("-O0", "--cpu skylake"), ("-O2", "--skid 0-20"), ("-static", "--cpu alderlake-e")]
    {
        let ran = fixture.build_example(&[build]).succeed(&format!("pmu trap {flags} -- ./test"));
        assert_eq!((&*ran.out, &*ran.err), ("10500 instructions, 10 samples\n", ""));
    }
    assert_eq!(fixture.out("pmu trap --cpu no-pmu ./test"), "no PMU\n");
    fixture.fail("pmu trap --cpu miscounts ./test", 128 + libc::SIGABRT, "Assertion");
}

#[test]
fn a_planted_fault_is_named_by_its_address_and_its_line() {
    let fixture = Fixture::new();
    let ran = fixture.build_example(&["-DPLANT_FAULT", "-no-pie"]).run("pmu trap ./test");
    let listing = fixture.out("objdump --disassemble=wrmsr --no-show-raw-insn test");
    let wrmsr = listing.lines().find(|line| line.trim_end().ends_with("\twrmsr")).unwrap();
    let address = wrmsr.split(':').next().unwrap().trim();
    let source = std::fs::read_to_string(workspace().join("examples/c-driver/driver.c")).unwrap();
    let line = |text| source.lines().position(|it| it.contains(text)).unwrap() + 1;
    let expected = format!(
        "pmu: at 0x{address} in wrmsr (driver.c:{}), from begin_period (driver.c:{}): #GP for \
         `wrmsr 0x4c1 0xfffffffffffffc18`: IA32_A_PMC0: the counter has 48 bits",
        line("(\"wrmsr\""),
        line("-period);"),
    );
    assert!(ran.status == 1 && ran.err.starts_with(&expected), "{expected}\n{ran:?}");
    fixture.succeed("strip test");
    fixture.fail("pmu trap ./test", 1, &format!("at 0x{address} in test+0x"));
}

#[test]
fn instructions_count_exactly_in_the_ring_that_is_chosen() {
    let fixture = owner();
    fixture.prints("", "rings", "202 22");
    fixture.prints("--ring 0", "rings", "22 202");
    fixture.prints("", "syscall", "5");
    fixture.says("", "bad_ring", 1, "the ring must be 0 or 3");
}

#[test]
fn following_all_code_or_stepping_it_gives_the_same_results() {
    let fixture = Fixture::new();
    fixture.build_example(&["-static"]);
    for flag in ["--follow-all", "--step"] {
        assert_eq!(
            fixture.out(&format!("pmu trap {flag} ./test")),
            "10500 instructions, 10 samples\n"
        );
    }
}

#[test]
fn interpreted_instructions_do_what_the_processor_does() {
    let fixture = owner();
    let ran =
        fixture.compile("trapping/programs/interpreted.c", &STRICT).out("pmu trap ./interpreted");
    assert!(ran.trim().parse::<u64>().unwrap() > 1_000_000, "{ran}");
    fixture.prints("", "patched", "10");
    fixture.prints("", "timer", "woken");
    for (case, signal) in [("read_only", "SIGSEGV"), ("data", "SIGSEGV"), ("divide", "SIGFPE")] {
        let ran = fixture.trap("", case);
        assert!(ran.status > 128 && ran.err.contains(signal), "{case}: {ran:?}");
    }
}

#[test]
fn the_c_library_works_on_every_processor() {
    let fixture = owner();
    for preset in Machine::PRESETS {
        let version = Machine::preset(preset).unwrap().cpuid(0xA, 0).eax & 0xFF;
        fixture.prints(&format!("--cpu {preset}"), "libc", &format!("4000 2.5 {version}"));
    }
    fixture.prints("--cpu sapphirerapids", "transaction", "1");
}

#[test]
fn a_pmi_is_a_signal_with_the_interrupted_state() {
    let fixture = owner();
    // The 100th instruction is the 50th DEC. The entry is masked, and the handler does not count.
    fixture.prints("", "pmi", "10 475 3 2 0x10400 0");
    fixture.prints("--skid 4", "pmi", "10 473 3 2 0x10400 0");
    fixture.prints("", "signal", "2");
    fixture.prints("--signal prof", "prof", "2");
    fixture.prints("", "vector", "3 240");
}

#[test]
fn a_pmi_waits_for_whatever_blocks_it() {
    let fixture = owner();
    fixture.prints("", "nested", "2");
    fixture.prints("", "cli", "01 01 11");
    fixture.prints("", "blocked", "01 1 77");
    assert_eq!(fixture.says("", "no_eoi", 1, "vector 0xf0 has returned without an EOI"), "1");
}

#[test]
fn a_pmi_that_goes_astray_is_explained() {
    let fixture = owner();
    fixture.says("", "unhandled", 1, "the program has no handler for SIGUSR1");
    fixture.says("", "illegal", 1, "neither an NMI (0x400) nor a vector");
    assert_eq!(fixture.says("", "masked", 0, "the LVT entry is masked"), "0");
    fixture.says("", "storm", 1, "PMIs have come in a row");
}

#[test]
fn a_gp_fails_the_run_unless_a_handler_recovers() {
    let fixture = owner();
    assert_eq!(fixture.says("", "fault", 1, "the value sets reserved bit 20"), "");
    fixture.prints("", "probe", "77 3");
    fixture.prints("", "jump", "3 3");
    fixture.says("-v", "probe", 0, "recovered from #GP for `rdmsr 0x4321`");
    fixture.says("", "probe_and_fail", 5, "recovered from #GP");
    for case in ["quit", "retry"] {
        fixture.says("", case, 1, "): #GP for `rdmsr 0x4321`");
    }
}

#[test]
fn a_warning_fails_the_run_at_its_end() {
    let fixture = owner();
    let text = "warning: a write to IA32_PMC0 keeps 32 bits";
    assert_eq!(fixture.says("", "warning", 1, text), "went on");
    fixture.says("--allow-warnings", "warning", 0, text);
}

#[test]
fn the_apic_and_added_registers_are_there() {
    let fixture = owner();
    fixture.prints("", "x2apic", "0xfee00d00 0");
    fixture.prints("--apic xapic", "xapic", "0xfee00900 0x400 1 0");
    fixture.says("--apic xapic", "x2apic", 1, "the APIC is in xAPIC mode");
    fixture.says("--apic x2apic", "xapic", 1, "the APIC is in x2APIC mode");
    fixture.says("", "narrow", 1, "it must have 32 bits");
    fixture.says("", "unknown", 1, "add it with --msr 0x199=VALUE");
    fixture.prints("--msr 0x199=0x123456789", "unknown", "0x123456789 7");
}

#[test]
fn pebs_lbr_and_intel_pt_see_the_programs_own_code_and_memory() {
    let fixture = owner();
    // The counter overflows at the 100th branch, and the next is recorded.
    fixture.prints("--cpu skylake", "pebs", "3 249 1");
    let ran = fixture.trap("--cpu skylake", "stray");
    assert!(ran.status == 1 && ran.err.contains("warning: PEBS reached 0x"), "{ran:?}");
    fixture.prints("--cpu skylake", "lbr", "4 1");
    let mut traced = fixture.command("pmu trap --cpu skylake ./owner trace");
    fixture.write("trace.pt", traced.output().unwrap().stdout);
    let (flow, symbols) =
        (fixture.out("pmu pt flow trace.pt --elf owner"), fixture.out("nm owner"));
    let branch = symbols.lines().find_map(|line| line.strip_suffix(" t loop_branch")).unwrap();
    let turns = flow.lines().filter(|line| line.contains(branch.trim_start_matches('0')));
    assert_eq!(turns.count(), 50, "{flow}");
}

#[test]
fn each_thread_and_each_program_has_a_processor_of_its_own() {
    let fixture = owner();
    fixture.prints("", "threads", "10021 20022 4");
    fixture.prints("", "fork", "120 4 202 22");
    fixture.write("script", "./owner rings; ./owner fault 2>/dev/null; exit 0");
    fixture.fail("pmu trap sh script", 1, "reserved bit 20");
    fixture.fail("pmu trap ./owner orphan", 0, "outlived the program, and were killed");
}

#[test]
fn the_programs_own_ending_is_passed_on() {
    let fixture = owner();
    fixture.fail("pmu trap false", 1, "");
    fixture.fail("pmu trap ./absent", 127, "cannot run ./absent");
    fixture.fail("pmu trap ./bytes", 126, "cannot run ./bytes");
    fixture.fail("pmu trap ./owner halt", 128 + libc::SIGSEGV, "raises SIGSEGV");
    let mut waiting = fixture.command("pmu trap ./owner wait").spawn().unwrap();
    BufReader::new(waiting.stdout.as_mut().unwrap()).read_line(&mut String::new()).unwrap();
    // SAFETY: the call takes no pointers, and the child has not been waited for.
    unsafe { libc::kill(waiting.id() as i32, libc::SIGINT) };
    assert_eq!(waiting.wait().unwrap().code(), Some(128 + libc::SIGINT));
}

#[test]
fn a_mistake_in_the_flags_is_refused() {
    let fixture = Fixture::new();
    for (flags, message) in [
        ("--ring 1", "0, 3"),
        ("--signal KILL", "can be caught"),
        ("--signal 65", "from 1 to 64"),
        ("--signal NMI", "such as USR1"),
        ("--msr 0x199", "such as 0x199=0x1000"),
        ("--msr 0x100000000=1", "32 bits"),
        ("--msr 0x186=1", "simulated already"),
    ] {
        fixture.fail(&format!("pmu trap {flags} true"), 2, message);
    }
    fixture.fail("pmu trap --cpu nehalem --apic x2apic true", 1, "nehalem has no x2APIC mode");
}
