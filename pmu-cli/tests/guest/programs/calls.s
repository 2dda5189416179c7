# Takes every kind of branch, makes system calls, and grows its stack by calls into new pages.
    .global _start
_start:
    mov $10, %ebx
again:
    imul $30, %ebx, %edi
    call descend
    lea leaf(%rip), %rax
    call *%rax
    mov $39, %eax
    syscall
    dec %ebx
    jnz again
    mov $60, %eax
    xor %edi, %edi
    syscall

descend:
    sub $56, %rsp
    dec %edi
    jz 1f
    call descend
1:  add $56, %rsp
    ret

    .global leaf
    .type leaf, @function
leaf:
    lea 1f(%rip), %rax
    jmp *%rax
1:  ret
    .size leaf, . - leaf
