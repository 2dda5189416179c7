//! `pmu pt`, run as its users run it.

mod vectors;

use std::io::Write;
use std::path::PathBuf;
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
}
