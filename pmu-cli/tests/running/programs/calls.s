# Spins in `inner`, which `outer` calls, with no frame pointer in sight.
        .intel_syntax noprefix
        .globl _start
_start: call outer
        mov eax, 60
        xor edi, edi
        syscall
        .org _start + 0x20
outer:  call inner
        ret
        .org _start + 0x40
inner:  mov ecx, 1000
1:      dec ecx
        jnz 1b
        ret
