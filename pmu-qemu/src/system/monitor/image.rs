//! The monitor's code and tables.

use super::layout::{self, HOME, code, exit, mailbox, per_cpu, smm, vmcb};
use crate::mapping::Mapping;
use std::fs::File;
use std::io;

pub(super) const CODE_SELECTOR: u64 = 8;
const PAGE: u64 = 0x1000;

// It runs in 64-bit mode, with the first 4 GiB mapped to themselves. RSP always points at the mailbox.
core::arch::global_asm!(
    r#"
    .pushsection .rodata.pmu_monitor_code, "a"
    .global pmu_monitor_code
    .hidden pmu_monitor_code
    .macro pmu_each_register direction
    .set .Lnumber, 0
    .irp register, rax, rcx, rdx, rbx, rsp, rbp, rsi, rdi, r8, r9, r10, r11, r12, r13, r14, r15
    .if .Lnumber != 0 && .Lnumber != 4
    .ifc \direction, save
    mov %\register, {GENERAL} + 8 * .Lnumber(%rsp)
    .else
    mov {GENERAL} + 8 * .Lnumber(%rsp), %\register
    .endif
    .endif
    .set .Lnumber, .Lnumber + 1
    .endr
    .endm

pmu_monitor_code:
    .org {START}
    clgi
    lea {HOST_STATE} - {MAILBOX}(%rsp), %eax
    xor %edx, %edx
    mov ${VM_HSAVE_PA}, %ecx
    wrmsr
    jmp .Lread_apic

# QEMU empties its TLBs for each control register whose bits for paging differ across an entry or an exit.
    # None of these bits changes what the monitor's pages mean, so it takes them from the guest.
.Lenter:
    .macro pmu_match register, field, bits
    mov %\register, %rcx
    mov {VMCB} + \field - {MAILBOX}(%rsp), %edx
    xor %ecx, %edx
    and $\bits, %edx
    jz 1f
    xor %edx, %ecx
    mov %rcx, %\register
1:
    .endm
    pmu_match cr0, {CR0}, 0x10000   # WP
    pmu_match cr4, {CR4}, 0x300090  # SMAP, SMEP, PGE and PSE
    pmu_each_register load
    lea {VMCB} - {MAILBOX}(%rsp), %rax
    vmrun
    pmu_each_register save
    mov {EXIT_CODE}(%rax), %esi
    cmp ${EXIT_MSR}, %esi
    jne 1f
    cmpl $0, {EXIT_INFO_1}(%rax)
    je .Lread_clock                 # RDMSR, which is frequent and has no need of the APIC
1:  cmp ${EXIT_CPUID}, %esi
    je .Lcpuid
    sub ${EXIT_INTERRUPT}, %esi
    cmp ${EXIT_SMI} - {EXIT_INTERRUPT}, %esi
    ja .Lread_apic

    # What caused the exit is still pending, so the monitor takes it here.
    test %esi, %esi
    jnz 1f
    sti
1:  stgi
.Lclose:
    clgi
    cli
    jmp .Lread_apic

    # Taking an NMI blocks others until an IRET, which is left to the guest. It may have interrupted the
    # handler of a vector, so it returns.
.Lnmi:
    mov (%rsp), %rdx
    mov 24(%rsp), %rsp
    mov %rsp, %rcx
    and $-{PAGE}, %rcx
    movb $1, {MAILBOX} % {PAGE} + {NMI}(%rcx)
    jmp *%rdx
.Lvector:
    mov 24(%rsp), %rsp
    movzbl %al, %eax
    inc %eax
    mov %eax, {VECTOR}(%rsp)
    jmp .Lclose

.Lcpuid:
    mov {RAX}(%rax), %eax
    cpuid
    mov %eax, {CPUID}(%rsp)
    mov %ebx, {CPUID} + 4(%rsp)
    mov %ecx, {CPUID} + 8(%rsp)
    mov %edx, {CPUID} + 12(%rsp)

.Lread_apic:
    mov $0x1B, %ecx                 # IA32_APIC_BASE
    rdmsr
    mov %eax, {APIC}(%rsp)
    test $0x400, %eax               # x2APIC mode
    jnz 1f
    mov $0xFEE00000, %ebx
    mov 0xF0(%rbx), %esi
    mov 0x340(%rbx), %eax
    jmp 2f
1:  mov $0x80F, %ecx
    rdmsr
    mov %eax, %esi
    mov $0x834, %ecx
    rdmsr
2:  mov %esi, {APIC} + 4(%rsp)
    mov %eax, {APIC} + 8(%rsp)
.Lread_clock:
    rdtsc
    mov %eax, {TIME_STAMP}(%rsp)
    mov %edx, {TIME_STAMP} + 4(%rsp)
    jmp .Lreport

    .org {REPORT}
.Lreport:
    mov {NEW_LVT}(%rsp), %eax
    test %eax, %eax
    jz 2f
    testl $0x400, {APIC}(%rsp)
    jnz 1f
    mov $0xFEE00340, %ebx
    mov %eax, (%rbx)
    jmp 2f
1:  xor %edx, %edx
    mov $0x834, %ecx
    wrmsr
2:  mov {MESSAGE_ADDRESS}(%rsp), %ebx
    .irp offset, 0, 4
    mov {MESSAGES} + \offset(%rsp), %eax
    test %eax, %eax
    jz 1f
    mov %eax, (%rbx)
1:
    .endr
    cmpl $0, {SHUTS_DOWN}(%rsp)
    je .Lenter
    lidt pmu_monitor_code(%rip)     # zeros, so that no exception can be delivered
    ud2

    .org {GDT}
    .quad 0, 0x00AF9B000000FFFF

    .org {HANDLERS}
    .set .Lnumber, 0
    .rept 256
    .if .Lnumber == 2
    jmp .Lnmi
    .else
    mov $.Lnumber, %al
    jmp .Lvector
    .endif
    .set .Lnumber, .Lnumber + 1
    .org {HANDLERS} + 8 * .Lnumber
    .endr
    .popsection
    "#,
    PAGE = const PAGE,
    START = const code::START,
    REPORT = const code::REPORT,
    GDT = const code::GDT,
    HANDLERS = const code::HANDLERS,
    VMCB = const per_cpu::VMCB,
    HOST_STATE = const per_cpu::HOST_STATE,
    MAILBOX = const per_cpu::MAILBOX,
    GENERAL = const mailbox::GENERAL,
    TIME_STAMP = const mailbox::TIME_STAMP,
    CPUID = const mailbox::CPUID,
    APIC = const mailbox::APIC,
    VECTOR = const mailbox::VECTOR,
    NMI = const mailbox::NMI,
    NEW_LVT = const mailbox::NEW_LVT,
    MESSAGES = const mailbox::MESSAGES,
    MESSAGE_ADDRESS = const mailbox::MESSAGE_ADDRESS,
    SHUTS_DOWN = const mailbox::SHUTS_DOWN,
    EXIT_CODE = const vmcb::EXIT_CODE,
    EXIT_INFO_1 = const vmcb::EXIT_INFO_1,
    CR0 = const vmcb::CR0,
    CR4 = const vmcb::CR4,
    RAX = const vmcb::RAX,
    EXIT_MSR = const exit::MSR,
    EXIT_INTERRUPT = const exit::INTERRUPT,
    EXIT_SMI = const exit::SMI,
    EXIT_CPUID = const exit::CPUID,
    VM_HSAVE_PA = const layout::VM_HSAVE_PA,
    options(att_syntax)
);

// SAFETY: the assembly above defines so many constant bytes under this name.
unsafe extern "C" {
    #[link_name = "pmu_monitor_code"]
    safe static CODE: [u8; code::SIZE as usize];
}

/// The host's mapping of the monitor's memory.
pub struct Monitor(Mapping<[u8; layout::SIZE as usize]>);

impl Monitor {
    /// Lays the monitor out in an empty file. Of the MSRs below 0x2000, accesses exit to those that it
    /// `intercepts`. So do reads of EFER, all accesses to VM_HSAVE_PA, and those to an MSR outside SVM's
    /// ranges.
    pub fn create(file: &File, intercepts: impl Fn(u32) -> bool) -> io::Result<Self> {
        const PRESENT_WRITABLE_ACCESSED: u64 = 0x23;
        const DIRTY_AND_LARGE: u64 = 0xC0;
        const INTERRUPT_GATE: u64 = 0x8E;
        let monitor = Self(Mapping::create(file)?);
        monitor.set(0, CODE);
        monitor.set(code::SIGNATURE, code::SIGNATURE_VALUE);
        for cpu in 0..u64::from(layout::MOST_CPUS) {
            let entry = smm::ENTRY + cpu * smm::STRIDE;
            monitor.set(entry, smm::HANDLER);
            monitor.set(entry - entry % PAGE + code::SIGNATURE, code::SIGNATURE_VALUE);
        }
        for vector in 0..256 {
            let handler = HOME + code::HANDLERS + 8 * vector;
            let gate =
                handler & 0xFFFF | CODE_SELECTOR << 16 | INTERRUPT_GATE << 40 | handler >> 16 << 48;
            monitor.set(layout::IDT + 16 * vector, gate);
        }
        monitor.set(layout::PML4, (HOME + layout::PDPT) | PRESENT_WRITABLE_ACCESSED);
        for gigabyte in 0..4 {
            let entry = gigabyte << 30 | DIRTY_AND_LARGE | PRESENT_WRITABLE_ACCESSED;
            monitor.set(layout::PDPT + 8 * gigabyte, entry);
        }
        let of_pmu = (0..0x2000).filter(|&msr| intercepts(msr)).map(|msr| (msr, 0b11));
        for (msr, directions) in of_pmu.chain([(layout::EFER, 0b01), (layout::VM_HSAVE_PA, 0b11)]) {
            let range = match msr >> 16 {
                0 => 0,
                0xC000 => 1,
                _ => 2,
            };
            let place = layout::MSR_MAP + range * 0x800 + u64::from(msr & 0x1FFF) / 4;
            monitor.set(place, monitor.get::<u8>(place) | directions << (msr % 4 * 2));
        }
        Ok(monitor)
    }

    /// `T` is an integer, or an array of those.
    pub(super) fn get<T: Copy>(&self, offset: u64) -> T {
        // SAFETY: the place is in the mapping, any bits are valid, and QEMU's CPUs stand still.
        unsafe { self.place::<T>(offset).read_unaligned() }
    }

    pub(super) fn set<T: Copy>(&self, offset: u64, value: T) {
        // SAFETY: as in `get`.
        unsafe { self.place::<T>(offset).write_unaligned(value) }
    }

    fn place<T>(&self, offset: u64) -> *mut T {
        assert!(offset + size_of::<T>() as u64 <= layout::SIZE);
        self.0.as_ptr().cast::<u8>().wrapping_add(offset as usize).cast()
    }
}
