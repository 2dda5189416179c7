//! `pmu pt`, run as its users run it.

mod calls;
mod programs;
mod raw;
mod recordings;
mod vectors;

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use tempfile::TempDir;

/// A directory to run programs in.
struct Desk(TempDir);

#[derive(Debug)]
struct Ran {
    status: i32,
    out: String,
    err: String,
}

impl Desk {
    fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn write(&self, name: &str, bytes: impl AsRef<[u8]>) -> &Self {
        std::fs::write(self.path(name), bytes).unwrap();
        self
    }

    /// The words are split at spaces. `pmu` stands for the command under test.
    fn command(&self, line: &str) -> Command {
        let pmu = |word| if word == "pmu" { env!("CARGO_BIN_EXE_pmu") } else { word };
        let mut words = line.split_whitespace().map(pmu);
        let mut command = Command::new(words.next().unwrap());
        command.args(words).current_dir(&self.0).env("HOME", self.0.path());
        command
    }

    fn feed(&self, line: &str, input: &[u8]) -> Ran {
        let mut command = self.command(line);
        let piped = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = piped.spawn().unwrap();
        _ = child.stdin.take().unwrap().write_all(input);
        let output = child.wait_with_output().unwrap();
        let [out, err] = [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
        Ran { status: output.status.code().unwrap(), out, err }
    }

    /// The output of a command that must succeed.
    #[track_caller]
    fn out(&self, line: &str) -> String {
        let ran = self.feed(line, b"");
        assert_eq!(ran.status, 0, "{line}: {ran:?}");
        ran.out
    }

    #[track_caller]
    fn fail(&self, line: &str, message: &str) {
        let ran = self.feed(line, b"");
        assert!(
            ran.status != 0 && ran.out.is_empty() && ran.err.contains(message),
            "{line}: {ran:?}"
        );
    }

    /// Builds a file of `sources` with the C compiler that Rust links with.
    fn build(&self, source: &str, flags: &str) -> &Self {
        let from = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/pt/sources").join(source);
        self.write(source, std::fs::read(&from).unwrap());
        self.out(&format!("cc {flags} -o {} {source}", from.file_stem().unwrap().display()));
        self
    }
}

/// A PSB+ of 64-bit code, while tracing is off.
fn psb() -> Vec<u8> {
    [&[0x02, 0x82].repeat(8)[..], &[0x99, 0x01, 0x02, 0x23]].concat()
}

const TIP: u8 = 0x0D;
const PGE: u8 = 0x11;
const FUP: u8 = 0x1D;
const PGD: u8 = 0x01;

/// A packet with an address of 32 bits.
fn packet(opcode: u8, address: u32) -> Vec<u8> {
    [&[0x40 | opcode][..], &address.to_le_bytes()].concat()
}

/// Code at 0x1000 runs up to its system call.
fn pass() -> Vec<u8> {
    [packet(PGE, 0x1000), vec![PGD]].concat()
}

/// Two pieces of code for the same trace: three short nops or a long one, and a system call.
const SHORT: [u8; 5] = [0x90, 0x90, 0x90, 0x0F, 0x05];
const LONG: [u8; 5] = [0x0F, 0x1F, 0x00, 0x0F, 0x05];
