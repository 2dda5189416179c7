/* A recursion in ring 3, twice. The first time, a call into each new page of its stack faults. The timer
 * interrupts it after every kind of instruction. */
#define DEPTH 20000
#define STACK_TOP 0x400000
#define TABLES 0x200000

    /* The first 4 MiB are mapped to themselves, but for the last one, which holds the stack. */
    xor %ecx, %ecx
1:  mov %ecx, %eax
    shl $12, %eax
    or $7, %eax
    mov %eax, TABLES + 4096(,%ecx,4)
    inc %ecx
    cmp $768, %ecx
    jne 1b
    movl $TABLES + 4096 + 7, TABLES
    movl $0xFEC00083, TABLES + 4 * (APIC >> 22)
    gate 14, on_page_fault
    gate 0x30, on_tick
    mov $0x10, %eax
    mov %eax, %cr4
    mov $TABLES, %eax
    mov %eax, %cr3
    mov %cr0, %eax
    bts $31, %eax
    mov %eax, %cr0

    put_msr 0x186, 0x4100C0
    put_msr 0x187, 0x4120C4         /* taken near branches */
    put_msr 0x1C8, 0x1DC            /* the LBR takes only returns */
    put_msr 0x1D9, 1
    .irp run, first, second
    put_msr 0xC1, 0
    put_msr 0xC2, 0
    mov $recursion, %eax
    mov $STACK_TOP, %edx
    call enter_user
    get_msr 0xC1
    show \run-instructions
    get_msr 0xC2
    show \run-taken
    show \run-faults, faults
    .endr
    show ticks, ticks
    show returns-into-handler, lbr_hits
    jmp 2f

    /* 5 * DEPTH + 2 instructions, of which 2 * DEPTH + 1 are taken near branches. */
recursion:
    mov $DEPTH, %ecx
    call descend
    int $0x80
descend:
    dec %ecx
    jz 1f
    call descend
1:  nop
    ret

on_page_fault:
    push %eax
    incl faults
    mov %cr2, %eax
    shr $12, %eax
    mov %eax, TABLES + 4096(,%eax,4)
    shll $12, TABLES + 4096(,%eax,4)
    orl $7, TABLES + 4096(,%eax,4)
    pop %eax
    add $4, %esp
    iret

on_tick:
    pusha
    get_msr 0x1C9
    lea 0x6C0(%eax), %ecx
    rdmsr
    cmp $on_tick, %eax
    jne 1f
    incl lbr_hits
1:  popa
    jmp on_timer
2:
