/* A 32-bit kernel for a Skylake PMU, whose rings 0 and 3 share one page at a low address. It boots by
 * Multiboot, or with -DPVH by PVH. It prints lines of a name and a number in hexadecimal. With
 * -DENDING=... it runs that instruction in place of leaving through isa-debug-exit. With
 * -DSCENE="FILE" it runs the code in that file in place of its own checks. */

#define LAPS 200000
#define PERIOD 10007
#define APIC 0xFEE00000
#define LVT_PMU (APIC + 0x340)

.macro put_msr msr, low, high=0
    mov $\msr, %ecx
    mov $\low, %eax
    mov $\high, %edx
    wrmsr
.endm

.macro get_msr msr
    mov $\msr, %ecx
    rdmsr
.endm

.macro show name, value=%eax
    .pushsection .data
9:  .asciz "\name "
    .popsection
    mov \value, %ebx
    mov $9b, %esi
    call print
.endm

.macro gate vector, handler, kind=0x8E00
    mov $\handler, %eax
    mov %ax, idt + 8 * \vector
    movl $(\kind << 16 | 8), idt + 8 * \vector + 2
    shr $16, %eax
    mov %ax, idt + 8 * \vector + 6
.endm

#ifdef PVH
    .section .note.Xen, "a", @note
    .balign 4
    .long 4, 4, 18
    .asciz "Xen"
    .long _start
    .text
#else
    .text
    .long 0x1BADB002, 0, -0x1BADB002
#endif

    .global _start
_start:
    mov $stack, %esp
    mov $tss, %eax
    mov %ax, gdt + 42
    shr $16, %eax
    mov %al, gdt + 44
    lgdt gdt_pointer
    ljmp $8, $1f
1:  mov $0x23, %eax
    mov %eax, %ds
    mov %eax, %es
    mov $16, %eax
    mov %eax, %ss
    mov $40, %eax
    ltr %ax
    gate 2, on_nmi
    gate 13, on_fault
    gate 0x30, on_timer
    gate 0x40, on_vector
    gate 0x80, back_from_user, 0xEE00
    lidt idt_pointer
    mov $0xFF, %al                  /* the PIC is silent, and the APIC's timer is not */
    out %al, $0x21
    movl $0x1FF, APIC + 0xF0
    movl $0x20030, APIC + 0x320
    movl $0xB, APIC + 0x3E0
    movl $1013, APIC + 0x380

    #ifdef SCENE
#include SCENE
#else
    mov $0xA, %eax
    cpuid
    show leaf-a

    /* Counting. */
    put_msr 0x38F, 0
    put_msr 0x186, 0x4100C0
    put_msr 0x187, 0x4200C0
    put_msr 0x188, 0x4100C4
    put_msr 0x189, 0x4182D0
    put_msr 0x38D, 3
    put_msr 0x38F, 0xF, 1
    call run_user
    put_msr 0x38F, 0
    get_msr 0xC1
    show user
    get_msr 0xC2
    show kernel
    get_msr 0xC3
    show branches
    get_msr 0xC4
    show stores
    mov $0x40000000, %ecx
    rdpmc
    show both
    show ticks, ticks

    /* A full-width write, and a reserved bit. */
    put_msr 0x4C2, 0, 0x1234
    get_msr 0xC2
    show wide, %edx
    put_msr 0x38F, 0x100
    show faults, faults

    /* Sampling by NMI with the LBRs, and then by a vector. */
    put_msr 0x1C8, 1
    put_msr 0x1D9, 0x801
    movl $0x400, lvt
    call sample
    show nmis, pmis
    show lbr-hits, lbr_hits
    show unmasked, unmasked
    put_msr 0x1D9, 0
    movl $0x40, lvt
    call sample
    show vectors, pmis
    movl $0x10400, lvt
    call sample
    show masked, pmis

    put_msr 0x390, 1
    movl $0xFF000000, APIC + 0x310  /* an NMI that is not the PMU's */
    movl $0x400, APIC + 0x300
    nop
    show foreign, foreign
#endif

#ifdef ENDING
    ENDING
#endif
    mov $0x10, %al
    out %al, $0xF4

sample:
    movl $0, pmis
    put_msr 0x390, 0xF, 0x04000000
    put_msr 0x4C1, -PERIOD, 0xFFFF
    put_msr 0x186, 0x5100C0
    mov lvt, %eax
    mov %eax, LVT_PMU
    put_msr 0x38F, 1
    call run_user
    put_msr 0x38F, 0
    ret

run_user:
    mov $user, %eax
    mov $user_stack, %edx
    /* Runs the code at EAX in ring 3, on the stack at EDX, until it raises interrupt 0x80. */
enter_user:
    mov %esp, tss + 4
    push $0x23
    push %edx
    push $0x202
    push $0x1B
    push %eax
    iret
back_from_user:
    add $20, %esp
    ret

    /* 5 * LAPS + 7 instructions, of which LAPS + 1 branch and LAPS + 1 store. */
user:
    mov $LAPS, %ecx
lap:
    push %eax
    pop %eax
    nop
    dec %ecx
lap_end:
    jnz lap
    mov $user_stack - 1000, %edi
    mov $1000, %ecx
    rep stosb
    xor %eax, %eax
    ds cpuid                        /* longer than usual */
    int $0x80

on_timer:
    incl ticks
    movl $0, APIC + 0xB0
    iret

on_fault:
    incl faults
    add $4, %esp
    addl $2, (%esp)
    iret

on_vector:
    movl $0, APIC + 0xB0
on_nmi:
    pusha
    get_msr 0x38E
    test $1, %al
    jz 3f
    incl pmis
    testl $0x10000, LVT_PMU
    jnz 1f
    incl unmasked
1:  get_msr 0x1C9
    lea 0x680(%eax), %ecx
    rdmsr
    cmp $lap_end, %eax
    jne 2f
    add $0x40, %ecx
    rdmsr
    cmp $lap, %eax
    jne 2f
    incl lbr_hits
2:  get_msr 0xC1                    /* the skid is part of the next period */
    mov %eax, %ecx
    and $31, %ecx
    btsl %ecx, skids
    sub $PERIOD, %eax
    mov $0x4C1, %ecx
    mov $0xFFFF, %edx
    wrmsr
    put_msr 0x390, 1, 0x04000000
    mov lvt, %eax
    mov %eax, LVT_PMU
    popa
    iret
3:  incl foreign
    popa
    iret

    /* The text at ESI, and then EBX. */
print:
    mov $0x3F8, %edx
1:  lodsb
    test %al, %al
    jz 2f
    out %al, %dx
    jmp 1b
2:  mov $8, %ecx
3:  rol $4, %ebx
    mov %ebx, %eax
    and $15, %eax
    mov digits(%eax), %al
    out %al, %dx
    loop 3b
    mov $10, %al
    out %al, %dx
    ret

    .data
digits: .ascii "0123456789abcdef"
gdt:
    .quad 0, 0x00CF9B000000FFFF, 0x00CF93000000FFFF, 0x00CFFB000000FFFF, 0x00CFF3000000FFFF
    .quad 0x0000890000000067
gdt_pointer:
    .word 47
    .long gdt
idt_pointer:
    .word 2047
    .long idt
tss: .long 0, 0, 16
    .skip 92
    .irp variable, lvt, ticks, faults, pmis, lbr_hits, unmasked, foreign, skids
\variable: .long 0
    .endr
idt: .skip 2048
    .skip 2048
user_stack:
    .skip 2048
stack:
