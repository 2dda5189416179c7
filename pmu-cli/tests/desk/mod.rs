//! A scratch folder to run commands in, and what they print.

use std::ffi::{OsStr, OsString};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Once;
use std::{env, fs};
use tempfile::TempDir;

/// The command under test.
pub(crate) const PMU: &str = env!("CARGO_BIN_EXE_pmu");
/// The folder of these tests.
pub(crate) const TESTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests");

/// In each line that it runs, `pmu` is the command under test.
pub(crate) struct Desk {
    folder: TempDir,
    has_shell: bool,
    variables: Vec<(&'static str, OsString)>,
}

#[derive(Debug)]
pub(crate) struct Ran {
    pub(crate) status: i32,
    pub(crate) out: String,
    pub(crate) err: String,
}

impl Ran {
    /// It must exit, and not die of a signal.
    #[track_caller]
    pub(crate) fn of(command: &mut Command) -> Self {
        Self::fed(command, b"")
    }

    #[track_caller]
    fn fed(command: &mut Command, input: &[u8]) -> Self {
        let stdin = if input.is_empty() { Stdio::null() } else { Stdio::piped() };
        command.stdin(stdin).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.spawn().unwrap();
        _ = child.stdin.take().map(|mut stdin| stdin.write_all(input));
        let output = child.wait_with_output().unwrap();
        let Some(status) = output.status.code() else { panic!("{command:?}: {output:?}") };
        let [out, err] =
            [output.stdout, output.stderr].map(|it| String::from_utf8_lossy(&it).into_owned());
        Self { status, out, err }
    }
}

impl Desk {
    /// Lines are split at spaces. They get no variable but `PATH`, since the C library reads each
    /// at start-up, and that shows in a count.
    pub(crate) fn new() -> Self {
        let folder = TempDir::new().unwrap();
        let path = env::var("PATH").unwrap();
        Self { folder, has_shell: false, variables: vec![("PATH", path.into())] }
    }

    /// Lines go to bash, with `$TESTS`. The folder is their home, where perf keeps its copies.
    pub(crate) fn with_shell() -> Self {
        let desk = Self { has_shell: true, ..Self::new() };
        let built = Path::new(PMU).parent().unwrap().display();
        let (path, home) = (format!("{built}:{}", env::var("PATH").unwrap()), desk.path(""));
        desk.with("PATH", path).with("HOME", home).with("TESTS", TESTS)
    }

    /// The same in the user's own home, which cargo needs.
    pub(crate) fn with_cargo() -> Self {
        Self::with_shell().with("HOME", env::home_dir().unwrap())
    }

    pub(crate) fn with(mut self, variable: &'static str, value: impl AsRef<OsStr>) -> Self {
        self.variables.push((variable, value.as_ref().into()));
        self
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub(crate) fn write(&self, name: &str, bytes: impl AsRef<[u8]>) -> &Self {
        fs::write(self.path(name), bytes).unwrap();
        self
    }

    /// Builds `source`, a path below [`TESTS`], with the C compiler that Rust links with.
    #[track_caller]
    pub(crate) fn compile(&self, source: &str, flags: &[&str]) -> &Self {
        let source = Path::new(TESTS).join(source);
        let mut cc = Command::new("cc");
        if source.extension().unwrap() == "s" {
            cc.args(["-nostdlib", "-static"]);
        }
        cc.current_dir(&self.folder).args(flags).arg("-o").arg(source.file_stem().unwrap());
        let ran = Ran::of(cc.arg(source));
        assert_eq!(ran.status, 0, "{ran:?}");
        self
    }

    /// All three of its streams are pipes.
    pub(crate) fn command(&self, line: &str) -> Command {
        hand_down_no_ignored_signal();
        let words = match self.has_shell {
            true => vec!["bash", "-o", "pipefail", "-c", line],
            false => line.split(' ').collect(),
        };
        let mut command = Command::new(if words[0] == "pmu" { PMU } else { words[0] });
        if !self.has_shell {
            command.env_clear();
        }
        command.args(&words[1..]).current_dir(&self.folder).envs(self.variables.clone());
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    #[track_caller]
    pub(crate) fn feed(&self, line: &str, input: &[u8]) -> Ran {
        Ran::fed(&mut self.command(line), input)
    }

    #[track_caller]
    pub(crate) fn run(&self, line: &str) -> Ran {
        self.feed(line, b"")
    }

    #[track_caller]
    pub(crate) fn succeed(&self, line: &str) -> Ran {
        let ran = self.run(line);
        assert_eq!(ran.status, 0, "{line}: {ran:?}");
        ran
    }

    /// The output of a command that must succeed.
    #[track_caller]
    pub(crate) fn out(&self, line: &str) -> String {
        self.succeed(line).out
    }

    /// The same by lines, with single spaces, and without empty lines and comments.
    #[track_caller]
    pub(crate) fn rows(&self, line: &str) -> Vec<String> {
        let out = self.out(line);
        let rows = out.lines().map(single_spaced);
        rows.filter(|row| !row.is_empty() && !row.starts_with('#')).collect()
    }

    /// It must say `message`, and exit with `status`.
    #[track_caller]
    pub(crate) fn fail(&self, line: &str, status: i32, message: &str) {
        let ran = self.run(line);
        assert!(ran.status == status && ran.err.contains(message), "{line}: {ran:?}");
    }

    /// It must say `message` and fail, with nothing on standard output.
    #[track_caller]
    pub(crate) fn refuses(&self, line: &str, message: &str) {
        let ran = self.run(line);
        let has_failed = ran.status != 0 && ran.out.is_empty();
        assert!(has_failed && ran.err.contains(message), "{line}: {ran:?}");
    }
}

pub(crate) fn single_spaced(line: &str) -> String {
    Vec::from_iter(line.split_whitespace()).join(" ")
}

/// Under nohup, or in the background of a script, the tests start with signals ignored. A child
/// would inherit that, and never end when it is sent one. It does not inherit a handler.
fn hand_down_no_ignored_signal() {
    extern "C" fn nothing(_: libc::c_int) {}
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        for signal in [libc::SIGINT, libc::SIGQUIT, libc::SIGTERM, libc::SIGHUP] {
            // SAFETY: the handler does nothing, and what is put back was there before.
            unsafe {
                let earlier = libc::signal(signal, nothing as *const () as libc::sighandler_t);
                if earlier != libc::SIG_IGN {
                    libc::signal(signal, earlier);
                }
            }
        }
    });
}
