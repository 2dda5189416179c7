# Writes two values into its trace: one of 64 bits from a register, and one of 32 from memory.
        .intel_syntax noprefix
        .globl _start
_start: mov rax, 0x1122334455667788
        ptwrite rax
        push 0x4d2
        ptwrite dword ptr [rsp]
        mov eax, 60
        xor edi, edi
        syscall
