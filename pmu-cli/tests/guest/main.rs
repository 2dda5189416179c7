//! `pmu qemu`, as a user runs it.

mod distribution;
mod ending;
mod linux;
mod refusing;
mod tiny;
mod unikernel;

use distribution::output_of;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use tempfile::TempDir;

/// With this device, a guest that has passed makes QEMU exit with [`PASSED`].
const DEBUG_EXIT: [&str; 3] = ["--", "-device", "isa-debug-exit,iobase=0xf4"];
const PASSED: Option<i32> = Some(33);

fn pmu() -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_pmu"));
    command.stdin(Stdio::null());
    command
}

#[derive(Debug)]
struct Ran {
    status: Option<i32>,
    out: String,
    err: String,
}

impl Ran {
    fn of(command: &mut Command) -> Self {
        let output = command.output().unwrap();
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        Self { status: output.status.code(), out: text(&output.stdout), err: text(&output.stderr) }
    }
}

/// `programs/tiny.S`, built in a directory of its own.
struct Tiny(TempDir);

impl Tiny {
    fn build(flags: &[&str]) -> Self {
        let tiny = Self(tempfile::tempdir().unwrap());
        let mut gcc = Command::new("gcc");
        gcc.args(["-m32", "-nostdlib", "-static", "-Wl,-Ttext-segment=0x100000,--build-id=none"]);
        gcc.args(flags).arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/guest/programs/tiny.S"));
        output_of(gcc.arg("-o").arg(tiny.path("kernel")));
        tiny
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// Further arguments go to QEMU.
    fn command(&self) -> Command {
        let mut command = pmu();
        command.args(["qemu", "--cpu", "skylake", "--kernel", "kernel", "--trace-msr", "trace"]);
        command.args(DEBUG_EXIT).current_dir(&self.0);
        command
    }
}

/// Each command of a script from `--trace-msr`, and what `pmu msr` answers to it.
fn replay(cpu: &str, script: &Path) -> Vec<(String, String)> {
    let answers = output_of(pmu().args(["msr", "--cpu", cpu]).arg(script));
    let script = std::fs::read_to_string(script).unwrap();
    let commands = script.lines().filter(|line| !line.starts_with('#'));
    assert_eq!(commands.clone().count(), answers.lines().count());
    commands.map(String::from).zip(answers.lines().map(String::from)).collect()
}
