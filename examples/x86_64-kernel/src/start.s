# From a Multiboot loader to `main`, with the first 4 GiB mapped to themselves.

.section .multiboot, "a"
.balign 4
header:
    .long 0x1BADB002, 0x10000, -(0x1BADB002 + 0x10000)
    .long header, __ehdr_start, loaded_end, zeroed_end, start

.data
.balign 4096
level_4:
    .quad level_3 + 3
.balign 4096
level_3:
    .quad level_2 + 3, level_2 + 0x1003, level_2 + 0x2003, level_2 + 0x3003
.balign 4096
level_2:
    .set page, 0
    .rept 2048
    .quad (page << 21) + 0x83 + (page / 2032) * 0x10    # no caching from the APICs up
    .set page, page + 1
    .endr
first_gdt:
    .word 15
    .long first_gdt
    .word 0
    .quad 0x00209A0000000000

.bss
.balign 16
    .skip 64 * 1024
stack_top:

.text
.code32
.global start
start:
    lgdt [first_gdt]
    lea eax, [level_4]
    mov cr3, eax
    mov eax, 1 << 5                 # PAE
    mov cr4, eax
    mov ecx, 0xC0000080
    mov eax, 1 << 8                 # long mode
    xor edx, edx
    wrmsr
    mov eax, 1 << 31 | 3
    mov cr0, eax
    lea esp, [stack_top]
    lea eax, [in_long_mode]
    push 8
    push eax
    retf

.code64
in_long_mode:
    xor ebp, ebp
    mov ss, ebp
    call main
