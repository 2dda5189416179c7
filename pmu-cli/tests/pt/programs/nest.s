# Calls of several kinds. Linked at 0x401000, each function starts 0x100 after the last.
        .macro function name
        .balign 256
        .type \name, @function
\name:
        .endm

        .globl _start
        function _start
        call outer
        call outer
        call escape
        syscall
        .size _start, . - _start

        function outer
        call leaf
        jmp tail
        .size outer, . - outer

        function leaf
        nop
        ret
        .size leaf, . - leaf

        function tail
        ret
        .size tail, . - tail

        function escape
        call thrower
        .size escape, . - escape

        # It jumps back into _start, as longjmp would.
        function thrower
        jmp *%rax
        .size thrower, . - thrower

        function handler
        iretq
        .size handler, . - handler
