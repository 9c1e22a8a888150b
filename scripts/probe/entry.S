/* Takes the CPU from the PVH entry state to 64-bit user mode, and calls probe_main.
 *
 * User mode, because hosts without hardware virtualisation (PVM) run only that at full speed.
 * The probe returns to kernel mode only in `halt`, which is the one place where interrupts are on. */

#define TABLE        0x07        /* present, writable, user */
#define LARGE_PAGE   0xe7        /* and accessed, dirty, 2 MiB: the CPU never writes the tables */
#define DEVICE_PAGE  0xfb        /* a large page that is uncached, and for kernel mode only */
#define GIBS         16          /* guest RAM that is mapped */
#define LOW_GIBS     3           /* RAM past this much sits above the hole at 3 to 4 GiB */
#define KERNEL_CODE  (1 << 3)
#define KERNEL_DATA  (2 << 3)
#define USER_CODE    (3 << 3 | 3)
#define USER_DATA    (4 << 3 | 3)
#define TASK         (5 << 3)
#define TASK_BYTES   104
#define PORT_BYTES   (0x400 / 8) /* permission bits up to the end of the first serial port */
#define IO_APIC      0xfec00000
#define LOCAL_APIC   0xfee00000
#define MAPPED_APIC  (GIBS << 30) /* the local APIC's virtual address, just past RAM's */
#define MASKED       (1 << 16)
#define PERIODIC     (1 << 17)
#define SERIAL_IRQ   4
#define PROTECTION   13          /* the vector of a general protection fault */
#define WAKE         0x2f        /* the vector of every interrupt */
#define FRAME_BYTES  40          /* what iretq pops */
#define USER_STACK   (stack_end - 128) /* Kernel mode's two frames fit above it. */

/* The linker cannot split an address across a descriptor, so this is done at boot. */
        .macro set_gate vector, handler
        movl $\handler, %ebx
        movw %bx, gates + \vector * 16
        movl $(0x8e00 << 16 | KERNEL_CODE), gates + \vector * 16 + 2
        shrl $16, %ebx
        movw %bx, gates + \vector * 16 + 6
        .endm

        .section .note.Xen, "a", @note
        .balign 4
        .long 4, 4, 18           /* XEN_ELFNOTE_PHYS32_ENTRY */
        .asciz "Xen"
        .long pvh_entry

        .text
        .code32
        .globl pvh_entry
pvh_entry:
        movb $0xff, %al          /* QEMU's firmware leaves the legacy PICs on. */
        outb %al, $0x21
        outb %al, $0xa1
        movl $(0x100 | WAKE), LOCAL_APIC + 0xf0 /* Enable the local APIC, and mask LINT0. */
        movl $MASKED, LOCAL_APIC + 0x350
        movl $(0x11 + SERIAL_IRQ * 2), IO_APIC  /* The serial port's edges go to CPU 0. */
        movl $0, IO_APIC + 0x10
        movl $(0x10 + SERIAL_IRQ * 2), IO_APIC
        movl $WAKE, IO_APIC + 0x10
        movw $0x3f9, %dx         /* The port interrupts when it receives a byte. */
        movb $1, %al
        outb %al, %dx

        /* Cloud Hypervisor saves the APIC before the serial port, which goes on receiving. So a snapshot
         * can hold a command without its interrupt. A timer that fires once a second finds that command. */
        movl $0xb, LOCAL_APIC + 0x3e0           /* It counts nanoseconds. */
        movl $(PERIODIC | WAKE), LOCAL_APIC + 0x320
        movl $1000000000, LOCAL_APIC + 0x380

        set_gate PROTECTION, protection_fault
        set_gate WAKE, interrupt
        movl $task, %ebx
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
        lidt gate_table
        movl $stack_end, %esp
        pushq $USER_DATA
        pushq $USER_STACK - 8
        pushq $0x3002            /* RFLAGS: interrupts off, IOPL 3. QEMU ignores a restored port bitmap. */
        pushq $USER_CODE
        pushq $probe_main
        iretq

/* Returns after an interrupt, which may have been pending since before the call. */
        .globl halt
halt:
        hlt                      /* In user mode this faults. */
        ret

protection_fault:
        cmpq $halt, 8(%rsp)
        jne crash
        sti
1:      hlt
        jmp 1b

/* Returns straight to user mode, so an interrupt that comes before the `hlt` above is not slept through. */
interrupt:
        movabsq $MAPPED_APIC, %rax
        movl $0, 0xb0(%rax)      /* end of interrupt */
        movl $stack_end - FRAME_BYTES, %esp
        incq (%rsp)
        iretq

crash:                           /* With no gates, this is a triple fault. */
        lidt no_gates
        ud2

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
        .quad apic_table + TABLE
        .balign 4096, 0
apic_table:
        .quad LOCAL_APIC + DEVICE_PAGE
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

/* The rest shares one page, which is the only one that waiting for a command writes. */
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

gate_table:
        .word (WAKE + 1) * 16 - 1
        .quad gates
no_gates:
        .word 0
        .quad 0

        .balign 16
gates:
        .skip (WAKE + 1) * 16

task:                            /* Its bitmap lets user mode at the ports; PVM ignores IOPL. */
        .long 0
        .quad stack_end          /* kernel mode's stack */
        .skip TASK_BYTES - 14
        .word TASK_BYTES
        .skip PORT_BYTES
        .byte 0xff

        .balign 4096, 0
stack_end:
