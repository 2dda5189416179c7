# Makes 200 loads, and is switched out after each, to wait for a child.
        .intel_syntax noprefix
        .globl _start
_start: mov ebx, 200
1:      mov rax, [rsp]
        mov eax, 57             # fork
        syscall
        test eax, eax
        jz 2f
        mov edi, eax
        mov eax, 61             # wait4
        xor esi, esi
        xor edx, edx
        syscall
        dec ebx
        jnz 1b
2:      mov eax, 60
        xor edi, edi
        syscall
