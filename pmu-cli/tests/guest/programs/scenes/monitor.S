/* What the monitor must not change, while a counter has it intercept every exception. */
    put_msr 0x186, 0x4300C0
    put_msr 0x187, 0x43013C         /* bus cycles */
    put_msr 0x188, 0x4304A3         /* an event that is not modelled, twice */
    put_msr 0x189, 0x4304A3

    gate 13, on_move_fault
    mov $0x2000, %eax               /* CR4.VMXE */
    mov %eax, %cr4
    show vmxe-faults, faults
    get_msr 0xC0000080
    show efer
    mov $0x40000, %eax              /* CR4.OSXSAVE */
    mov %eax, %cr4
    mov $1, %eax
    cpuid
    show features, %ecx
    mov $0x15, %eax
    cpuid
    show crystal, %ecx
    mov $0x40000100, %eax
    cpuid
    show signature, %ebx

    gate 1, on_step
    pushf
    orl $0x100, (%esp)
    popf
    xor %eax, %eax
    cpuid
    pushf
    andl $~0x100, (%esp)
    popf
    show steps, pmis

    put_msr 0x38F, 0
    put_msr 0xC1, 0
    put_msr 0xC2, 0
    put_msr 0x38F, 3
    nop
    put_msr 0x38F, 0
    get_msr 0xC1
    show instructions
    get_msr 0xC2
    show bus-cycles
    put_msr 0x38F, 3

    /* A division by zero has no gate, and to deliver it raises a second exception. */
    gate 8, on_double_fault
    xor %ecx, %ecx
    div %ecx
on_move_fault:
    incl faults
    add $4, %esp
    addl $3, (%esp)
    iret
on_step:
    incl pmis
    iret
on_double_fault:
    show double-faults, $1
