# Reads one word of each line of a 16 MiB array, from its end to its start, and does that twice. There are
# 3 + 7 * 524,288 + 3 instructions. RCX counts the turns down, and R12 and XMM3 never change.
    .global _start
_start:
    mov $524288, %ecx
    movabs $0x1122334455667788, %r12
    movq %r12, %xmm3
    # The loop starts at 0x401014.
1:  lea -1(%rcx), %eax
    and $262143, %eax
    shl $6, %eax
    mov array(%rax), %rdx
    mov %rdx, last(%rip)
    dec %ecx
    jnz 1b
    mov $60, %eax
    xor %edi, %edi
    syscall

    # The data starts at 0x500000.
    .data
last:
    .quad 0
    .bss
    .balign 4096
array:
    .skip 16 << 20
