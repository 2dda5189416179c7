# An EFI program for a Skylake PMU. It counts the instructions of a loop, and has PEBS record the
# 1,001st. It prints lines of a name and a number in hexadecimal on the firmware's console, and
# switches the machine off.

    .set RECORD, 200                # The size of a record, and two offsets in it.
    .set RECORD_RBX, 0x18
    .set EVENTING_IP, 0xB0

.macro put_msr msr, low, high=0
    mov $\msr, %ecx
    mov $\low, %eax
    mov $\high, %edx
    wrmsr
.endm

# Prints EAX.
.macro show name
    .pushsection .data
8:  .string16 "\name "
    .popsection
    lea 8b(%rip), %rdx
    call print
.endm

    .text
    .global _start
_start:
    mov %rdx, %r12                  # The system table.
    sub $40, %rsp
    lea buffer(%rip), %r13
    lea debug_store(%rip), %r14
    mov %r13, 0x20(%r14)            # The buffer's base, index, end and threshold.
    mov %r13, 0x28(%r14)
    lea 4 * RECORD(%r13), %rax
    mov %rax, 0x30(%r14)
    mov %rax, 0x38(%r14)
    movq $-100000, 0x48(%r14)       # What counter 1 is reloaded with.

    cli                             # The firmware's timer would add to the count.
    put_msr 0x38F, 0
    mov $0x600, %ecx
    mov %r14d, %eax
    mov %r14, %rdx
    shr $32, %rdx
    wrmsr
    put_msr 0x186, 0x4200C0
    put_msr 0xC2, -1001
    put_msr 0x187, 0x4201C0         # INST_RETIRED.PREC_DIST
    put_msr 0x3F1, 2
    put_msr 0x38F, 3
    mov $800, %ebx
turn:
    dec %ebx
    jnz turn
    xor %eax, %eax
    wrmsr
    put_msr 0x3F1, 0
    sti

    xor %ecx, %ecx
    rdpmc
    show instructions
    mov 0x28(%r14), %rax
    sub %r13, %rax
    xor %edx, %edx
    mov $RECORD, %ecx
    div %ecx
    show records
    mov EVENTING_IP(%r13), %rax
    lea turn(%rip), %rdx
    sub %rdx, %rax
    show offset
    mov RECORD_RBX(%r13), %rax
    show rbx

    mov 0x58(%r12), %rax            # RuntimeServices->ResetSystem(EfiResetShutdown, 0, 0, NULL)
    mov $2, %ecx
    xor %edx, %edx
    xor %r8d, %r8d
    xor %r9d, %r9d
    call *0x68(%rax)

# Prints the string at RDX, and then EAX.
print:
    sub $40, %rsp
    lea number(%rip), %rbx
    lea digits(%rip), %r8
    mov $8, %ecx
1:  mov %eax, %r9d
    and $15, %r9d
    mov (%r8, %r9), %r9b
    mov %r9b, -2(%rbx, %rcx, 2)
    shr $4, %eax
    loop 1b
    mov 0x40(%r12), %rcx            # ConOut->OutputString
    call *8(%rcx)
    mov %rbx, %rdx
    mov 0x40(%r12), %rcx
    call *8(%rcx)
    add $40, %rsp
    ret

    .data
    .balign 64
debug_store:
    .skip 128
buffer:
    .skip 4 * RECORD
digits:
    .ascii "0123456789abcdef"
number:
    .string16 "00000000\r\n"
