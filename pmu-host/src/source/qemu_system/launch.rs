//! Starting QEMU with the monitor and the plugin.

use super::arguments::Guest;
use super::control::Control;
use super::startup::MONITOR_SLOT;
use crate::os::vm::{GuestError, Processors};
use crate::sys::launching::{SharedFile, program_in, search_path};
use crate::sys::process::end_with_this_thread;
use crate::sys::signals::RUNNING_PROGRAM;
use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use pmu_qemu::system::monitor::{Monitor, layout};
use pmu_qemu::system::{PLUGIN, Reader, VERSION_VARIABLE};
use std::ffi::OsString;
use std::io::{self, Read};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::atomic::Ordering;

const PROGRAM: &str = "qemu-system-x86_64";
/// Names another QEMU than the one on the path.
const VARIABLE: &str = "PMU_QEMU_SYSTEM";

/// From each of these releases of QEMU on, the plugin asks for this version of its interface.
const INTERFACES: [([u32; 2], u32); 3] = [([7, 2], 1), ([9, 0], 2), ([11, 1], 7)];

impl Guest {
    /// The QEMU that a run would start.
    pub fn qemu() -> Option<PathBuf> {
        search_path(&program_in(VARIABLE, PROGRAM))
    }
}

pub(super) struct Launcher {
    program: PathBuf,
    interface: u32,
    plugin: SharedFile,
}

/// This process's ends of what connects it to QEMU.
pub(super) struct Connection {
    pub(super) plugin: Reader,
    pub(super) control: Control,
    pub(super) monitor: Monitor,
}

impl Launcher {
    pub(super) fn find() -> Result<Self, GuestError> {
        let name = program_in(VARIABLE, PROGRAM);
        let found = search_path(&name).filter(|path| path.is_file());
        let program = found.ok_or(GuestError::NoQemu(name.into()))?;
        let output = Command::new(&program).arg("-version").stdin(Stdio::null()).output()?;
        let release = release_in(&String::from_utf8_lossy(&output.stdout));
        let Some(&(_, interface)) = INTERFACES.iter().rfind(|(first, _)| release >= Some(*first))
        else {
            let why = release.map(|[major, minor]| format!(", since it is QEMU {major}.{minor}"));
            return Err(GuestError::NoPlugin(program, why.unwrap_or_default()));
        };
        Ok(Self { program, interface, plugin: SharedFile::new(c"pmu-plugin", PLUGIN)? })
    }

    pub(super) fn start(
        &self,
        arguments: &[OsString],
        processors: &Processors,
    ) -> io::Result<(Qemu, Connection)> {
        self.spawn(Command::new(&self.program).args(arguments), processors)
    }

    /// Checks whether this QEMU can load the plugin at all, after a run in which the plugin never spoke.
    pub(super) fn check_plugin(&self, processors: &Processors) -> Result<(), GuestError> {
        let mut command = Command::new(&self.program);
        command.args(["-nodefaults", "-display", "none"]);
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::piped());
        let (mut qemu, connection) = self.spawn(&mut command, processors)?;
        if connection.plugin.chunk()?.is_some() {
            return Ok(());
        }
        let mut said = String::new();
        qemu.child.stderr.take().map(|mut it| it.read_to_string(&mut said)).transpose()?;
        let reason = said.lines().last().and_then(|line| line.rsplit(": ").next());
        let why = reason.map_or(String::new(), |reason| format!(" (it says: {reason})"));
        Err(GuestError::NoPlugin(self.program.clone(), why))
    }

    fn spawn(
        &self,
        command: &mut Command,
        processors: &Processors,
    ) -> io::Result<(Qemu, Connection)> {
        let [(plugin, a), (qmp, b), (qtest, c)] =
            [UnixStream::pair()?, UnixStream::pair()?, UnixStream::pair()?];
        let files = [SharedFile::new(c"pmu-link", &[])?, SharedFile::new(c"pmu-monitor", &[])?];
        let [link, memory] = &files;
        let plugin = Reader::create(&link.file, plugin)?;
        let monitor = Monitor::create(&memory.file, |msr| processors.intercepts(msr))?;

        let inherited @ [to_plugin, to_qmp, to_qtest] = [&a, &b, &c].map(AsRawFd::as_raw_fd);
        let (size, [device, function]) = (layout::SIZE, MONITOR_SLOT);
        let memory = format!("mem-path={},size={size},share=on", memory.path);
        for (option, value) in [
            ("-object", format!("memory-backend-file,id=pmu-monitor,{memory}")),
            ("-device", format!("ivshmem-plain,memdev=pmu-monitor,addr={device:x}.{function}")),
            ("-plugin", format!("file={},socket={to_plugin},link={}", self.plugin.path, link.path)),
            ("-chardev", format!("socket,id=pmu-qmp,fd={to_qmp}")),
            ("-chardev", format!("socket,id=pmu-qtest,fd={to_qtest}")),
            ("-qmp", "chardev:pmu-qmp".into()),
            ("-object", "qtest,id=pmu-qtest,chardev=pmu-qtest,log=none".into()),
        ] {
            command.arg(option).arg(value);
        }
        command.env(VERSION_VARIABLE, self.interface.to_string());
        end_with_this_thread(command);
        // SAFETY: `fcntl` may be called between fork and exec, and the sockets stay open until the
        // command has been spawned.
        unsafe {
            command.pre_exec(move || {
                for socket in inherited {
                    fcntl(BorrowedFd::borrow_raw(socket), FcntlArg::F_SETFD(FdFlag::empty()))?;
                }
                Ok(())
            })
        };

        let child = command.spawn()?;
        RUNNING_PROGRAM.store(child.id() as i32, Ordering::SeqCst);
        Ok((
            Qemu { child, _files: files },
            Connection { plugin, control: Control::new(qmp, qtest), monitor },
        ))
    }
}

/// The major and the minor number in the output of `-version`.
fn release_in(text: &str) -> Option<[u32; 2]> {
    let mut numbers = text.split_once("version ")?.1.split(['.', ' ']).map(str::parse);
    Some([numbers.next()?.ok()?, numbers.next()?.ok()?])
}

/// A QEMU that is running. It is killed if this is dropped.
pub(super) struct Qemu {
    child: Child,
    /// It opens these through this process.
    _files: [SharedFile; 2],
}

impl Qemu {
    pub(super) fn wait(&mut self) -> io::Result<ExitStatus> {
        self.child.wait()
    }
}

impl Drop for Qemu {
    fn drop(&mut self) {
        RUNNING_PROGRAM.store(0, Ordering::SeqCst);
        _ = self.child.kill();
        _ = self.child.wait();
    }
}
