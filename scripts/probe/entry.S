/* Takes the CPU from the PVH entry state to 64-bit user mode, and calls probe_main.
 *
 * User mode, because hosts without hardware virtualisation (PVM) run only that at full speed. */

#define TABLE        0x07        /* present, writable, user */
#define LARGE_PAGE   0xe7        /* and accessed, dirty, 2 MiB: the CPU never writes the tables */
#define GIBS         16          /* guest RAM that is mapped */
#define LOW_GIBS     3           /* RAM past this much sits above the hole at 3 to 4 GiB */
#define KERNEL_CODE  (1 << 3)
#define KERNEL_DATA  (2 << 3)
#define USER_CODE    (3 << 3 | 3)
#define USER_DATA    (4 << 3 | 3)
#define TASK         (5 << 3)
#define TASK_BYTES   104
#define PORT_BYTES   (0x400 / 8) /* permission bits up to the end of the first serial port */

        .section .note.Xen, "a", @note
        .balign 4
        .long 4, 4, 18           /* XEN_ELFNOTE_PHYS32_ENTRY */
        .asciz "Xen"
        .long pvh_entry

        .text
        .code32
        .globl pvh_entry
pvh_entry:
        movl $task, %ebx         /* The linker cannot split an address across a descriptor. */
        movw %bx, descriptors + TASK + 2
        shrl $16, %ebx
        movb %bl, descriptors + TASK + 4
        lgdt descriptor_table
        movl $0x20, %eax         /* CR4.PAE */
        movl %eax, %cr4
        movl $top_table, %eax
        movl %eax, %cr3
        movl $0xc0000080, %ecx   /* EFER.LME */
        rdmsr
        btsl $8, %eax
        wrmsr
        movl $0x80000011, %eax   /* CR0.PG, ET and PE */
        movl %eax, %cr0
        ljmp $KERNEL_CODE, $long_mode

        .code64
long_mode:
        movl $KERNEL_DATA, %eax
        movl %eax, %ds
        movl %eax, %es
        movl %eax, %ss
        movl $TASK, %eax
        ltr %ax
        movl $stack_end, %esp
        pushq $USER_DATA
        pushq $stack_end - 8
        pushq $0x3002            /* RFLAGS: interrupts off, IOPL 3. QEMU ignores a restored port bitmap. */
        pushq $USER_CODE
        pushq $probe_main
        iretq

        .data
        .balign 4096
top_table:
        .quad gib_table + TABLE
        .balign 4096, 0
gib_table:
        .set gib, 0
        .rept GIBS
        .quad page_tables + gib * 4096 + TABLE
        .set gib, gib + 1
        .endr
        .balign 4096, 0
page_tables:                     /* A virtual address is an offset into RAM: the hole is skipped. */
        .set address, 0
        .rept GIBS * 512
        .if address == LOW_GIBS << 30
        .set address, 4 << 30
        .endif
        .quad address + LARGE_PAGE
        .set address, address + (2 << 20)
        .endr

#define SEGMENT(access, flags) .word 0xffff, 0; .byte 0, access, flags, 0
descriptors:
        .quad 0
        SEGMENT(0x9b, 0xaf)
        SEGMENT(0x93, 0xcf)
        SEGMENT(0xfb, 0xaf)
        SEGMENT(0xf3, 0xcf)
        .word TASK_BYTES + PORT_BYTES, 0
        .byte 0, 0x89, 0, 0
        .quad 0
descriptor_table:
        .word descriptor_table - descriptors - 1
        .long descriptors

        .balign 16
task:                            /* Its bitmap lets user mode at the ports; PVM ignores IOPL. */
        .skip TASK_BYTES - 2
        .word TASK_BYTES
        .skip PORT_BYTES
        .byte 0xff

        .balign 16
        .skip 4096
stack_end:
