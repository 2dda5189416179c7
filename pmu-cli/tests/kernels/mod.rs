//! From kernels that boot in QEMU to what `pmu` and perf say of their logs.

mod basics;
mod features;
mod fixtures;
mod guide;
mod panics;
mod profiles;

use crate::fixture::Fixture;
use pmu_tests::workspace;
use std::path::Path;

/// Runs a command that must succeed in `folder`, and gives all that it printed.
#[track_caller]
fn run_in(folder: &Path, kernel: &str, line: &str) -> String {
    let examples = workspace().join("examples/kernel");
    let fixture =
        Fixture::with_cargo().with("KERNEL", kernel).with("PMU", "pmu").with("FOLDER", folder);
    let fixture = fixture.with("ELF", examples.join("target/profiling").join(kernel));
    fixture.with("EXAMPLES", examples).out(&format!("exec 2>&1; cd \"$FOLDER\" || exit; {line}"))
}

/// Whether the QEMU under test can emulate an x2APIC, as it can from version 9 on.
fn has_x2apic() -> bool {
    let line = "\"${PMU_QEMU_SYSTEM:-qemu-system-x86_64}\" --version";
    let version = Fixture::with_shell().out(line);
    let major = version.split_once("version ").and_then(|it| it.1.split('.').next());
    major.expect(&version).parse::<u32>().unwrap() >= 9
}

/// An example kernel that has passed with no word from `pmu`, and has left `serial.log` in a directory
/// of its own.
struct Booted {
    fixture: Fixture,
    kernel: &'static str,
}

impl Booted {
    fn new(kernel: &'static str, words: &str) -> Self {
        Self::by(kernel, &format!("\"$EXAMPLES/boot\" {words} | tee serial.log"))
    }

    fn by(kernel: &'static str, line: &str) -> Self {
        let booted = Self { fixture: Fixture::new(), kernel };
        let printed = booted.run(line);
        assert!(!printed.contains("pmu: guest"), "{printed}");
        booted
    }

    #[track_caller]
    fn run(&self, line: &str) -> String {
        run_in(&self.fixture.path(""), self.kernel, line)
    }

    /// What `pmu` prints for the log.
    #[track_caller]
    fn pmu(&self, command: &str) -> String {
        self.run(&format!("pmu {command} serial.log --elf \"$ELF\""))
    }

    /// The most bytes that the kernel says a handler has put on its stack.
    fn stack_used(&self, handler: &str) -> usize {
        /// What the processor and the kernel's entry code have put there before.
        const ENTRY: usize = 704;
        let line = self.run("grep -a -o 'Bytes of stack: .*' serial.log");
        let mut words = line.split([' ', ',', '\n']).skip_while(|word| *word != handler);
        words.nth(1).unwrap().parse::<usize>().unwrap() - ENTRY
    }
}

/// The percentage of folded stacks' weight in those that have `frames`.
fn share(folded: &str, frames: &str) -> f64 {
    let stacks = folded.lines().filter_map(|line| {
        let (stack, weight) = line.rsplit_once(' ')?;
        Some((stack, weight.parse::<f64>().ok()?))
    });
    let with_frames = stacks.clone().filter(|(stack, _)| stack.contains(frames));
    100.0 * with_frames.map(|it| it.1).sum::<f64>() / stacks.map(|it| it.1).sum::<f64>()
}

#[track_caller]
fn assert_in_order(text: &str, parts: &[impl AsRef<str>]) {
    let mut rest = text;
    for part in parts.iter().map(AsRef::as_ref) {
        let found = rest.split_once(part);
        rest = found.unwrap_or_else(|| panic!("no `{part}` in its place in:\n{text}")).1;
    }
}
