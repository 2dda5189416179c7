# Copies one read of its input to its output, and exits with 7.
        .intel_syntax noprefix
        .globl _start
_start: xor eax, eax
        xor edi, edi
        lea rsi, [rsp - 256]
        mov edx, 256
        syscall
        mov edx, eax
        mov eax, 1
        mov edi, 1
        syscall
        mov eax, 60
        mov edi, 7
        syscall
