# Four threads, each of which runs a loop on each of four CPUs in turn. Nothing spins, so the counts do not
# depend on the schedule.
#
#                   Instructions                    Branches, with system calls
#   A turn          10 + 2 * 500,000                2 + 500,000
#   A thread        2 + 1 + 4 turns + 3             2 + 4 turns
#   The first       1 + 4 * 11 + 4 * 9 + 3          4 * 3 + 4 * 2 + 1
#   In all          16,000,268                      8,000,061
    .set THREADS, 4
    .set CPUS, 4
    .set ITERATIONS, 500000
    # CLONE_VM, FS, FILES, SIGHAND, THREAD, PARENT_SETTID and CHILD_CLEARTID.
    .set FLAGS, 0x310F00

    .global _start
_start:
    xor %ebx, %ebx
1:  mov $56, %eax                   # clone, with no stack, since none is used
    mov $FLAGS, %edi
    lea running(, %rbx, 4), %edx
    mov %edx, %r10d
    syscall
    test %eax, %eax
    jz thread
    mov %eax, ids(, %rbx, 4)
    inc %ebx
    cmp $THREADS, %ebx
    jne 1b

    # The call returns at once if the thread has ended already.
2:  dec %ebx
    mov $202, %eax                  # futex
    lea running(, %rbx, 4), %edi
    xor %esi, %esi                  # FUTEX_WAIT
    mov ids(, %rbx, 4), %edx
    xor %r10d, %r10d
    syscall
    test %ebx, %ebx
    jnz 2b
    mov $231, %eax                  # exit_group
    xor %edi, %edi
    syscall

thread:
    mov $CPUS, %ebp
3:  lea (%rbx, %rbp), %edx
    and $CPUS - 1, %edx
    lea masks(, %rdx, 8), %edx
    mov $203, %eax                  # sched_setaffinity
    xor %edi, %edi
    mov $8, %esi
    syscall
    mov $ITERATIONS, %ecx
4:  dec %ecx
    jnz 4b
    dec %ebp
    jnz 3b
    mov $60, %eax                   # exit
    xor %edi, %edi
    syscall

    .data
masks:   .quad 1, 2, 4, 8
running: .fill THREADS, 4
ids:     .fill THREADS, 4
