/* Samples with no timer, and shows a bit for each number of instructions that a PMI has skidded. */
    movl $0, APIC + 0x380
    movl $0x400, lvt
    call sample
    show skids, skids
    show pmis, pmis

    movl $0xFF, APIC + 0xF0
    call sample
    show without-apic, pmis

    /* The fourth instruction in ring 3 overflows the counter, after a million iterations. */
    movl $0x1FF, APIC + 0xF0
    movl $0, skids
    put_msr 0x390, 1
    put_msr 0x4C1, -4, 0xFFFF
    movl $0x400, LVT_PMU
    put_msr 0x38F, 1
    mov $long_repeat, %eax
    mov $user_stack, %edx
    call enter_user
    show after-repeat, skids
    jmp 2f
long_repeat:
    mov $0x400000, %edi
    mov $1000000, %ecx
    cld
    rep stosb
    .rept 40
    nop
    .endr
    int $0x80
2:
