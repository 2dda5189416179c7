# A boot sector that counts the instructions and the branches of a loop. It prints each count in
# hexadecimal on the serial port, and leaves through isa-debug-exit.

.macro put_msr msr, value
    mov $\msr, %ecx
    mov $\value, %eax
    xor %edx, %edx
    wrmsr
.endm

    .code16
    .global _start
_start:
    cli
    put_msr 0x38F, 0
    put_msr 0x186, 0x4200C0
    put_msr 0x187, 0x4200C4
    put_msr 0x38F, 3
    mov $1000, %bx
1:  dec %bx
    jnz 1b
    xor %eax, %eax
    wrmsr

    xor %ecx, %ecx
    call print_counter
    mov $1, %ecx
    call print_counter
    mov $0x10, %al
    out %al, $0xF4
    hlt

print_counter:
    rdpmc
    mov %ax, %bx
    mov $0x3F8, %dx
    mov $4, %cx
1:  rol $4, %bx
    mov %bx, %si
    and $15, %si
    mov %cs:digits(%si), %al
    out %al, %dx
    loop 1b
    mov $10, %al
    out %al, %dx
    ret

digits:
    .ascii "0123456789abcdef"
    .org 510
    .word 0xAA55
