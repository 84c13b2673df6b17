# In place of a BIOS: goes from reset to 64-bit mode, and on to the program that Bochs has loaded at 1 MiB.
        .code16
        .set TABLES, 0x1000
start:  movl $TABLES + 0x1003, TABLES           # the first GiB is one writable page, at its own address
        movl $0x83, TABLES + 0x1000
        mov $TABLES, %eax
        mov %eax, %cr3
        mov $0x40620, %eax                      # PAE, SSE and XSAVE
        mov %eax, %cr4
        mov $0xc0000080, %ecx                   # EFER
        rdmsr
        or $0x100, %eax                         # long mode
        wrmsr
        lgdtl %cs:segments
        lidtl %cs:no_handlers                   # so that any fault ends Bochs
        mov $0x80000033, %eax                   # paging, protection and the FPU
        mov %eax, %cr0
        mov $0x90000 - 8, %esp
        ljmpl $8, $0x100000

        .balign 8
gdt:    .quad 0, 0x00209b0000000000             # a 64-bit code segment
segments:
        .word 15
        .long 0xf0000 + gdt
no_handlers:
        .word 0
        .long 0

        .org 0xfff0                             # where a CPU starts
        ljmp $0xf000, $start
        .org 0x10000
