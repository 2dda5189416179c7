//! The monitor's memory: setting up the guest, reading its exits, and answering them.

use crate::qemu::fail;
use crate::system::layout::{SVME, exit, home, mailbox, order, rom, vmcb};
use crate::system::wire::{Answer, Cause, CodeAddress, Stop};
use std::ops::Range;

/// Where the firmware keeps option ROMs, and the memory that it reserves for them.
pub(super) const UPPER_MEMORY: Range<u64> = 0xC_0000..0x10_0000;
const ROM_ALIGNMENT: usize = 0x800;

const INJECT_NMI: u64 = 0x8000_0202;
const INJECT_UD: u64 = 0x8000_0306;
const INJECT_GP: u64 = 0x8000_0B0D;

/// Where the monitor is in QEMU's own memory. The guest's first megabyte is one piece there.
#[derive(Clone, Copy)]
pub(super) struct Monitor {
    rom: *mut u8,
    /// The ROM's physical address.
    address: usize,
}

impl Monitor {
    /// The monitor, if the code at `ip` is its entry.
    ///
    /// # Safety
    /// `code` must be where QEMU keeps the code at `ip`, in a page that is there for good.
    pub(super) unsafe fn entered_at(ip: u64, code: *mut u8) -> Option<Self> {
        if ip as usize % ROM_ALIGNMENT != rom::ENTRY {
            return None;
        }
        let found = Self { rom: code.wrapping_sub(rom::ENTRY), address: ip as usize - rom::ENTRY };
        // SAFETY: it is in the same page as the entry.
        let signature = unsafe { found.rom.add(rom::SIGNATURE).cast::<u64>().read_unaligned() };
        (signature == rom::SIGNATURE_VALUE).then_some(found)
    }

    /// The offset of `code` in the ROM, if it is there.
    pub(super) fn offset_of(self, code: *mut u8) -> Option<usize> {
        code.addr().checked_sub(self.rom.addr()).filter(|&offset| offset < rom::SIZE)
    }

    fn home_address(self) -> usize {
        // SAFETY: the field is in the ROM.
        let address = unsafe { self.rom.add(rom::HOME).cast::<u32>().read_unaligned() };
        if !UPPER_MEMORY.contains(&address.into())
            || u64::from(address) + home::SIZE as u64 > UPPER_MEMORY.end
        {
            fail("the monitor's memory is not where it should be");
        }
        address as usize
    }

    fn at<T>(self, offset: usize) -> *mut T {
        self.rom.wrapping_sub(self.address).wrapping_add(self.home_address() + offset).cast()
    }

    fn get<T: Copy>(self, offset: usize) -> T {
        // SAFETY: the home is in the same piece of memory as the ROM, the only CPU is waiting for
        // this callback, and only integers are read.
        unsafe { self.at::<T>(offset).read_unaligned() }
    }

    fn set<T: Copy>(self, offset: usize, value: T) {
        // SAFETY: as in `get`.
        unsafe { self.at::<T>(offset).write_unaligned(value) }
    }

    fn mail(self, field: usize) -> u32 {
        self.get(home::MAILBOX + field)
    }

    fn post(self, field: usize, value: u32) {
        self.set(home::MAILBOX + field, value);
    }

    /// Makes the guest the firmware, in real mode, about to return from the ROM.
    pub(super) fn prepare_guest(self) {
        self.set(home::VMCB, [0_u8; home::HOST_STATE]);
        self.set(home::MSR_MAP, [0_u8; home::IDT - home::MSR_MAP]);
        // SAFETY: the map is in the ROM.
        let map: [u8; rom::SIZE - rom::MSR_MAP] = unsafe { *self.rom.add(rom::MSR_MAP).cast() };
        self.set(home::MSR_MAP, map);

        // The bit that intercepts each of these follows from its code.
        let exits = [exit::NMI, exit::RDPMC, exit::CPUID, exit::MSR, exit::SHUTDOWN];
        self.set::<u32>(vmcb::INTERCEPTS, exits.iter().map(|code| 1 << (code - 0x60)).sum());
        self.set::<u32>(vmcb::SVM_INTERCEPTS, 1 << (exit::VMRUN - 0x80));
        self.set(vmcb::MSR_MAP, (self.home_address() + home::MSR_MAP) as u64);
        self.set(vmcb::ASID, 1_u32);

        let stack = u64::from(self.mail(mailbox::FIRMWARE_STACK));
        let segment =
            |selector: u64, kind: u64| [selector | kind << 16 | 0xFFFF << 32, selector << 4];
        self.set(vmcb::CS, segment(self.address as u64 >> 4, 0x9B));
        self.set(vmcb::SS, segment(stack >> 16, 0x93));
        self.set(vmcb::DS, segment(0, 0x93));
        self.set(vmcb::ES, segment(0, 0x93));
        for (field, value) in [
            (vmcb::IDTR, 0x3FF << 32),
            (vmcb::EFER, SVME.into()),
            (vmcb::CR0, 0x10),
            (vmcb::DR6, 0xFFFF_0FF0),
            (vmcb::DR7, 0x400),
            (vmcb::RFLAGS, 2),
            (vmcb::RIP, rom::GUEST_START as u64),
            (vmcb::RSP, stack & 0xFFFF),
        ] {
            self.set::<u64>(field, value);
        }
    }

    /// Readies the next entry. An exit that concerns the PMU is left to `ask`. QEMU's SVM does not
    /// say how long the instruction is, so `length_at` must.
    pub(super) fn handle_exit(
        self,
        length_at: impl FnOnce(u64) -> u8,
        ask: impl FnOnce(Stop) -> Answer,
    ) {
        // The guest writes EFER freely, and does not know that it needs this bit.
        self.set(vmcb::EFER, self.get::<u32>(vmcb::EFER) | SVME);
        let (index, eax) = (self.mail(mailbox::INDEX), self.get::<u32>(vmcb::RAX));
        let cause = match self.get(vmcb::EXIT_CODE) {
            exit::CPUID => {
                let registers = [mailbox::EAX, mailbox::EBX, mailbox::ECX, mailbox::EDX];
                Cause::Cpuid(eax, index, registers.map(|field| self.mail(field)))
            }
            exit::MSR if self.get::<u32>(vmcb::EXIT_INFO) == 0 => Cause::Rdmsr(index),
            exit::MSR => {
                Cause::Wrmsr(index, u64::from(self.mail(mailbox::EDX)) << 32 | u64::from(eax))
            }
            exit::RDPMC => Cause::Rdpmc(index),
            exit::NMI => Cause::Nmi(self.mail(mailbox::LVT)),
            exit::VMRUN => return self.resume(0, INJECT_UD),
            exit::SHUTDOWN => return self.resume(order::TRIPLE_FAULT, 0),
            code => fail(&format!("the guest cannot go on: SVM's exit code is {code:#x}")),
        };
        let ip = self.get::<u64>(vmcb::CS + 8).wrapping_add(self.get(vmcb::RIP));
        let (is_user, length) = (self.get::<u8>(vmcb::CPL) != 0, length_at(ip));
        match ask(Stop { address: CodeAddress { ip, is_user }, length, cause }) {
            Answer::Done if matches!(cause, Cause::Nmi(_)) => self.resume(order::UNBLOCK_NMIS, 0),
            Answer::Done => self.complete(length, 0),
            Answer::Value(value) => {
                self.set(vmcb::RAX, value & 0xFFFF_FFFF);
                self.post(mailbox::EDX, (value >> 32) as u32);
                self.complete(length, order::LOAD_EDX);
            }
            Answer::Cpuid([eax, ebx, ecx, edx]) => {
                self.set(vmcb::RAX, u64::from(eax));
                self.set(home::MAILBOX + mailbox::EBX, [ebx, ecx, edx]);
                self.complete(length, order::LOAD_EBX_ECX | order::LOAD_EDX);
            }
            Answer::Fault => self.resume(0, INJECT_GP),
            Answer::Nmi => self.resume(0, INJECT_NMI),
            Answer::Pmi(true) => self.resume(order::MASK_LVT, INJECT_NMI),
            Answer::Pmi(false) => self.resume(order::MASK_LVT | order::UNBLOCK_NMIS, 0),
        }
    }

    /// Resumes after the instruction that exited.
    fn complete(self, length: u8, orders: u32) {
        self.set(vmcb::RIP, self.get::<u64>(vmcb::RIP).wrapping_add(length.into()));
        self.set(vmcb::INTERRUPT_SHADOW, 0_u32);
        self.resume(orders, 0);
    }

    fn resume(self, orders: u32, injection: u64) {
        self.post(mailbox::ORDERS, orders);
        self.set(vmcb::INJECTION, injection);
    }
}
