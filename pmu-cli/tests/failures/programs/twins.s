# Forks, and both processes spin until an alarm ends them a minute later.
        .intel_syntax noprefix
        .globl _start
_start: mov eax, 3              # close, so that nobody waits for the end of its messages
        mov edi, 2
        syscall
        mov eax, 57             # fork
        syscall
        mov eax, 37             # alarm
        mov edi, 60
        syscall
1:      nop
        jmp 1b
