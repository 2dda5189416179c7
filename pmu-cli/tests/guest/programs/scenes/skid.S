/* Samples with no timer, and shows a bit for each number of instructions that a PMI has skidded. */
    movl $0, APIC + 0x380
    movl $0x400, lvt
    call sample
    show skids, skids
    show pmis, pmis

    movl $0xFF, APIC + 0xF0
    call sample
    show without-apic, pmis
