/* PEBS on the branches of the loop in ring 3, first to a buffer that is mapped and then to one that is not. */
#define TABLES 0x200000
#define AREA 0x280000
#define BUFFER 0x290000
#define ALIAS 0x80000000

    /* The debug store is reached through a second mapping of the first 4 MiB. */
    movl $0x87, TABLES
    movl $0x83, TABLES + 4 * (ALIAS >> 22)
    movl $0xFEC00083, TABLES + 4 * (APIC >> 22)
    mov $0x10, %eax
    mov %eax, %cr4
    mov $TABLES, %eax
    mov %eax, %cr3
    mov %cr0, %eax
    bts $31, %eax
    mov %eax, %cr0

    movl $ALIAS + BUFFER, AREA + 0x20
    movl $ALIAS + BUFFER, AREA + 0x28
    movl $ALIAS + BUFFER + 0x10000, AREA + 0x30
    movl $ALIAS + BUFFER + 0x10000, AREA + 0x38
    movl $-PERIOD, AREA + 0x40
    movl $-1, AREA + 0x44
    put_msr 0x600, ALIAS + AREA
    put_msr 0x38F, 0
    put_msr 0x186, SELECTOR, ADAPTIVE << 2
#if ADAPTIVE
    put_msr 0x3F2, 2                /* the general registers */
#endif
    put_msr 0xC1, -PERIOD
    put_msr 0x3F1, 1
    put_msr 0x38F, 1
    call run_user
    mov AREA + 0x28, %eax
    sub $ALIAS + BUFFER, %eax
    show bytes
    show ecx, BUFFER + ECX_OFFSET

    movl $0, TABLES + 4 * (ALIAS >> 22)
    call run_user
