//! What the engines share about Linux's processes.

use libc::{c_int, pid_t};
use nix::sys::personality::{self, Persona};
use nix::sys::prctl;
use nix::sys::signal::Signal;
use nix::unistd::{getpid, getppid};
use std::fs;
use std::os::unix::process::CommandExt;
use std::process::Command;

/// Has the command's process killed when the thread that starts it ends, however early that is.
pub(crate) fn end_with_this_thread(command: &mut Command) {
    let parent = getpid();
    // SAFETY: the calls may be made between fork and exec, and take no pointers.
    unsafe {
        command.pre_exec(move || {
            _ = prctl::set_pdeathsig(Signal::SIGKILL);
            // That request comes too late if the parent has died since the fork.
            if getppid() != parent {
                libc::_exit(1);
            }
            Ok(())
        })
    };
}

/// Gives the programs that this process execs the same addresses on every run. It may be called
/// between fork and exec. Containers may refuse it, which [`is_randomised`] then shows.
pub(crate) fn stop_randomising() {
    _ = personality::get().and_then(|old| personality::set(old | Persona::ADDR_NO_RANDOMIZE));
}

pub(crate) fn is_randomised(pid: pid_t) -> bool {
    let text = fs::read_to_string(format!("/proc/{pid}/personality")).unwrap_or_default();
    c_int::from_str_radix(text.trim(), 16).is_ok_and(|flags| flags & libc::ADDR_NO_RANDOMIZE == 0)
}

/// Whether a thread exists, and is no zombie.
pub(crate) fn is_alive(tid: pid_t) -> bool {
    status_line(tid, "State:").is_some_and(|state| !state.starts_with(['Z', 'X']))
}

pub(crate) fn status_field(tid: pid_t, name: &str) -> Option<u32> {
    status_line(tid, name)?.parse().ok()
}

fn status_line(tid: pid_t, name: &str) -> Option<String> {
    let status = fs::read(format!("/proc/{tid}/status")).ok()?;
    String::from_utf8_lossy(&status)
        .lines()
        .find_map(|line| Some(line.strip_prefix(name)?.trim().to_owned()))
}
