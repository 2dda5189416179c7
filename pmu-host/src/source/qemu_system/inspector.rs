//! The machine as the simulators see it: its memory, and the registers of the CPU that has stopped.
//!
//! The monitor saves the registers at an exit. At the start of a block only QEMU's main thread can show
//! them, which is slow, so it is asked only when something needs them.

use super::control::Control;
use super::dump::Dump;
use super::memory::{self, PAGE, PRESENT, Ram, WRITABLE};
use pmu_qemu::system::monitor::Registers;
use pmu_sim::internal::RegisterSource;
use pmu_sim::{Address, Memory, RegisterFile, Unmapped};
use std::io;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

const NOT_STOPPED: &str = "a PEBS record came due while the guest was running ahead";

/// A handle. Clones lead to the same machine.
#[derive(Clone)]
pub(super) struct Inspector(Arc<Mutex<Machine>>);

pub(super) struct Machine {
    pub(super) control: Control,
    ram: Ram,
    /// The CPU that waits in the plugin, and its registers once they are known.
    stopped: Option<(u32, Option<Registers>)>,
    /// The first error in a call from a simulator, which cannot return it.
    error: Option<io::Error>,
}

impl Inspector {
    pub(super) fn new(control: Control, pid: u32) -> io::Result<Self> {
        let machine = Machine { control, ram: Ram::of_process(pid)?, stopped: None, error: None };
        Ok(Self(Arc::new(Mutex::new(machine))))
    }

    /// No simulator may be called while this is held.
    pub(super) fn lock(&self) -> MutexGuard<'_, Machine> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Machine {
    /// The CPU has stopped, at an exit if its `registers` are given, and else at the start of a block.
    pub(super) fn stop(&mut self, cpu: u32, registers: Option<Registers>) {
        self.stopped = Some((cpu, registers));
    }

    /// Completes all writes before the guest goes on, and returns any error since it last did.
    pub(super) fn resume(&mut self) -> io::Result<()> {
        self.stopped = None;
        let result = self.error.take().map_or_else(|| self.ram.flush(), Err);
        if self.control.is_ending() { Ok(()) } else { result }
    }

    /// What QEMU shows of the stopped CPU. At an exit, that is the monitor.
    pub(super) fn dump(&mut self) -> io::Result<Dump> {
        let (cpu, _) = self.stopped.ok_or_else(|| io::Error::other(NOT_STOPPED))?;
        self.control.registers(cpu).map(Dump)
    }

    /// The guest's registers on the stopped CPU.
    pub(super) fn registers(&mut self) -> io::Result<Registers> {
        if let Some((_, Some(known))) = self.stopped {
            return Ok(known);
        }
        let registers =
            self.dump()?.registers().or(self.control.is_ending().then(Registers::default));
        let registers =
            registers.ok_or_else(|| io::Error::other("its `info registers` cannot be read"))?;
        self.stopped = self.stopped.map(|(cpu, _)| (cpu, Some(registers)));
        Ok(registers)
    }

    /// The outer error is QEMU's, and the inner one the guest's.
    pub(super) fn read(
        &mut self,
        address: Address,
        bytes: &mut [u8],
    ) -> io::Result<Result<(), Unmapped>> {
        let pieces = match self.pieces(address, bytes.len(), PRESENT)? {
            Ok(pieces) => pieces,
            Err(unmapped) => return Ok(Err(unmapped)),
        };
        pieces.into_iter().try_for_each(|(at, part)| self.ram.read(at, &mut bytes[part])).map(Ok)
    }

    pub(super) fn write(
        &mut self,
        address: Address,
        bytes: &[u8],
    ) -> io::Result<Result<(), Unmapped>> {
        let pieces = match self.pieces(address, bytes.len(), WRITABLE)? {
            Ok(pieces) => pieces,
            Err(unmapped) => return Ok(Err(unmapped)),
        };
        pieces.into_iter().try_for_each(|(at, part)| self.ram.write(at, &bytes[part])).map(Ok)
    }

    /// QEMU's address for the part of an access in each page, and the place of that part in the access.
    #[expect(clippy::type_complexity, reason = "the comment explains it")]
    fn pieces(
        &mut self,
        address: Address,
        length: usize,
        needs: u64,
    ) -> io::Result<Result<Vec<(u64, Range<usize>)>, Unmapped>> {
        let (Address::Linear(start) | Address::Physical(start)) = address;
        let (mut pieces, mut done) = (Vec::new(), 0);
        while done < length {
            let at = start.wrapping_add(done as u64);
            let physical = match address {
                Address::Linear(_) => self.translate(at, needs)?,
                Address::Physical(_) => Some(at),
            };
            let located = physical.map(|it| self.ram.locate(it, &mut self.control)).transpose()?;
            let Some(located) = located.flatten() else { return Ok(Err(Unmapped(at))) };
            let end = length.min(done + (PAGE - at % PAGE) as usize);
            pieces.push((located, done..end));
            done = end;
        }
        Ok(Ok(pieces))
    }

    /// The physical address of a linear one, if its page is there with the bits that an access `needs`.
    pub(super) fn translate(&mut self, linear: u64, needs: u64) -> io::Result<Option<u64>> {
        let (paging, mut result) = (self.registers()?.paging, Ok(()));
        let physical = memory::translate(&paging, linear, needs, |physical| {
            let mut bytes = [0; 8];
            let read =
                self.read(Address::Physical(physical), &mut bytes).map_err(|it| result = Err(it));
            read.ok()?.ok().map(|()| u64::from_le_bytes(bytes))
        });
        result.map(|()| physical)
    }

    /// Keeps an error for [`resume`](Self::resume).
    fn keeping_error<T>(&mut self, f: impl FnOnce(&mut Self) -> io::Result<T>) -> Option<T> {
        f(self).map_err(|error| _ = self.error.get_or_insert(error)).ok()
    }
}

impl Memory for Inspector {
    fn read(&self, address: Address, bytes: &mut [u8]) -> Result<(), Unmapped> {
        self.lock().keeping_error(|machine| machine.read(address, bytes)).unwrap_or(Ok(()))
    }

    fn write(&self, address: Address, bytes: &[u8]) -> Result<(), Unmapped> {
        self.lock().keeping_error(|machine| machine.write(address, bytes)).unwrap_or(Ok(()))
    }
}

impl RegisterSource for Inspector {
    fn registers(&self, with_xmm: bool) -> RegisterFile {
        let mut file = RegisterFile::default();
        self.lock().keeping_error(|machine| {
            Registers { general: file.general, flags: file.flags, .. } = machine.registers()?;
            // The monitor leaves these alone, so at an exit they are the guest's too.
            if with_xmm {
                file.xmm = machine.dump()?.xmm();
            }
            Ok(())
        });
        file
    }
}
