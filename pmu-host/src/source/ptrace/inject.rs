//! Making a stopped thread run system calls for the tracer.

use super::requests::{self, Resume, Stop};
use super::seccomp::Filters;
use crate::sys::registers::{NO_SYSCALL, RED_ZONE, Registers};
use libc::pid_t;
use std::collections::VecDeque;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

const SYSCALL: [u8; 2] = [0x0F, 0x05];

/// The thread is left as it was once this is dropped, but for its registers, which the caller has to set.
pub(super) struct Injector<'a> {
    tid: pid_t,
    registers: Registers,
    memory: &'a File,
    filters: &'a Filters,
    /// It gets a stop that means that the thread is ending.
    stops: &'a mut VecDeque<(pid_t, Stop)>,
    mask: u64,
    /// The bytes that have been replaced.
    replaced: Vec<(u64, Vec<u8>)>,
    /// Whether a signal that cannot be blocked has come meanwhile.
    must_stop: bool,
}

impl<'a> Injector<'a> {
    /// A thread needs this only straight after a clone, or after an exec, when it is alone. In the second case
    /// there is no SYSCALL before it, so one is written over its code.
    pub(super) fn new(
        tid: pid_t,
        mut registers: Registers,
        memory: &'a File,
        filters: &'a Filters,
        stops: &'a mut VecDeque<(pid_t, Stop)>,
    ) -> io::Result<Self> {
        let (mask, mut before) = (requests::signal_mask(tid)?, [0; 2]);
        requests::set_signal_mask(tid, u64::MAX)?;
        let has_syscall =
            memory.read_exact_at(&mut before, registers.rip - 2).is_ok() && before == SYSCALL;
        registers.rip -= if has_syscall { 2 } else { 0 };
        let mut injector = Self {
            tid,
            registers,
            memory,
            filters,
            stops,
            mask,
            replaced: Vec::new(),
            must_stop: false,
        };
        if !has_syscall {
            injector.replace(registers.rip, &SYSCALL)?;
        }
        Ok(injector)
    }

    /// Puts bytes on the thread's stack, and returns their address.
    pub(super) fn lend(&mut self, bytes: &[u8]) -> io::Result<u64> {
        let address = self.registers.rsp.wrapping_sub(RED_ZONE + bytes.len() as u64);
        self.replace(address, bytes).map(|()| address)
    }

    pub(super) fn call(&mut self, number: i64, arguments: [u64; 6]) -> io::Result<u64> {
        let mut registers = self.registers;
        if !self.filters.allow(number, arguments, registers.rip + 2) {
            return Err(io::Error::other(
                "its seccomp filter forbids the system calls that set it up",
            ));
        }
        (registers.rax, registers.orig_rax) = (number as u64, NO_SYSCALL);
        registers.set_arguments(arguments);
        requests::set_registers(self.tid, &registers)?;
        // It stops at the start of the call, and at the end.
        self.run_to_stop()?;
        self.run_to_stop()?;
        match requests::registers(self.tid)?.rax as i64 {
            error @ -4095..0 => Err(io::Error::from_raw_os_error(-error as i32)),
            result => Ok(result as u64),
        }
    }

    fn run_to_stop(&mut self) -> io::Result<()> {
        loop {
            requests::resume(self.tid, Resume::Syscall, 0)?;
            match requests::wait(self.tid)?.1 {
                Stop::Syscall => return Ok(()),
                Stop::Paused => {}
                Stop::Suspended | Stop::Signal(libc::SIGSTOP) => self.must_stop = true,
                stop => {
                    self.stops.push_back((self.tid, stop));
                    return Err(io::Error::from_raw_os_error(libc::ESRCH));
                }
            }
        }
    }

    fn replace(&mut self, address: u64, bytes: &[u8]) -> io::Result<()> {
        let mut old = vec![0; bytes.len()];
        self.memory.read_exact_at(&mut old, address)?;
        self.replaced.push((address, old));
        self.memory.write_all_at(bytes, address)
    }
}

impl Drop for Injector<'_> {
    fn drop(&mut self) {
        self.replaced.iter().for_each(|(address, old)| _ = self.memory.write_all_at(old, *address));
        _ = requests::set_signal_mask(self.tid, self.mask);
        if self.must_stop {
            requests::signal_thread(self.tid, libc::SIGSTOP);
        }
    }
}
