# Each turn has a load that hits, one from a new line of `cold`, a store, a call and a return.
        .intel_syntax noprefix
        .globl _start
        .macro function name
        .type \name, @function
\name:
        .endm

        function _start
        lea rbx, cold
        mov r12d, 1000
again:  mov rax, [rip + warm]
misses: mov rax, [rbx]
stores: mov [rip + warm + 8], rax
        add rbx, 320
calls:  call outer
back:   dec r12d
loops:  jnz again
        mov eax, 60
        xor edi, edi
        syscall

        function outer
        call inner
leaves: ret

        function inner
        nop
returns: ret

        .data
        .type warm, @object
warm:   .quad 0, 0
        .size warm, 16
        .bss
        .balign 4096
        .type cold, @object
cold:    .skip 320 * 1000
        .size cold, 320 * 1000
