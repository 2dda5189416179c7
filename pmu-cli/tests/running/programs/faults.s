# Faults in the middle of blocks and at their ends, and goes on after each. The last has no handler.
        .intel_syntax noprefix
        .globl _start
        .macro catch signal
        mov eax, 13
        mov edi, \signal
        lea rsi, action
        xor edx, edx
        mov r10d, 8
        syscall
        .endm
        .macro try instruction:vararg   # the handler resumes at R12
        lea r12, 1f
        push rax
        pop rax
        \instruction
        inc r13
        mov rax, [rsp]
        jmp 1f
1:
        .endm

_start: catch 4
        catch 8
        catch 11
        xor ebx, ebx
        mov r14d, 3
        mov r15d, 8                     # perf takes the address 0 for none
again:  try mov eax, [rbx]
        try add [rip + _start], eax     # it reads, and then cannot write
        try div ebx
        try ud2
        try hlt
        try call [rbx]                  # the call faults
        try jmp r15                     # the jump retires, and its target faults
        try call r15
        lea rdi, [last_page + 4090]
        mov ecx, 100
        try rep stosb                   # a few turns succeed
        xor ecx, ecx
        try rep movsb                   # no turn at all
        lea rsi, action
        lea rdi, [action + 1]
        mov ecx, 9
        try repe cmpsb
        dec r14d
        jnz again

        mov qword ptr [action], 0
        catch 11
        mov rax, [rsp]
        inc rax
        mov eax, [rbx]
        inc rax
        ret

handler:
        mov [rdx + 168], r12            # RIP in the saved context
        ret
return: mov eax, 15
        syscall

        .data
action: .quad handler, 0x04000004, return, 0
        .bss
        .balign 4096
last_page:
        .skip 4096
