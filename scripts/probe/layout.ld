/* One loadable segment at 1 MiB, and the note through which the VMM finds the PVH entry point. */
ENTRY(pvh_entry)
PHDRS { image PT_LOAD; pvh PT_NOTE; }
SECTIONS {
    . = 1M;
    .image : { *(.text .text.* .rodata .rodata.* .data .data.* .bss .bss.*) } :image
    .note.Xen : { *(.note.Xen) } :image :pvh
    /DISCARD/ : { *(*) }
}
