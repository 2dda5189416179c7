# Leaves a child behind, which restores its flags, sleeps for 0.3 s and then prints a byte.
        .intel_syntax noprefix
        .globl _start
_start: mov eax, 57
        syscall
        test eax, eax
        jz child
        mov ecx, 100
1:      loop 1b
        jmp exit

child:  pushf
        popf
        mov eax, 35
        lea rdi, delay
        xor esi, esi
        syscall
        mov eax, 1
        mov edi, 1
        lea rsi, letter
        mov edx, 1
        syscall
exit:   mov eax, 60
        xor edi, edi
        syscall

        .data
delay:  .quad 0, 300000000
letter: .ascii "x"
