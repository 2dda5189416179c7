//! What an exit comes to: an instruction that is carried out for the guest, or an event that is delivered.

use super::blocks::Location;
use super::flow;
use super::inspector::{Inspector, Machine};
use super::memory::{PAGE, PRESENT, USER};
use crate::os::vm::{AccessLog, GuestError, PHYSICAL_BITS, PmuAccess, Processors, Vcpu};
use pmu_core::{Cpuid, Ring};
use pmu_qemu::system::monitor::layout::{EFER, VM_HSAVE_PA};
use pmu_qemu::system::monitor::{Cause, Event, Exception, Exit, MonitorCpu, Registers};
use pmu_sim::{Address, Instruction, Stepper};
use std::collections::HashSet;
use std::io;

const RAX: usize = 0;
const RCX: usize = 1;
const RDX: usize = 2;
const RBX: usize = 3;
/// Bits of RFLAGS.
const TRAP: u64 = 1 << 8;
const RESUME: u64 = 1 << 16;

const LONGEST_INSTRUCTION: u64 = 15;
/// The length of CPUID, RDMSR, WRMSR and RDPMC with no prefix.
const USUAL_LENGTH: u8 = 2;

/// One exit, and all that it may need.
pub(super) struct Handler<'a, 'b> {
    pub(super) exit: &'a Exit,
    pub(super) monitor: MonitorCpu<'a>,
    pub(super) vcpu: &'a mut Vcpu,
    pub(super) processors: &'a Processors,
    pub(super) inspector: &'a Inspector,
    /// The offsets in a page at which QEMU has seen one of those four instructions with a prefix.
    pub(super) prefixed: &'a HashSet<u32>,
    pub(super) log: &'a mut AccessLog<'b>,
}

/// Where the guest goes on, and what it is given there first.
pub(super) type Outcome = (Location, Option<Event>);

impl Handler<'_, '_> {
    pub(super) fn handle(mut self) -> Result<Outcome, GuestError> {
        let Exit { cause, registers, vector, has_nmi, .. } = *self.exit;
        let [eax, ecx, edx] = [RAX, RCX, RDX].map(|number| registers.general[number] as u32);
        match cause {
            // An NMI that has to wait is delivered at the exit that follows.
            Cause::Interrupt => {
                Ok(self.deliver(vector.map(Event::Vector).or(has_nmi.then_some(Event::Nmi))))
            }
            Cause::Exception { exception, .. }
                if exception.vector == Exception::INVALID_OPCODE.vector
                    && self.vcpu.has_ptwrite() =>
            {
                self.ptwrite()
            }
            Cause::Exception { exception, during } => {
                Ok(self.deliver(Some(combine(during, exception))))
            }
            Cause::Cpuid([a, b, c, d]) => {
                let qemu = Cpuid { eax: a, ebx: b, ecx: c, edx: d };
                let Cpuid { eax, ebx, ecx, edx } =
                    self.vcpu.cpuid(eax, ecx, qemu, registers.paging.cr4);
                self.complete_with(&[(RAX, eax), (RBX, ebx), (RCX, ecx), (RDX, edx)])
            }
            Cause::Rdmsr => self.access(PmuAccess::Rdmsr(ecx)),
            Cause::Wrmsr => {
                self.access(PmuAccess::Wrmsr(ecx, u64::from(edx) << 32 | u64::from(eax)))
            }
            Cause::Rdpmc => self.access(PmuAccess::Rdpmc(ecx)),
            Cause::WriteCr3 => self.write_cr3(),
            Cause::SvmInstruction => Ok(self.raise(Exception::INVALID_OPCODE)),
            Cause::Shutdown => Ok(self.deliver(Some(Event::Shutdown))),
            // QEMU ends the guest for a reserved bit in a control register, such as CR4.VMXE.
            Cause::Invalid if matches!(self.instruction()?.1[..], [0x0F, 0x22, ..]) => {
                Ok(self.raise(Exception::GENERAL_PROTECTION))
            }
            Cause::Invalid => Err(self.stuck("SVM does not accept its state".into())),
            Cause::Unknown(code) => Err(self.stuck(format!("SVM's exit code is {code:#x}"))),
        }
    }

    fn location(&self) -> Location {
        Location::new(self.exit.registers.rip, self.exit.registers.code)
    }

    fn stuck(&self, why: String) -> GuestError {
        GuestError::Stuck { ip: self.location().ip, why }
    }

    fn deliver(&self, event: Option<Event>) -> Outcome {
        (self.location(), event)
    }

    fn raise(&self, exception: Exception) -> Outcome {
        self.deliver(Some(Event::Exception(exception)))
    }

    fn access(&mut self, access: PmuAccess) -> Result<Outcome, GuestError> {
        let result = match access {
            PmuAccess::Rdmsr(EFER) => Some(Some(self.exit.registers.paging.efer)),
            PmuAccess::Rdmsr(VM_HSAVE_PA) | PmuAccess::Wrmsr(VM_HSAVE_PA, _) => None,
            // SVM always exits for an MSR outside the ranges of its map. QEMU has no register there and
            // never faults, so this does what QEMU would.
            PmuAccess::Rdmsr(msr) if !self.processors.intercepts(msr) => Some(Some(0)),
            PmuAccess::Wrmsr(msr, _) if !self.processors.intercepts(msr) => Some(None),
            _ => {
                let state = self.location().state();
                let result = self.vcpu.access(state, access)?;
                self.log.access(
                    self.vcpu.number(),
                    self.vcpu.simulator(),
                    state.ip,
                    access,
                    &result,
                )?;
                result.ok()
            }
        };
        match result {
            Some(Some(value)) => {
                self.complete_with(&[(RAX, value as u32), (RDX, (value >> 32) as u32)])
            }
            Some(None) => self.complete_with(&[]),
            None => Ok(self.raise(Exception::GENERAL_PROTECTION)),
        }
    }

    fn write_cr3(&mut self) -> Result<Outcome, GuestError> {
        let (prefixes, opcode) = self.instruction()?;
        let [0x0F, 0x22, operand, ..] = opcode[..] else {
            return Err(self.stuck("its move to CR3 cannot be read".into()));
        };
        let mut registers = self.exit.registers;
        let has_rex_b = prefixes.last().is_some_and(|prefix| prefix & 0xF1 == 0x41);
        let value = registers.general[usize::from(operand & 7) + 8 * usize::from(has_rex_b)];
        registers.paging.cr3 = if registers.code.bits == 64 { value } else { value & 0xFFFF_FFFF };
        if registers.paging.cr3 >> PHYSICAL_BITS != 0 {
            return Ok(self.raise(Exception::GENERAL_PROTECTION));
        }
        let outcome = self.complete(registers, self.plain(prefixes.len() as u8 + 3));
        self.vcpu.simulator().load_cr3(registers.paging.cr3);
        Ok(outcome)
    }

    /// Carries out an instruction that QEMU does not know, if it is PTWRITE.
    fn ptwrite(&mut self) -> Result<Outcome, GuestError> {
        let (location, registers, (prefixes, opcode)) =
            (self.location(), self.exit.registers, self.instruction()?);
        // Only the form with a register is the same in every mode.
        let is_in_memory = match opcode[..] {
            [0x0F, 0xAE, 0xC0..=0xFF, ..] => false,
            [0x0F, 0xAE, ..] if location.code.bits == 64 => true,
            _ => return Ok(self.raise(Exception::INVALID_OPCODE)),
        };
        let (code, mut stepper) = ([prefixes, opcode].concat(), Stepper::new());
        stepper.stop_at(location.ip, location.ring(), 0, |at, bytes| {
            bytes
                .iter_mut()
                .zip(code.iter().skip((at - location.ip) as usize))
                .for_each(|(to, from)| *to = *from);
        });
        let mut machine = self.inspector.lock();
        let bases = if is_in_memory { machine.dump()?.segment_bases() } else { [0; 2] };
        let (needs, mut result) =
            (if location.ring() == Ring::User { USER } else { PRESENT }, Ok(None));
        let is_done = stepper.emulate_ptwrite(&registers.general, bases, |address, bytes| {
            result = page_fault_in(&mut machine, address, bytes, needs);
            matches!(result, Ok(None))
        });
        drop(machine);
        Ok(match (result?, is_done.and(stepper.pending())) {
            (Some(fault), _) => self.raise(fault),
            (None, Some(instruction)) => self.complete(registers, instruction),
            (None, None) => self.raise(Exception::INVALID_OPCODE),
        })
    }

    /// The instruction that has exited, if it is so long and touches no memory.
    fn plain(&self, length: u8) -> Instruction {
        Instruction::at(self.location().ip, self.location().ring()).of_length(length)
    }

    /// Completes a CPUID, RDMSR, WRMSR or RDPMC, which gives those registers those values.
    fn complete_with(&mut self, results: &[(usize, u32)]) -> Result<Outcome, GuestError> {
        let mut registers = self.exit.registers;
        for &(number, value) in results {
            registers.general[number] = value.into();
        }
        let may_have_prefix = self.prefixed.contains(&((self.location().ip % PAGE) as u32));
        let prefixes = if may_have_prefix { self.instruction()?.0.len() as u8 } else { 0 };
        Ok(self.complete(registers, self.plain(prefixes + USUAL_LENGTH)))
    }

    /// Retires the instruction that has exited. It leaves these `registers`, but for RIP.
    fn complete(&mut self, mut registers: Registers, instruction: Instruction) -> Outcome {
        let length = instruction.next_ip.wrapping_sub(instruction.ip);
        registers.rip = registers.rip.wrapping_add(length) & u64::MAX >> (64 - registers.code.bits);
        registers.flags &= !RESUME;
        self.monitor.complete_instruction(&registers);
        self.inspector.lock().stop(self.vcpu.number(), Some(registers));
        // It counts by the settings that it leaves behind.
        if self.vcpu.cpu.run_ahead().is_observed {
            flow::retire(&mut self.vcpu.cpu, instruction, &[]);
        }
        (
            Location::new(registers.rip, registers.code),
            (registers.flags & TRAP != 0).then_some(Event::SingleStep),
        )
    }

    /// The prefixes of the instruction that has exited, and the bytes from the 0F that starts its opcode.
    /// Both are empty if it cannot be read.
    fn instruction(&self) -> Result<(Vec<u8>, Vec<u8>), GuestError> {
        let (ip, mut bytes) = (self.location().ip, vec![0; LONGEST_INSTRUCTION as usize]);
        let mut machine = self.inspector.lock();
        // The next page need not be there, if the instruction ends before it.
        if machine.read(Address::Linear(ip), &mut bytes)?.is_err() {
            bytes.truncate((PAGE - ip % PAGE) as usize);
            _ = machine.read(Address::Linear(ip), &mut bytes)?;
        }
        let Some(start) = bytes.iter().position(|&byte| byte == 0x0F) else {
            return Ok(Default::default());
        };
        let opcode = bytes.split_off(start);
        Ok((bytes, opcode))
    }
}

/// Reads an operand for an access that `needs` those bits in its pages, or gives the page fault for it.
fn page_fault_in(
    machine: &mut Machine,
    address: u64,
    bytes: &mut [u8],
    needs: u64,
) -> io::Result<Option<Exception>> {
    let last_page = address.wrapping_add(bytes.len() as u64 - 1) & !(PAGE - 1);
    for address in [address, last_page.max(address)] {
        if machine.translate(address, needs)?.is_none() {
            // The error code has these two bits where an entry has them.
            let error_code =
                (needs & USER) as u32 | u32::from(machine.translate(address, PRESENT)?.is_some());
            return Ok(Some(Exception {
                vector: Exception::PAGE_FAULT,
                error_code,
                address: Some(address),
            }));
        }
    }
    // What is not RAM reads as zeros.
    machine.read(Address::Linear(address), bytes).map(|_| None)
}

/// What the processor delivers for an exception that arose `during` the delivery of another, if any.
fn combine(during: Option<u8>, exception: Exception) -> Event {
    let is_contributory = |vector| matches!(vector, 0 | 10..=13);
    let is_grave = is_contributory(exception.vector) || exception.vector == Exception::PAGE_FAULT;
    let double_fault =
        Event::Exception(Exception { address: exception.address, ..Exception::DOUBLE_FAULT });
    match during {
        Some(first) if first == Exception::DOUBLE_FAULT.vector && is_grave => Event::Shutdown,
        Some(Exception::PAGE_FAULT) if is_grave => double_fault,
        Some(first) if is_contributory(first) && is_contributory(exception.vector) => double_fault,
        _ => Event::Exception(exception),
    }
}
