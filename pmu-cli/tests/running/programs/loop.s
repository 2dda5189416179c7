# Runs 5 * TURNS + 4 instructions: TURNS + 1 branches, 2 * TURNS loads and TURNS stores.
        .intel_syntax noprefix
        .globl _start
_start: mov ecx, TURNS
1:      mov rax, [rsp]
        add [rsp], rax
        lea rax, [rsp + 8]
        dec ecx
        jnz 1b
        mov eax, 60
        xor edi, edi
        syscall
