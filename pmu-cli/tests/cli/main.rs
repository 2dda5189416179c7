//! The `pmu` command, run as its users run it.

mod baseline;
mod branches;
mod describing;
mod engines;
mod outliving;
mod precise;
mod record;
mod stat;
mod traces;

use pmu_trace::perf_data::Reader;
use pmu_trace::{Record, Sample, What};
use std::collections::HashMap;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use tempfile::TempDir;

/// A directory to run `pmu` in.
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

    /// Builds a file of `programs` with the C compiler that Rust links with.
    fn build(&self, source: &str, flags: &[&str]) -> &Self {
        let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/cli/programs").join(source);
        let mut cc = Command::new("cc");
        if source.extension().unwrap() == "s" {
            cc.args(["-nostdlib", "-static"]);
        }
        assert!(
            cc.args(flags)
                .arg("-o")
                .arg(self.0.path().join(source.file_stem().unwrap()))
                .arg(source)
                .status()
                .unwrap()
                .success()
        );
        self
    }

    fn build_loop(&self, turns: u64) -> &Self {
        self.build("loop.s", &[&format!("-Wa,--defsym,TURNS={turns}")])
    }

    /// The words are split at spaces. `pmu` stands for the command under test.
    fn command(&self, line: &str) -> Command {
        let mut words = line.split(' ');
        let program = words.next().unwrap();
        let mut command =
            Command::new(if program == "pmu" { env!("CARGO_BIN_EXE_pmu") } else { program });
        // The C library reads every variable at start-up, so their number shows in a profile.
        command
            .args(words)
            .current_dir(self.0.path())
            .env_clear()
            .envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    fn feed(&self, line: &str, input: &[u8]) -> Ran {
        let mut child = self.command(line).spawn().unwrap();
        _ = child.stdin.take().unwrap().write_all(input);
        let output = child.wait_with_output().unwrap();
        let text = |bytes: Vec<u8>| String::from_utf8_lossy(&bytes).into_owned();
        Ran {
            status: output.status.code().unwrap_or_else(|| panic!("`{line}`: {}", output.status)),
            out: text(output.stdout),
            err: text(output.stderr),
        }
    }

    fn run(&self, line: &str) -> Ran {
        self.feed(line, b"")
    }

    #[track_caller]
    fn succeed(&self, line: &str) -> Ran {
        let ran = self.run(line);
        assert_eq!(ran.status, 0, "{ran:?}");
        ran
    }

    /// The addresses of a program's labels.
    fn labels(&self, program: &str) -> HashMap<String, u64> {
        let entry = |line: &str| {
            let (address, rest) = line.split_once(' ')?;
            Some((rest[2..].into(), u64::from_str_radix(address, 16).ok()?))
        };
        self.succeed(&format!("nm {program}")).out.lines().filter_map(entry).collect()
    }

    /// Those of `perf.data`.
    fn records(&self) -> Vec<Record> {
        let file = std::fs::File::open(self.path("perf.data")).unwrap();
        Reader::new(file).unwrap().map(Result::unwrap).collect()
    }

    fn samples(&self) -> Vec<Sample> {
        let sample = |record: Record| match record.what {
            What::Sample(sample) => Some(sample),
            _ => None,
        };
        self.records().into_iter().filter_map(sample).collect()
    }

    #[track_caller]
    fn fail(&self, line: &str, status: i32, message: &str) {
        let ran = self.run(line);
        assert!(ran.status == status && ran.err.contains(message), "{ran:?}");
    }
}
