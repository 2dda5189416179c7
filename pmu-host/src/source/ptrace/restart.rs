//! Finishing the system calls that only tracing has interrupted.
//!
//! Linux wakes a traced thread even for a signal that it ignores, and so does a request for a pause. Most calls then
//! start again by themselves. Some fail with EINTR, and a transfer that has begun returns what it has done. Those
//! are given the result that makes Linux start a call again unless a handler runs, and then the arguments for what
//! is left.

use super::memory::Memory;
use crate::sys::registers::{NO_SYSCALL, RED_ZONE, Registers};
use std::time::{Duration, Instant};

/// The results of a call that Linux will start again, unless a handler runs first.
const RESTARTS: [i64; 4] = [-512, -513, RESTART_UNLESS_HANDLED, -516];
const RESTART_UNLESS_HANDLED: i64 = -514;
const INTERRUPTED: i64 = -libc::EINTR as i64;
const IO_PGETEVENTS: i64 = 333;

/// These calls fail with EINTR, and have a timeout. They have to be seen as they start, for the time.
pub(super) const WITH_TIMEOUT: [i64; 6] = [
    libc::SYS_epoll_wait,
    libc::SYS_epoll_pwait,
    libc::SYS_epoll_pwait2,
    libc::SYS_rt_sigtimedwait,
    libc::SYS_semtimedop,
    libc::SYS_io_getevents,
];
/// These can fail with EINTR too, and have then done nothing.
const REPEATABLE: [i64; 16] = [
    libc::SYS_read,
    libc::SYS_readv,
    libc::SYS_write,
    libc::SYS_writev,
    libc::SYS_recvfrom,
    libc::SYS_recvmsg,
    libc::SYS_recvmmsg,
    libc::SYS_sendto,
    libc::SYS_sendmsg,
    libc::SYS_sendmmsg,
    libc::SYS_accept,
    libc::SYS_accept4,
    libc::SYS_connect,
    libc::SYS_semop,
    libc::SYS_io_uring_enter,
    IO_PGETEVENTS,
];
/// Linux takes no more parts in one call.
const MOST_PARTS: u64 = 1024;
/// So many of the parts that are left are asked for at once, since their list goes on the thread's stack.
const PARTS_AT_ONCE: usize = 64;

/// Whether Linux will move the thread back to its last system call, unless a handler runs.
pub(super) fn will_restart(registers: &Registers) -> bool {
    registers.orig_rax != NO_SYSCALL && RESTARTS.contains(&(registers.rax as i64))
}

/// The state of a thread's present system call.
#[derive(Default)]
pub(super) struct Restarter {
    /// When it first began, if it has a timeout.
    began: Option<Instant>,
    /// The bytes that it has transferred before it was started again.
    done: u64,
    /// Its own arguments, while it runs with others.
    arguments: Option<[u64; 6]>,
}

impl Restarter {
    /// The thread has stopped for a signal or a pause, perhaps straight after a call.
    pub(super) fn on_interruption(&mut self, registers: &mut Registers, memory: &Memory) {
        if is_cut_short(registers, memory) {
            self.done = registers.rax;
        } else if !has_failed_repeatably(registers) {
            return;
        }
        registers.rax = RESTART_UNLESS_HANDLED as u64;
    }

    /// A handler is about to run, or the tracer is about to go, so the call returns what it has done.
    pub(super) fn give_up(&mut self, registers: &mut Registers) {
        if let done @ 1.. = std::mem::take(self).done {
            registers.rax = done;
        }
    }

    /// A call is starting, perhaps again. Returns the registers that it should have, if those differ.
    pub(super) fn on_entry(&mut self, registers: &Registers, memory: &Memory) -> Option<Registers> {
        let (number, mut arguments) = (registers.orig_rax as i64, registers.arguments());
        let mut top = registers.rsp.wrapping_sub(RED_ZONE) & !7;
        let mut lend = |words: &[u64]| {
            top = top.wrapping_sub(8 * words.len() as u64);
            memory.write(top, &Vec::from_iter(words.iter().flat_map(|word| word.to_le_bytes())));
            top
        };
        if self.done != 0 {
            let rest = Vec::from_iter(
                parts_after(self.done, registers, memory).take(PARTS_AT_ONCE).flatten(),
            );
            let count = rest.len() as u64 / 2;
            match number {
                libc::SYS_writev => [arguments[1], arguments[2]] = [lend(&rest), count],
                // The control messages have gone with the first byte.
                libc::SYS_sendmsg => {
                    let parts = lend(&rest);
                    arguments[1] = lend(&[0, 0, parts, count, 0, 0, 0]);
                }
                _ => [arguments[1], arguments[2]] = *rest.first_chunk()?,
            }
        } else if WITH_TIMEOUT.contains(&number) {
            let Some(waited) = self.began.map(|began| began.elapsed()) else {
                self.began = Some(Instant::now());
                return None;
            };
            let position = match number {
                libc::SYS_rt_sigtimedwait => 2,
                libc::SYS_io_getevents => 4,
                _ => 3,
            };
            let timeout = &mut arguments[position];
            if matches!(number, libc::SYS_epoll_wait | libc::SYS_epoll_pwait) {
                *timeout =
                    u64::try_from(*timeout as i32).ok()?.saturating_sub(waited.as_millis() as u64);
            } else if *timeout != 0 {
                let [seconds, nanoseconds] =
                    [0, 8].map(|offset| memory.word(timeout.wrapping_add(offset)));
                let left = Duration::from_secs(seconds)
                    .saturating_add(Duration::from_nanos(nanoseconds))
                    .saturating_sub(waited);
                *timeout = lend(&[left.as_secs(), left.subsec_nanos().into()]);
            }
        } else {
            return None;
        }
        let mut changed = *registers;
        self.arguments = Some(registers.arguments());
        changed.set_arguments(arguments);
        Some(changed)
    }

    /// A call has ended. Returns whether a signal has interrupted it, in which case the stop for that must find the
    /// thread still there.
    pub(super) fn on_exit(
        &mut self,
        registers: &mut Registers,
        memory: &Memory,
        has_signal: impl FnOnce() -> bool,
    ) -> bool {
        self.arguments.take().inspect(|&arguments| registers.set_arguments(arguments));
        if let done @ 1.. = std::mem::take(&mut self.done) {
            registers.rax = done + u64::try_from(registers.rax as i64).unwrap_or(0);
        }
        let has_failed = has_failed_repeatably(registers);
        let is_interrupted = (has_failed || is_cut_short(registers, memory)) && has_signal();
        if has_failed && is_interrupted {
            registers.rax = RESTART_UNLESS_HANDLED as u64;
        }
        self.began = self.began.filter(|_| will_restart(registers));
        is_interrupted
    }
}

fn has_failed_repeatably(registers: &Registers) -> bool {
    let number = registers.orig_rax as i64;
    registers.rax as i64 == INTERRUPTED
        && (WITH_TIMEOUT.contains(&number) || REPEATABLE.contains(&number))
}

/// Whether the thread is at the end of a call that would natively have transferred more.
fn is_cut_short(registers: &Registers, memory: &Memory) -> bool {
    registers.rax as i64 > 0 && parts_after(registers.rax, registers, memory).next().is_some()
}

/// The address and the length of each part that a call which waits for all its bytes has left after so many.
fn parts_after(
    mut done: u64,
    registers: &Registers,
    memory: &Memory,
) -> impl Iterator<Item = [u64; 2]> {
    let [_, second, third, fourth, ..] = registers.arguments();
    let pair = move |address: u64| [0, 8].map(|offset| memory.word(address.wrapping_add(offset)));
    let waits_for_all = fourth as i32 & (libc::MSG_WAITALL | libc::MSG_PEEK | libc::MSG_DONTWAIT)
        == libc::MSG_WAITALL;
    let (single, [list, count]) = match registers.orig_rax as i64 {
        libc::SYS_write | libc::SYS_sendto => (Some([second, third]), [0, 0]),
        libc::SYS_recvfrom if waits_for_all => (Some([second, third]), [0, 0]),
        libc::SYS_writev => (None, [second, third]),
        libc::SYS_sendmsg => (None, pair(second.wrapping_add(16))),
        _ => (None, [0, 0]),
    };
    let parts = single
        .into_iter()
        .chain((0..count.min(MOST_PARTS)).map(move |index| pair(list.wrapping_add(16 * index))));
    parts.filter_map(move |[address, length]| {
        let skipped = done.min(length);
        done -= skipped;
        (skipped < length).then_some([address.wrapping_add(skipped), length - skipped])
    })
}
