//! The system calls of a tracer.
//!
//! nix makes them, except for those that take or give a signal. Its `Signal` has no real-time signals,
//! which a traced program must be able to receive.

use crate::sys::process;
use libc::{c_int, c_long, c_uint, c_void, pid_t};
use nix::errno::Errno;
use nix::sched::{CpuSet, sched_getcpu, sched_setaffinity};
use nix::sys::ptrace::{self, Options};
use nix::unistd::Pid;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus};
use std::{io, mem, ptr};

/// RFLAGS.TF.
pub(super) const TRAP_FLAG: u64 = 1 << 8;

/// What [`wait`] saw.
pub(super) enum Stop {
    Ended(ExitStatus),
    /// One of the `PTRACE_EVENT_` values.
    Event(c_int),
    Signal(c_int),
}

/// Starts a program that stops before its first instruction, at the same addresses on every run.
pub(super) fn spawn(command: &mut Command) -> io::Result<pid_t> {
    process::end_with_this_thread(command);
    // SAFETY: the closure makes only system calls, which is allowed between fork and exec.
    unsafe {
        command.pre_exec(|| {
            process::stop_randomising();
            Ok(ptrace::traceme()?)
        });
    }
    Ok(command.spawn()?.id() as pid_t)
}

/// Keeps this thread, and the programs that it starts, on the CPU that it is on. Each step is two
/// context switches, which are several times faster on one CPU.
pub(super) fn stay_on_this_cpu() {
    let mut set = CpuSet::new();
    if sched_getcpu().and_then(|cpu| set.set(cpu)).is_ok() {
        _ = sched_setaffinity(Pid::from_raw(0), &set);
    }
}

/// Waits for a thread that this thread traces: `tid`, or with -1 any.
pub(super) fn wait(tid: pid_t) -> io::Result<(pid_t, Stop)> {
    loop {
        match wait_once(tid, 0) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            result => return result,
        }
    }
}

/// Like [`wait`] for any thread, if one has something to report now.
pub(super) fn poll() -> Option<(pid_t, Stop)> {
    wait_once(-1, libc::WNOHANG).ok().filter(|(tid, _)| *tid != 0)
}

fn wait_once(tid: pid_t, flags: c_int) -> io::Result<(pid_t, Stop)> {
    let mut status = 0;
    // SAFETY: the pointer is good for the call.
    let result =
        unsafe { libc::waitpid(tid, &mut status, libc::__WALL | libc::__WNOTHREAD | flags) };
    let stop = match status >> 16 {
        _ if !libc::WIFSTOPPED(status) => Stop::Ended(ExitStatus::from_raw(status)),
        0 => Stop::Signal(libc::WSTOPSIG(status)),
        event => Stop::Event(event),
    };
    Ok((Errno::result(result)?, stop))
}

/// Restarts a stopped thread with `request`, and delivers `signal` to it unless that is 0.
fn restart(request: c_uint, tid: pid_t, signal: c_int) -> io::Result<()> {
    // SAFETY: the requests that restart a thread follow no pointer.
    let result =
        unsafe { libc::ptrace(request as _, tid, ptr::null_mut::<c_void>(), signal as usize) };
    Errno::result(result)?;
    Ok(())
}

pub(super) fn follow_children(tid: pid_t) -> io::Result<()> {
    let options = Options::PTRACE_O_TRACECLONE
        | Options::PTRACE_O_TRACEFORK
        | Options::PTRACE_O_TRACEVFORK
        | Options::PTRACE_O_TRACEEXEC
        | Options::PTRACE_O_EXITKILL;
    Ok(ptrace::setoptions(Pid::from_raw(tid), options)?)
}

/// Runs one instruction, after delivering `signal` unless that is 0.
pub(super) fn step(tid: pid_t, signal: c_int) -> io::Result<()> {
    restart(libc::PTRACE_SINGLESTEP as _, tid, signal)
}

pub(super) fn resume(tid: pid_t, signal: c_int) -> io::Result<()> {
    clear_trap_flag(tid)?;
    restart(libc::PTRACE_CONT as _, tid, signal)
}

pub(super) fn detach(tid: pid_t) -> io::Result<()> {
    clear_trap_flag(tid)?;
    Ok(ptrace::detach(Pid::from_raw(tid), None)?)
}

/// Once a stepped program has run POPF, Linux assumes that the program set the flag, and leaves it set.
fn clear_trap_flag(tid: pid_t) -> io::Result<()> {
    let flags = registers(tid)?.eflags & !TRAP_FLAG;
    set_register(tid, mem::offset_of!(libc::user_regs_struct, eflags), flags)
}

pub(super) fn set_ip(tid: pid_t, ip: u64) -> io::Result<()> {
    set_register(tid, mem::offset_of!(libc::user_regs_struct, rip), ip)
}

fn set_register(tid: pid_t, offset: usize, value: u64) -> io::Result<()> {
    let offset = ptr::without_provenance_mut(offset);
    Ok(ptrace::write_user(Pid::from_raw(tid), offset, value as c_long)?)
}

pub(super) fn registers(tid: pid_t) -> io::Result<libc::user_regs_struct> {
    Ok(ptrace::getregs(Pid::from_raw(tid))?)
}

/// The `si_code` of the signal that stopped a thread. It fails for a stop by job control.
pub(super) fn signal_cause(tid: pid_t) -> io::Result<c_int> {
    Ok(ptrace::getsiginfo(Pid::from_raw(tid))?.si_code)
}

/// The other thread of the event that stopped a thread.
pub(super) fn event_thread(tid: pid_t) -> io::Result<pid_t> {
    Ok(ptrace::getevent(Pid::from_raw(tid))? as pid_t)
}

/// Reads memory by aligned words, which never reach into another page. What cannot be read is zero,
/// and makes the result false.
pub(super) fn read(tid: pid_t, address: u64, bytes: &mut [u8]) -> bool {
    let (mut word, mut is_whole) = ([0; 8], true);
    for (index, byte) in bytes.iter_mut().enumerate() {
        let at = address.wrapping_add(index as u64);
        if index == 0 || at.is_multiple_of(8) {
            let read =
                ptrace::read(Pid::from_raw(tid), ptr::without_provenance_mut(at as usize & !7));
            is_whole &= read.is_ok();
            word = read.unwrap_or(0).to_le_bytes();
        }
        *byte = word[at as usize % 8];
    }
    is_whole
}

pub(super) fn signal_thread(tid: pid_t, signal: c_int) {
    // SAFETY: the call takes no pointers. The number is a traced thread's, so it has not been
    // reused.
    unsafe { libc::syscall(libc::SYS_tkill, c_long::from(tid), c_long::from(signal)) };
}
