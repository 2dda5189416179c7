//! The system calls of a tracer. Signals stay numbers, so that real-time ones pass through.

use libc::{c_int, c_long, c_uint, c_void, pid_t};
use std::mem::MaybeUninit;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus};
use std::{io, mem, ptr};

/// What [`wait`] saw.
pub(super) enum Stop {
    Ended(ExitStatus),
    /// One of the `PTRACE_EVENT_` values.
    Event(c_int),
    Signal(c_int),
}

fn checked(result: c_long) -> io::Result<c_long> {
    if result == -1 { Err(io::Error::last_os_error()) } else { Ok(result) }
}

/// Starts a program that stops before its first instruction, at the same addresses on every run.
pub(super) fn spawn(command: &mut Command) -> io::Result<pid_t> {
    crate::process::end_with_this_thread(command);
    // SAFETY: the closure makes only system calls, which is allowed between fork and exec.
    unsafe {
        command.pre_exec(|| {
            crate::process::stop_randomising();
            checked(libc::ptrace(libc::PTRACE_TRACEME, 0, ptr::null_mut::<c_void>(), 0usize))
                .map(drop)
        });
    }
    Ok(command.spawn()?.id() as pid_t)
}

/// Keeps this thread, and the programs that it starts, on the CPU that it is on. Each step is two
/// context switches, which are several times faster on one CPU.
pub(super) fn stay_on_this_cpu() {
    // SAFETY: zeros are an empty set, the number is checked against its size, and the pointer is
    // good for the call.
    unsafe {
        let mut set: libc::cpu_set_t = mem::zeroed();
        if let cpu @ 0..libc::CPU_SETSIZE = libc::sched_getcpu() {
            libc::CPU_SET(cpu as usize, &mut set);
            libc::sched_setaffinity(0, size_of_val(&set), &set);
        }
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
    Ok((checked(result.into())? as pid_t, stop))
}

/// A request whose data is a number.
fn tell(request: c_uint, tid: pid_t, data: c_int) -> io::Result<()> {
    // SAFETY: the callers' requests follow no pointer.
    checked(unsafe { libc::ptrace(request as _, tid, ptr::null_mut::<c_void>(), data as usize) })
        .map(drop)
}

/// # Safety
/// `request` must fill a whole `T`.
unsafe fn ask<T>(request: c_uint, tid: pid_t, address: u64) -> io::Result<T> {
    let mut answer = MaybeUninit::<T>::uninit();
    // SAFETY: the pointer is good for a `T`, and the caller says that success means it was filled.
    // The system call is made directly, since libc's wrapper returns a peeked word in another way.
    unsafe {
        checked(libc::syscall(
            libc::SYS_ptrace,
            c_long::from(request),
            c_long::from(tid),
            address,
            answer.as_mut_ptr(),
        ))?;
        Ok(answer.assume_init())
    }
}

pub(super) fn follow_children(tid: pid_t) -> io::Result<()> {
    let new_threads =
        libc::PTRACE_O_TRACECLONE | libc::PTRACE_O_TRACEFORK | libc::PTRACE_O_TRACEVFORK;
    tell(
        libc::PTRACE_SETOPTIONS as _,
        tid,
        new_threads | libc::PTRACE_O_TRACEEXEC | libc::PTRACE_O_EXITKILL,
    )
}

/// Runs one instruction, after delivering `signal` unless that is 0.
pub(super) fn step(tid: pid_t, signal: c_int) -> io::Result<()> {
    tell(libc::PTRACE_SINGLESTEP as _, tid, signal)
}

pub(super) fn resume(tid: pid_t, signal: c_int) -> io::Result<()> {
    clear_trap_flag(tid)?;
    tell(libc::PTRACE_CONT as _, tid, signal)
}

pub(super) fn detach(tid: pid_t) -> io::Result<()> {
    clear_trap_flag(tid)?;
    tell(libc::PTRACE_DETACH as _, tid, 0)
}

/// Once a stepped program has run POPF, Linux takes the flag for its own, and leaves it set.
fn clear_trap_flag(tid: pid_t) -> io::Result<()> {
    let flags = registers(tid)?.eflags & !0x100;
    set_register(tid, mem::offset_of!(libc::user_regs_struct, eflags), flags)
}

pub(super) fn set_ip(tid: pid_t, ip: u64) -> io::Result<()> {
    set_register(tid, mem::offset_of!(libc::user_regs_struct, rip), ip)
}

fn set_register(tid: pid_t, offset: usize, value: u64) -> io::Result<()> {
    // SAFETY: the request follows no pointer.
    checked(unsafe { libc::ptrace(libc::PTRACE_POKEUSER, tid, offset, value) }).map(drop)
}

pub(super) fn registers(tid: pid_t) -> io::Result<libc::user_regs_struct> {
    // SAFETY: the request fills this structure.
    unsafe { ask(libc::PTRACE_GETREGS as _, tid, 0) }
}

/// The `si_code` of the signal that stopped a thread. It fails for a stop by job control.
pub(super) fn signal_cause(tid: pid_t) -> io::Result<c_int> {
    // SAFETY: the request fills this structure.
    unsafe { ask::<libc::siginfo_t>(libc::PTRACE_GETSIGINFO as _, tid, 0) }.map(|info| info.si_code)
}

/// The other thread of the event that stopped a thread.
pub(super) fn event_thread(tid: pid_t) -> io::Result<pid_t> {
    // SAFETY: the request fills one word.
    unsafe { ask::<u64>(libc::PTRACE_GETEVENTMSG as _, tid, 0) }.map(|other| other as pid_t)
}

/// Reads memory by aligned words, which never reach into another page. What cannot be read is zero,
/// and makes the result false.
pub(super) fn read(tid: pid_t, address: u64, bytes: &mut [u8]) -> bool {
    let (mut word, mut is_whole) = ([0; 8], true);
    for (index, byte) in bytes.iter_mut().enumerate() {
        let at = address.wrapping_add(index as u64);
        if index == 0 || at.is_multiple_of(8) {
            // SAFETY: the request fills one word.
            let read = unsafe { ask(libc::PTRACE_PEEKTEXT as _, tid, at & !7) };
            is_whole &= read.is_ok();
            word = read.unwrap_or_default();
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
