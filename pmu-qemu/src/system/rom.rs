//! The monitor, as an option ROM.
//!
//! The firmware calls such a ROM last before it boots. This one returns from that call as its own
//! guest, so QEMU's loaders start the kernel as they always do. There is no nested paging: the guest
//! keeps all memory, devices and interrupts.
//!
//! The monitor runs in 32-bit mode without paging. Writing a register there would clear its upper
//! half, so between exits it uses only EAX and ESP, which SVM switches.

use crate::system::layout::{SVME, exit, home, mailbox, order, rom, vmcb};

core::arch::global_asm!(
    r#"
    .pushsection .rodata.pmu_monitor_code, "a"
    .global pmu_monitor_code
    .hidden pmu_monitor_code
pmu_monitor_code:
    .code16
    .byte 0x55, 0xAA, {ROM_SIZE} / 512
    jmp .Lstart
    .org {SIGNATURE}
    .quad {SIGNATURE_VALUE}

    .org {GUEST_START}
.Lreturn:
    pop %es
    pop %ds
    popal
    popfw
    lretw

    # The plugin acts as each of these starts. Each is a block of its own, which can run only once.
    .code32
    .org {READY}
.Lready:
    jmp .Lenter
    .org {REPORT}
.Lreport:
    jmp .Lobey

    .code16
.Lstart:
    pushfw
    cli
    pushal
    push %ds
    push %es
    mov $0xE000, %ax                # find the firmware's POST memory manager
1:  mov %ax, %es
    cmpl $0x4D4D5024, %es:0         # "$PMM"
    je 2f
    inc %ax
    jnz 1b
    jmp .Lreturn
2:  pushw $0xD                      # below 1 MiB, aligned, and for good
    pushl $-1
    pushl ${HOME_SIZE} / 16
    pushw $0                        # allocate
    lcallw *%es:7
    add $12, %sp
    shl $16, %edx
    mov %ax, %dx
    test %edx, %edx
    jle .Lreturn
    mov %edx, %cs:{HOME}

    mov %ss, %si
    shl $16, %esi
    mov %sp, %si
    xor %ebx, %ebx
    mov %cs, %bx
    shl $4, %ebx                    # where this ROM is
    lea (.Lgdt - pmu_monitor_code)(%ebx), %eax
    pushl %eax
    pushw $23
    mov %sp, %bp
    lgdtl (%bp)
    mov %cr0, %eax
    or $1, %al
    mov %eax, %cr0
    lea (.Lprotected - pmu_monitor_code)(%ebx), %eax
    pushl $8
    pushl %eax
    lretl

    .code32
.Lprotected:
    mov $16, %eax
    mov %eax, %ds
    mov %eax, %es
    mov %eax, %ss
    lea {MAILBOX}(%edx), %esp
    mov %esi, {FIRMWARE_STACK}(%esp)
    lea (.Lnmi - pmu_monitor_code)(%ebx), %eax
    mov %ax, {IDT} + 16(%edx)       # the only gate
    movl $0x8E000008, {IDT} + 18(%edx)
    shr $16, %eax
    mov %ax, {IDT} + 22(%edx)
    lea {IDT}(%edx), %eax
    push %eax
    pushw $23
    lidt (%esp)
    add $6, %esp
    lea {HOST_STATE}(%edx), %eax
    xor %edx, %edx
    mov $0xC0010117, %ecx           # VM_HSAVE_PA
    wrmsr
    mov $0xC0000080, %ecx           # EFER
    rdmsr
    or ${SVME}, %eax
    wrmsr
    clgi
    jmp .Lready

.Lenter:
    lea {VMCB} - {MAILBOX}(%esp), %eax
    vmrun
    mov %ecx, {INDEX}(%esp)
    cmpl ${EXIT_NMI}, {EXIT_CODE}(%eax)
    je .Ltake_nmi
    cmpl ${EXIT_CPUID}, {EXIT_CODE}(%eax)
    jne 1f
    mov {RAX}(%eax), %eax
    cpuid
    mov %eax, {EAX}(%esp)
    mov %ebx, {EBX}(%esp)
    mov %ecx, {ECX}(%esp)
1:  mov %edx, {EDX}(%esp)
    jmp .Lreport

    # The NMI is still pending. Taking it blocks others until an IRET, which is left to the guest.
.Ltake_nmi:
    stgi
1:  jmp 1b
.Lnmi:
    clgi
    add $12, %esp
    mov 0xFEE00340, %eax
    mov %eax, {LVT}(%esp)
    jmp .Lreport

.Lobey:
    mov {ORDERS}(%esp), %eax
    test ${LOAD_EDX}, %al
    jz 1f
    mov {EDX}(%esp), %edx
1:  test ${LOAD_EBX_ECX}, %al
    jz 1f
    mov {EBX}(%esp), %ebx
    mov {ECX}(%esp), %ecx
1:  test ${MASK_LVT}, %al
    jz 1f
    orl $0x10000, 0xFEE00340
1:  test ${TRIPLE_FAULT}, %al
    jz 1f
    ud2
1:  test ${UNBLOCK_NMIS}, %al
    jz .Lenter
    pushfl
    pushl $8
    call 1f
    jmp .Lenter
1:  iretl

.Lgdt:
    .quad 0, 0x00CF9B000000FFFF, 0x00CF93000000FFFF
    .org {MSR_MAP}
    .code64
    .popsection
    "#,
    SIGNATURE = const rom::SIGNATURE,
    SIGNATURE_VALUE = const rom::SIGNATURE_VALUE,
    HOME = const rom::HOME,
    GUEST_START = const rom::GUEST_START,
    READY = const rom::READY,
    REPORT = const rom::REPORT,
    MSR_MAP = const rom::MSR_MAP,
    ROM_SIZE = const rom::SIZE,
    VMCB = const home::VMCB,
    HOST_STATE = const home::HOST_STATE,
    IDT = const home::IDT,
    MAILBOX = const home::MAILBOX,
    HOME_SIZE = const home::SIZE,
    EAX = const mailbox::EAX,
    EBX = const mailbox::EBX,
    ECX = const mailbox::ECX,
    EDX = const mailbox::EDX,
    INDEX = const mailbox::INDEX,
    LVT = const mailbox::LVT,
    ORDERS = const mailbox::ORDERS,
    FIRMWARE_STACK = const mailbox::FIRMWARE_STACK,
    LOAD_EDX = const order::LOAD_EDX,
    LOAD_EBX_ECX = const order::LOAD_EBX_ECX,
    MASK_LVT = const order::MASK_LVT,
    UNBLOCK_NMIS = const order::UNBLOCK_NMIS,
    TRIPLE_FAULT = const order::TRIPLE_FAULT,
    EXIT_CODE = const vmcb::EXIT_CODE,
    RAX = const vmcb::RAX,
    EXIT_NMI = const exit::NMI,
    EXIT_CPUID = const exit::CPUID,
    SVME = const SVME,
    options(att_syntax)
);

// SAFETY: the assembly above defines so many constant bytes under this name.
unsafe extern "C" {
    #[link_name = "pmu_monitor_code"]
    safe static CODE: [u8; rom::MSR_MAP];
}

/// The monitor, as a file for QEMU's `-option-rom`. Of the MSRs below 0x2000, it reports accesses
/// to those that it `intercepts`.
pub fn option_rom(intercepts: impl Fn(u32) -> bool) -> Vec<u8> {
    let mut image = CODE.to_vec();
    image.resize(rom::SIZE, 0);
    for msr in (0..0x2000).filter(|&msr| intercepts(msr)) {
        image[rom::MSR_MAP + msr as usize / 4] |= 0b11 << (msr % 4 * 2);
    }
    // The last byte before the map is spare, and makes the sum zero.
    image[rom::MSR_MAP - 1] = image.iter().fold(0, |sum: u8, byte| sum.wrapping_sub(*byte));
    image
}
