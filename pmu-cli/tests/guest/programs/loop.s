# Exactly 20,000,000 instructions. The branch is at 0x401007, and leads to 0x401005.
    .global _start
_start:
    mov $9999998, %ecx
1:  dec %ecx
    jnz 1b
    mov $60, %eax
    xor %edi, %edi
    syscall
