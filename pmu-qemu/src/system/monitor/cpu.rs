//! One CPU's VMCB and mailbox: reading an exit, and preparing the next entry.

use super::image::Monitor;
use super::layout::{self, HOME, SVME, exit, mailbox, per_cpu, vmcb};
use super::state::{Apic, Cause, CodeSegment, Entry, Event, Exception, Exit, Paging, Registers};

const RAX: usize = 0;
const RSP: usize = 4;

/// The bits of an event in the VMCB, above its vector.
const VALID: u64 = 1 << 31;
const TYPE: u64 = 7 << 8;
const TYPE_NMI: u64 = 2 << 8;
const TYPE_EXCEPTION: u64 = 3 << 8;
/// QEMU gives an exception its error code by its vector.
const ERROR_CODE_SHIFT: u32 = 32;

/// The fields of an LVT entry, which an MSI's data has in the same places.
const MASKED: u32 = 1 << 16;
const DELIVERY_MODE: u32 = 0x700;
const AS_SMI: u32 = 0x200;
const AS_NMI: u32 = 0x400;
/// DR6.BS.
const SINGLE_STEP: u64 = 1 << 14;

/// The part of the [`Monitor`] that belongs to one CPU.
#[derive(Clone, Copy)]
pub struct MonitorCpu<'a> {
    pub(super) monitor: &'a Monitor,
    pub(super) number: u64,
}

impl Monitor {
    /// The part that belongs to one CPU. It may be used only while that CPU waits in the plugin.
    ///
    /// # Panics
    ///
    /// If there is no room for a CPU with that number.
    pub fn cpu(&self, number: u32) -> MonitorCpu<'_> {
        assert!(number < layout::MOST_CPUS);
        MonitorCpu { monitor: self, number: number.into() }
    }
}

impl MonitorCpu<'_> {
    /// The address and the data of the MSI that makes the CPU with this APIC id exit.
    pub fn kick(apic_id: u32) -> (u32, u32) {
        (0xFEE0_0000 | apic_id << 12, AS_SMI)
    }

    /// The offset in the monitor's memory of this `part` of the CPU's.
    pub(super) fn offset_of(self, part: u64) -> u64 {
        per_cpu::FIRST + self.number * per_cpu::SIZE + part
    }

    fn field<T: Copy>(self, field: u64) -> T {
        self.monitor.get(self.offset_of(per_cpu::VMCB) + field)
    }

    pub(super) fn set_field<T: Copy>(self, field: u64, value: T) {
        self.monitor.set(self.offset_of(per_cpu::VMCB) + field, value);
    }

    fn mail<T: Copy>(self, field: u64) -> T {
        self.monitor.get(self.offset_of(per_cpu::MAILBOX) + field)
    }

    pub(super) fn post<T: Copy>(self, field: u64, value: T) {
        self.monitor.set(self.offset_of(per_cpu::MAILBOX) + field, value);
    }

    /// Makes the VMCB and the mailbox those of a CPU that has had no exit.
    pub(super) fn clear(self, apic_id: u32) {
        self.set_field(0, [0_u8; vmcb::SIZE]);
        self.set_field(vmcb::MSR_MAP, HOME + layout::MSR_MAP);
        self.set_field(vmcb::ASID, 1_u32);
        self.set_field(vmcb::EXIT_CODE, exit::SMI);
        self.post(0, [0_u8; mailbox::SIZE]);
        self.post(mailbox::MESSAGE_ADDRESS, Self::kick(apic_id).0);
    }

    /// The exit that the monitor has just reported.
    pub fn exit(self) -> Exit {
        const GLOBALLY_ENABLED: u32 = 1 << 11;
        const SOFTWARE_ENABLED: u32 = 1 << 8;
        let [apic_base, spurious, lvt]: [u32; 3] = self.mail(mailbox::APIC);
        let is_enabled = apic_base & GLOBALLY_ENABLED != 0 && spurious & SOFTWARE_ENABLED != 0;
        let cause = self.cause();
        Exit {
            cause,
            registers: self.registers(),
            time_stamp: self.mail(mailbox::TIME_STAMP),
            apic: (cause != Cause::Rdmsr).then_some(Apic { lvt, is_enabled }),
            vector: self.mail::<u32>(mailbox::VECTOR).checked_sub(1).map(|vector| vector as u8),
            has_nmi: self.mail::<u8>(mailbox::NMI) != 0,
        }
    }

    fn cause(self) -> Cause {
        match self.field(vmcb::EXIT_CODE) {
            exit::INTERRUPT..=exit::SMI => Cause::Interrupt,
            code @ exit::EXCEPTION..exit::INTERRUPT => {
                let vector = (code - exit::EXCEPTION) as u8;
                let exception = Exception {
                    vector,
                    error_code: self.field(vmcb::EXIT_INFO_1),
                    address: (vector == Exception::PAGE_FAULT)
                        .then(|| self.field(vmcb::EXIT_INFO_2)),
                };
                let earlier: u64 = self.field(vmcb::EXIT_EVENT);
                let is_exception = earlier & (VALID | TYPE) == VALID | TYPE_EXCEPTION;
                Cause::Exception { exception, during: is_exception.then_some(earlier as u8) }
            }
            exit::CPUID => Cause::Cpuid(self.mail(mailbox::CPUID)),
            exit::MSR if self.field::<u32>(vmcb::EXIT_INFO_1) == 0 => Cause::Rdmsr,
            exit::MSR => Cause::Wrmsr,
            exit::RDPMC => Cause::Rdpmc,
            exit::WRITE_CR3 => Cause::WriteCr3,
            exit::INVLPGA | exit::VMRUN..=exit::SKINIT => Cause::SvmInstruction,
            exit::SHUTDOWN => Cause::Shutdown,
            exit::INVALID => Cause::Invalid,
            code => Cause::Unknown(code),
        }
    }

    fn registers(self) -> Registers {
        let mut general: [u64; 16] = self.mail(mailbox::GENERAL);
        (general[RAX], general[RSP]) = (self.field(vmcb::RAX), self.field(vmcb::RSP));
        let [cr0, cr3, cr4, efer] =
            [vmcb::CR0, vmcb::CR3, vmcb::CR4, vmcb::EFER].map(|it| self.field(it));
        let paging = Paging { cr0, cr3, cr4, efer: efer & !SVME };
        let [attributes, base]: [u64; 2] = self.field(vmcb::CS);
        let l_and_d = [25, 26].map(|bit| attributes >> bit & 1 == 1);
        let code = CodeSegment::new(base, l_and_d, &paging, self.field(vmcb::CPL));
        Registers {
            general,
            rip: self.field(vmcb::RIP),
            flags: self.field(vmcb::RFLAGS),
            code,
            paging,
        }
    }

    /// Gives the guest the general registers, RIP, RFLAGS and CR3 after an instruction that the host has
    /// carried out for it.
    pub fn complete_instruction(self, registers: &Registers) {
        self.set_general(registers.general);
        self.set_field(vmcb::RIP, registers.rip);
        self.set_field(vmcb::RFLAGS, registers.flags);
        self.set_field(vmcb::CR3, registers.paging.cr3);
        self.set_field(vmcb::INTERRUPT_SHADOW, 0_u32);
    }

    pub(super) fn set_general(self, general: [u64; 16]) {
        self.post(mailbox::GENERAL, general);
        self.set_field(vmcb::RAX, general[RAX]);
        self.set_field(vmcb::RSP, general[RSP]);
    }

    /// Says how the CPU goes on.
    pub fn prepare(self, entry: Entry) {
        // The guest writes EFER freely, and does not know that it needs this bit.
        self.set_field(vmcb::EFER, self.field::<u64>(vmcb::EFER) | SVME);
        self.set_intercepts(entry);
        self.set_field(vmcb::INJECTION, entry.event.map_or(0, |event| self.injection(event)));
        self.post(mailbox::VECTOR, 0_u32);

        let lvt: u32 = self.mail(mailbox::APIC + 8);
        // Bit 14 means nothing in an edge-triggered message, and keeps the data from being 0.
        let pmi = 1 << 14 | if lvt & DELIVERY_MODE == 0 { lvt & 0xFF } else { AS_NMI };
        // QEMU may deliver an injected vector twice, unless an exit follows at once. An NMI that has had
        // to wait for another event needs that exit too.
        let exits_again = entry.exits_again
            || matches!(entry.event, Some(Event::Vector(_)))
            || self.mail::<u8>(mailbox::NMI) != 0;
        let when = |condition: bool, value: u32| if condition { value } else { 0 };
        self.post(mailbox::NEW_LVT, when(entry.sends_pmi, lvt | MASKED));
        self.post(mailbox::MESSAGES, [when(entry.sends_pmi, pmi), when(exits_again, AS_SMI)]);
    }

    fn set_intercepts(self, entry: Entry) {
        let always =
            [exit::SMI, exit::RDPMC, exit::CPUID, exit::INVLPGA, exit::MSR, exit::SHUTDOWN];
        let events = [exit::INTERRUPT, exit::NMI].into_iter().filter(|_| entry.intercepts_events);
        let codes = always.into_iter().chain(exit::VMRUN..=exit::SKINIT).chain(events);
        // The bit that intercepts each of these follows from its code.
        self.set_field::<u64>(
            vmcb::INTERCEPTS,
            codes.map(|code| 1 << (code - exit::INTERRUPT)).sum(),
        );
        let exceptions = if entry.intercepts_events {
            u32::MAX
        } else {
            u32::from(entry.intercepts_invalid_opcodes) << Exception::INVALID_OPCODE.vector
        };
        self.set_field(vmcb::EXCEPTION_INTERCEPTS, exceptions);
        self.set_field(vmcb::CR_WRITE_INTERCEPTS, u16::from(entry.intercepts_cr3) << 3);
    }

    /// Does what goes with the delivery of an event, and returns the value that injects it.
    fn injection(self, event: Event) -> u64 {
        match event {
            Event::Vector(vector) => VALID | u64::from(vector),
            Event::Nmi => {
                self.post(mailbox::NMI, 0_u8);
                VALID | TYPE_NMI | 2
            }
            Event::Exception(Exception { vector, error_code, address }) => {
                if let Some(address) = address {
                    self.set_field(vmcb::CR2, address);
                }
                VALID
                    | TYPE_EXCEPTION
                    | u64::from(vector)
                    | u64::from(error_code) << ERROR_CODE_SHIFT
            }
            Event::SingleStep => {
                self.set_field(vmcb::DR6, self.field::<u64>(vmcb::DR6) | SINGLE_STEP);
                self.injection(Event::Exception(Exception::plain(Exception::DEBUG)))
            }
            Event::Shutdown => {
                self.post(mailbox::SHUTS_DOWN, 1_u32);
                0
            }
        }
    }
}
