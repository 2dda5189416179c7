# Runs 10,000 instructions, prints a byte, and then waits for a signal.
        .intel_syntax noprefix
        .globl _start
_start: mov ecx, 5000
1:      dec ecx
        jnz 1b
        mov eax, 1
        mov edi, 1
        mov rsi, rsp
        mov edx, 1
        syscall
2:      mov eax, 34
        syscall
        jmp 2b
