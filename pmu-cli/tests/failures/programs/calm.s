# Prints a byte, waits for SIGINT, and then exits with 0.
        .intel_syntax noprefix
        .globl _start
_start: push 2                  # the set of SIGINT alone
        mov eax, 14             # rt_sigprocmask(SIG_BLOCK)
        xor edi, edi
        mov rsi, rsp
        xor edx, edx
        mov r10d, 8
        syscall
        mov eax, 1              # write
        mov edi, 1
        mov edx, 1
        syscall
        mov eax, 128            # rt_sigtimedwait
        mov rdi, rsp
        xor esi, esi
        xor edx, edx
        syscall
        mov eax, 60
        xor edi, edi
        syscall
