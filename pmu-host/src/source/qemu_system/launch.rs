//! Starting QEMU with the monitor and the plugin.

use super::control::Control;

use super::Guest;
use super::image::{self, Format};
use crate::os::vm::{self, GuestError, Vcpu};
use crate::sys::launching::{SharedFile, program_in, search_path};
use crate::sys::process::end_with_this_thread;
use crate::sys::signals::RUNNING_PROGRAM;
use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use pmu_qemu::system::{Inbox, PLUGIN, option_rom};
use pmu_sim::Machine;
use std::ffi::{OsStr, OsString};
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::atomic::Ordering;

const PROGRAM: &str = "qemu-system-x86_64";
/// Names another QEMU than the one on the path.
const VARIABLE: &str = "PMU_QEMU_SYSTEM";

const NEEDS_TCG: &str = "the guest has to be emulated, so that its instructions can be seen";
const REFUSED: [(&str, &str); 8] = [
    ("accel", NEEDS_TCG),
    ("enable-kvm", NEEDS_TCG),
    ("cpu", "the processor is chosen with --cpu"),
    ("kernel", "use --kernel"),
    ("daemonize", "QEMU has to stay beside the simulator"),
    ("qtest", "PMIs are sent that way"),
    ("loadvm", "a snapshot does not hold the PMU"),
    ("incoming", "a snapshot does not hold the PMU"),
];

/// Each is left out if the user gives that option.
const DEFAULTS: [(&str, &str); 4] = [
    ("m", "512M"),
    ("display", "none"),
    ("serial", "stdio"),
    // An instruction takes a nanosecond, however long the simulator does.
    ("icount", "shift=0,sleep=off"),
];

/// QEMU's arguments, but for those that connect it to this process.
pub(super) fn arguments_for(guest: &Guest, machine: &Machine) -> Result<Vec<OsString>, GuestError> {
    let is_given = |option: &str| {
        let mut words = guest.qemu_arguments.iter().filter_map(|word| word.to_str());
        words.any(|word| word.starts_with('-') && word.trim_start_matches('-') == option)
    };
    if let Some((option, why)) = REFUSED.into_iter().find(|(option, _)| is_given(option)) {
        return Err(GuestError::Option(option, why));
    }
    let format = image::format_of(&guest.kernel)?;
    let mut arguments: Vec<OsString> = vec!["-nodefaults".into(), "-no-reboot".into()];
    let mut add = |option: &str, value: &OsStr| {
        arguments.extend([format!("-{option}").into(), value.into()]);
    };
    // An SMI would enter system-management mode without an exit to the monitor.
    add("machine", "smm=off".as_ref());
    add("cpu", vm::qemu_cpu(machine).as_ref());
    for (option, value) in DEFAULTS.into_iter().filter(|(option, _)| !is_given(option)) {
        add(option, value.as_ref());
    }
    add("kernel", guest.kernel.as_ref());
    if let Some(initrd) = &guest.initrd {
        // For Multiboot it is a list of modules, with their arguments.
        if format != Format::Multiboot {
            image::head_of(initrd)?;
        }
        add("initrd", initrd.as_ref());
    }
    let text = guest.command_line.to_string_lossy();
    let has_console = text.split_whitespace().any(|word| word.starts_with("console="));
    let mut command_line = OsString::new();
    if format == Format::BzImage && !has_console {
        command_line.push("console=ttyS0 ");
    }
    command_line.push(&guest.command_line);
    add("append", &command_line);
    arguments.extend(guest.qemu_arguments.iter().cloned());
    Ok(arguments)
}

impl Guest {
    /// The QEMU that a run would start.
    pub fn qemu() -> Option<PathBuf> {
        search_path(&program_in(VARIABLE, PROGRAM))
    }
}

pub(super) struct Launcher {
    program: PathBuf,
    plugin: SharedFile,
    monitor: SharedFile,
}

impl Launcher {
    pub(super) fn find() -> Result<Self, GuestError> {
        let name = program_in(VARIABLE, PROGRAM);
        let found = search_path(&name).filter(|path| path.is_file());
        let program = found.ok_or(GuestError::NoQemu(name.into()))?;
        let plugin = SharedFile::new(c"pmu-plugin", PLUGIN)?;
        let monitor = SharedFile::new(c"pmu-monitor", &option_rom(Vcpu::intercepts))?;
        Ok(Self { program, plugin, monitor })
    }

    pub(super) fn start(&self, arguments: &[OsString]) -> io::Result<Qemu> {
        self.spawn(Command::new(&self.program).args(arguments))
    }

    /// Checks whether this QEMU can load the plugin at all, after a run in which the plugin never spoke.
    pub(super) fn check_plugin(&self) -> Result<(), GuestError> {
        let mut command = Command::new(&self.program);
        command.args(["-nodefaults", "-display", "none"]);
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
        let greets = Inbox::default().fill(&self.spawn(&mut command)?.plugin)?;
        greets.then_some(()).ok_or_else(|| GuestError::NoPlugin(self.program.clone()))
    }

    fn spawn(&self, command: &mut Command) -> io::Result<Qemu> {
        let [(plugin, a), (qmp, b), (qtest, c)] =
            [UnixStream::pair()?, UnixStream::pair()?, UnixStream::pair()?];
        let inherited @ [to_plugin, to_qmp, to_qtest] = [&a, &b, &c].map(AsRawFd::as_raw_fd);
        command.args(["-option-rom", &self.monitor.path]);
        command.args(["-plugin", &format!("file={},socket={to_plugin}", self.plugin.path)]);
        command.args(["-chardev", &format!("socket,id=pmu-qmp,fd={to_qmp}")]);
        command.args(["-chardev", &format!("socket,id=pmu-qtest,fd={to_qtest}")]);
        command.args(["-mon", "chardev=pmu-qmp,mode=control"]);
        command.args(["-object", "qtest,id=pmu-qtest,chardev=pmu-qtest,log=none"]);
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
        Ok(Qemu { child, plugin, control: Control::new(qmp, qtest) })
    }
}

/// A QEMU that is running. It is killed if this is dropped.
pub(super) struct Qemu {
    child: Child,
    pub(super) plugin: UnixStream,
    pub(super) control: Control,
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
