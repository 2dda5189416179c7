# Instructions that reach from one page into the next, cut after each of their bytes.
        .intel_syntax noprefix
        .globl _start
        .macro across before, instruction:vararg
        .irp bytes, 1, 2, 3, 4, 5, 6
        jmp 1f
        .balign 4096
        .skip 4096 - \bytes - 5
1:      inc eax
        \before                         # three bytes
        \instruction
        .endr
        .endm

_start: mov rbx, rsp
        .irp before, "mov rcx, [rbx]", "movups xmm0, [rbx]", "mov rcx, rbx"
        across "\before", lea rdx, [rbx + 0x100]
        across "\before", mov rdx, [rbx - 0x100]
        across "\before", movups xmm1, [rbx - 0x100]
        across "\before", {disp32} jnz . + 6
        .endr
        mov eax, 60
        xor edi, edi
        syscall
