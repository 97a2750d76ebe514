// Functions that begin or end with instructions that can fault, with no padding behind them, so that their probes
// have to lie later or earlier. What they have pushed meanwhile must survive.
// calls: late_entry 100
// calls: early_exit 100
// calls: two_ways 100
// calls: through_memory 100
// calls: through_register 100
// calls: by_memory 100
// calls: by_register 100
// parent: late_entry main
// parent: early_exit main
// parent: two_ways main
// parent: by_memory main
// parent: by_register through_register
#include <stdio.h>
#define KEEP __attribute__((noinline, used))

KEEP long by_memory(long n) { return n * 5 + 1; }
KEEP long by_register(long n) { return n * 9 + 1; }

long late_entry(long *from), early_exit(long *to, long n), two_ways(long *to, long n);
long through_memory(long n, long (**to)(long)), through_register(long n, long (**to)(long));
__asm__(".pushsection .text\n"
        ".globl late_entry, early_exit, two_ways, through_memory, through_register\n"
        ".rept 48; movq (%rdi), %rax; .endr; ret\n"
        ".type late_entry, @function; late_entry: .cfi_startproc\n"
        "    push %rbx; .cfi_adjust_cfa_offset 8\n"
        "    mov (%rdi), %rbx\n"
        "    lea 1000(%rbx), %rax\n"
        "    pop %rbx; .cfi_adjust_cfa_offset -8\n"
        "    ret\n"
        ".cfi_endproc; .size late_entry, . - late_entry\n"
        ".type early_exit, @function; early_exit: .cfi_startproc\n"
        "    push %rbx; .cfi_adjust_cfa_offset 8\n"
        "    lea 1000(%rsi), %rbx\n"
        "    .rept 2; mov %rbx, (%rdi); .endr\n"
        "    lea 1000(%rsi), %rax\n"
        "    mov %rbx, (%rdi)\n"
        "    pop %rbx; .cfi_adjust_cfa_offset -8\n"
        "    mov %rax, (%rdi)\n"
        "    ret\n"
        ".cfi_endproc; .size early_exit, . - early_exit\n"
        ".type two_ways, @function; two_ways: .cfi_startproc\n"
        "    lea 1000(%rsi), %rax\n"
        "    test $1, %esi\n"
        "    jnz 1f\n"
        "    mov %rsi, (%rdi)\n"
        "    add $1000, %rax\n"
        "    1:  mov %rax, (%rdi)\n"
        "    ret\n"
        ".cfi_endproc; .size two_ways, . - two_ways\n"
        ".type through_memory, @function; through_memory: .cfi_startproc\n"
        "    add $1000, %rdi\n"
        "    jmp *(%rsi)\n"
        ".cfi_endproc; .size through_memory, . - through_memory\n"
        ".type through_register, @function; through_register: .cfi_startproc\n"
        "    mov (%rsi), %r11\n"
        "    add $1000, %rdi\n"
        "    jmp *%r11\n"
        ".cfi_endproc; .size through_register, . - through_register\n"
        ".rept 48; movq (%rdi), %rax; .endr; ret\n"
        ".p2align 4; .popsection");

int main(void) {
    long (*table[])(long) = {by_memory, by_register};
    int wrong = 0;
    for (long n = 0, cell = 0; n < 100; n++) {
        wrong += late_entry(&n) != n + 1000;
        wrong += early_exit(&cell, n) != n + 1000 || cell != n + 1000;
        wrong += two_ways(&cell, n) != n + (n % 2 ? 1000 : 2000);
        wrong += through_memory(n, &table[0]) != (n + 1000) * 5 + 1;
        wrong += through_register(n, &table[1]) != (n + 1000) * 9 + 1;
    }
    printf("wrong %d\n", wrong);
    return wrong != 0;
}
