//! What the precompiled `core` expects of a C library.

core::arch::global_asm!(
    r#"
    .pushsection .text.runtime, "ax"
    .global memcpy, memmove, memset, memcmp, bcmp, strlen, rust_eh_personality, _Unwind_Resume
memmove:
    mov rax, rdi
    sub rax, rsi
    cmp rax, rdx
    jae memcpy
    mov rax, rdi                    # the end of the source would be overwritten: go backwards
2:  sub rdx, 1
    jb 3f
    mov cl, [rsi + rdx]
    mov [rdi + rdx], cl
    jmp 2b
3:  ret

memcpy:
    mov rax, rdi
    mov rcx, rdx
    shr rcx, 3
    rep movsq
    mov ecx, edx
    and ecx, 7
    rep movsb
    ret

memset:
    mov r8, rdi
    mov eax, esi
    mov rcx, rdx
    rep stosb
    mov rax, r8
    ret

memcmp:
bcmp:
    xor eax, eax
    mov rcx, rdx
    repe cmpsb
    seta al
    sbb eax, 0
    ret

strlen:
    mov rax, -1
2:  inc rax
    cmp byte ptr [rdi + rax], 0
    jne 2b
    ret

rust_eh_personality:                # named by `core`, and never reached, since panics abort
_Unwind_Resume:
    ud2
    .popsection
    "#
);
