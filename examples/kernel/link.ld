ENTRY(pvh_start)

SECTIONS {
    . = 1M;
    .multiboot : { KEEP(*(.multiboot)) }
    .note.Xen : { KEEP(*(.note.Xen)) }
    .note.gnu.build-id : { build_id_note = .; *(.note.gnu.build-id) }
    .text : { *(.text .text.*) }
    .rodata : { *(.rodata .rodata.*) }
    .data.rel.ro : { *(.data.rel.ro .data.rel.ro.*) }
    .got : { *(.got .got.*) }
    .data : { *(.data .data.*) }
    .bss : { *(.bss .bss.*) }
    kernel_end = .;
    /* pmu repairs stacks with these tables. It reads them from the file, so they need not be loaded. */
    .eh_frame (INFO) : { KEEP(*(.eh_frame)) }
    .gcc_except_table (INFO) : { *(.gcc_except_table .gcc_except_table.*) }
    /DISCARD/ : { *(.eh_frame_hdr) }
}
