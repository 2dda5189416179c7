# Starts a thread, and a child that runs the program named by its first argument. Apart from that
# program, it runs 2,036 instructions.
        .intel_syntax noprefix
        .globl _start
_start: mov eax, 56                     # clone
        mov edi, 0x250F00               # a thread, which clears `alive` when it ends
        xor esi, esi
        lea r10, alive
        syscall
        test eax, eax
        jz thread                       # 7
        mov eax, 202                    # futex: wait while `alive` is 1
        lea rdi, alive
        mov edx, 1
        xor r10d, r10d
        syscall                         # 12
        mov eax, 57                     # fork
        syscall
        test eax, eax
        jz child                        # 16
        mov edi, eax
        mov eax, 61                     # wait4
        xor edx, edx
        syscall
        mov eax, 231
        xor edi, edi
        syscall                         # 23

thread: mov ecx, 1000                   # after 2 that it shares with its parent
1:      dec ecx
        jnz 1b
        mov eax, 60
        xor edi, edi
        syscall                         # 2,006

child:  mov eax, 59                     # after 2 that it shares with its parent
        mov rdi, [rsp + 16]
        lea rsi, [rsp + 16]
        xor edx, edx
        syscall                         # 7

        .data
alive:  .long 1
