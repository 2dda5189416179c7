//! From the PVH entry point, in 32-bit mode, to `kernel_main`; and likewise for the other CPUs.

use crate::cpus;
use core::arch::global_asm;
use core::ffi::CStr;
use core::ops::Range;

/// The start of what a PVH loader hands over.
#[repr(C)]
pub struct StartInfo {
    magic: u32,
    _unused: [u32; 5],
    command_line: *const core::ffi::c_char,
}

// SAFETY: nothing writes to the structure, or to the string that it points at.
unsafe impl Sync for StartInfo {}

impl StartInfo {
    /// Whether it is from a PVH loader. A Multiboot loader enters in the same way, with its own
    /// structure.
    pub fn is_pvh(&self) -> bool {
        self.magic == 0x336E_C578
    }

    /// The words after QEMU's `-append`.
    pub fn command_line(&self) -> impl Iterator<Item = &'static str> + use<> {
        // SAFETY: the loader left a C string there, in memory that is mapped and never reused.
        let text =
            (!self.command_line.is_null()).then(|| unsafe { CStr::from_ptr(self.command_line) });
        text.and_then(|text| text.to_str().ok()).unwrap_or_default().split_ascii_whitespace()
    }

    /// Whether the command line has this word.
    pub fn has(&self, word: &str) -> bool {
        self.command_line().any(|it| it == word)
    }

    /// What follows `name=` on the command line.
    pub fn value(&self, name: &str) -> Option<&'static str> {
        self.command_line().find_map(|word| word.strip_prefix(name)?.strip_prefix('='))
    }
}

/// The memory that holds the kernel's code and all its stacks.
pub fn readable_memory() -> Range<u64> {
    unsafe extern "C" {
        static kernel_end: u8;
    }
    1 << 20..&raw const kernel_end as u64
}

/// Where the linker has put the kernel's build id.
pub fn build_id_note() -> *const u8 {
    unsafe extern "C" {
        static build_id_note: u8;
    }
    &raw const build_id_note
}

/// Maps a gigabyte of a device's memory, which may lie above 4 GiB, uncached.
///
/// # Safety
/// Call it once, in ring 0.
pub unsafe fn map_device(physical: u64) -> *mut u8 {
    const PAGE: u64 = 2 << 20;
    const PRESENT_AND_WRITABLE: u64 = 3;
    const LARGE_AND_UNCACHED: u64 = 0x90;
    #[repr(align(4096))]
    struct Directory([u64; 512]);
    static mut DIRECTORY: Directory = Directory([0; _]);
    unsafe extern "C" {
        static mut boot_pointers: [u64; 512];
    }
    let first = (physical - physical % PAGE) | LARGE_AND_UNCACHED | PRESENT_AND_WRITABLE;
    // SAFETY: nothing else uses the directory, or the fifth gigabyte. No TLB holds an absent entry.
    unsafe {
        (&raw mut DIRECTORY.0).write_volatile(core::array::from_fn(|at| first + at as u64 * PAGE));
        let entry = &raw const DIRECTORY as u64 | PRESENT_AND_WRITABLE;
        (&raw mut boot_pointers[4]).write_volatile(entry);
    }
    ((4 << 30) + physical % PAGE) as *mut u8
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

    lgdt boot_gdt_pointer

    .macro enter_long_mode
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
    .endm
    enter_long_mode
    ljmp $8, $3f

    .code64
3:  mov $16, %eax
    mov %eax, %ss
    mov $boot_stack_top, %esp
    mov %ebx, %edi
    xor %ebp, %ebp                  # the end of the chain of frames
    call kernel_main
    .popsection

    .pushsection .text.other_cpus, "ax"
    .code16                         # this part runs from a copy, at the start of a page
    .global other_cpu_start, other_cpu_entry
other_cpu_start:
    lgdtl %cs:(4f - other_cpu_start)
    enter_long_mode
    ljmpl $8, $other_cpu_entry
4:  .word boot_gdt_pointer - boot_gdt - 1
    .long boot_gdt

    .code64
other_cpu_entry:
    mov $16, %eax
    mov %eax, %ss
    mov ${stack_size}, %esp
    lock xadd %esp, other_stacks_used(%rip)
    add $(other_stacks + {stack_size}), %esp
    xor %ebp, %ebp
    call {other_cpu_main}
    .popsection

    .pushsection .bss.other_cpus, "aw", @nobits
    .balign 16
    .global other_stacks_used
other_stacks:      .skip ({cpus} - 1) * {stack_size}
other_stacks_used: .skip 4
    .popsection

    .pushsection .data.boot, "aw"
    .balign 8
    .global boot_gdt
boot_gdt:
    .quad 0
    .quad 0x00AF9B000000FFFF, 0x00CF93000000FFFF    # code and data
    .skip 16 * {cpus}                               # a task state segment for each CPU
boot_gdt_pointer:
    .word boot_gdt_pointer - boot_gdt - 1
    .long boot_gdt
    .popsection

    .pushsection .bss.boot, "aw", @nobits
    .balign 4096
    .global boot_pointers
boot_root:        .skip 4096
boot_pointers:    .skip 4096
boot_directories: .skip 4 * 4096
                  .skip {stack_size}
boot_stack_top:
    .popsection
    "#,
    cpus = const cpus::MOST,
    stack_size = const 256 * 1024,
    other_cpu_main = sym cpus::other_cpu_main,
    options(att_syntax)
);
