//! From the PVH entry point, in 32-bit mode, to `kernel_main`.

use core::arch::global_asm;
use core::ffi::CStr;

/// The start of what a PVH loader hands over.
#[repr(C)]
pub struct StartInfo {
    _unused: [u64; 3],
    command_line: *const core::ffi::c_char,
}

impl StartInfo {
    /// The words after QEMU's `-append`.
    pub fn command_line(&self) -> impl Iterator<Item = &'static str> + use<> {
        // SAFETY: the loader left a C string there, in memory that is mapped and never reused.
        let text =
            (!self.command_line.is_null()).then(|| unsafe { CStr::from_ptr(self.command_line) });
        text.and_then(|text| text.to_str().ok()).unwrap_or_default().split_ascii_whitespace()
    }
}

global_asm!(
    r#"
    .pushsection .note.Xen, "a", @note
    .balign 4
    .long 4, 8, 18                  # XEN_ELFNOTE_PHYS32_ENTRY
    .asciz "Xen"
    .quad pvh_start
    .popsection

    .pushsection .text.boot, "ax"
    .code32
    .global pvh_start
pvh_start:
    mov $boot_directories, %edi     # 2,048 pages of 2 MiB
    mov $0x83, %eax
1:  cmp $0xC0000000, %eax
    jb 2f
    or $0x18, %eax                  # the last gigabyte holds devices, and is not cached
2:  mov %eax, (%edi)
    add $8, %edi
    add $0x200000, %eax
    jnc 1b
    .irp n, 0, 1, 2, 3
    movl $(boot_directories + \n * 4096 + 3), boot_pointers + \n * 8
    .endr
    movl $(boot_pointers + 3), boot_root

    mov $0x620, %eax                # PAE, and SSE, which the precompiled `core` uses
    mov %eax, %cr4
    mov $boot_root, %eax
    mov %eax, %cr3
    mov $0xC0000080, %ecx           # EFER.LME
    rdmsr
    or $0x100, %eax
    wrmsr
    mov $0x80000033, %eax           # paging, protection and a working FPU
    mov %eax, %cr0
    lgdt boot_gdt_pointer
    ljmp $8, $3f

    .code64
3:  mov $16, %eax
    mov %eax, %ss
    mov $boot_stack_top, %esp
    mov %ebx, %edi
    call kernel_main
    .popsection

    .pushsection .data.boot, "aw"
    .balign 8
    .global boot_gdt
boot_gdt:
    .quad 0
    .quad 0x00AF9B000000FFFF, 0x00CF93000000FFFF    # code and data, ring 0
    .quad 0x00AFBB000000FFFF, 0x00CFB3000000FFFF    # code and data, ring 1
    .quad 0, 0                                      # the task state segment
boot_gdt_pointer:
    .word boot_gdt_pointer - boot_gdt - 1
    .long boot_gdt
    .popsection

    .pushsection .bss.boot, "aw", @nobits
    .balign 4096
boot_root:        .skip 4096
boot_pointers:    .skip 4096
boot_directories: .skip 4 * 4096
                  .skip 256 * 1024
boot_stack_top:
    .popsection
    "#,
    options(att_syntax)
);
