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
    /DISCARD/ : { *(.eh_frame .eh_frame_hdr .gcc_except_table .gcc_except_table.*) }
}
