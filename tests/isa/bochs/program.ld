/* One image at 1 MiB, which begins with start(). */
ENTRY(start)
SECTIONS {
  . = 0x100000;
  .image : { *(.start) *(.text* .rodata* .data* .got* .bss* COMMON) }
  /DISCARD/ : { *(*) }
}
