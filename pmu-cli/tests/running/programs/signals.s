# A repeated store, a fault, a breakpoint and a real-time signal: 51 instructions, of which 13 are
# branches. It exits with the number of signals that it handled.
        .intel_syntax noprefix
        .globl _start
        .macro catch signal             # 6 instructions
        mov eax, 13
        mov edi, \signal
        lea rsi, action
        xor edx, edx
        mov r10d, 8
        syscall
        .endm

_start: catch 11
        catch 5
        catch 40                        # 18
        lea rdi, [rsp - 4096]
        mov ecx, 1000
        rep stosb                       # 21
        xor ebx, ebx
        mov eax, [rbx]                  # 23, and 6 in the handler, which fixes RBX
        int3                            # 30, and 6
        mov eax, 39
        syscall
        mov edi, eax
        mov esi, 40
        mov eax, 62
        syscall                         # 42, and 6
        mov edi, [handled]
        mov eax, 60
        syscall                         # 51

handler:
        mov [rdx + 128], rsp            # RBX in the saved context
        inc dword ptr [handled]
        jmp 1f
1:      add rsp, 8
        mov eax, 15
        syscall

        .data
action: .quad handler, 0x44000004, 0, 0 # SA_NODEFER, SA_RESTORER and SA_SIGINFO
handled: .long 0
