// A function that ends with a call and a one-byte return, with the next function right behind it and
// no padding in reach, so that there is no room for a jump at its exit.
// calls: call_last 100
// calls: jump_first 100
// calls: counted 200
// calls: afterwards 100
// parent: counted call_last
// parent: call_last jump_first
// parent: afterwards main
#include <stdio.h>
#define KEEP __attribute__((noinline, used))

static volatile int done;

KEEP void counted(void) { done++; }
KEEP void afterwards(void) { done++; }

void jump_first(void);
__asm__(".pushsection .text\n"
        ".p2align 4; .globl jump_first; .type jump_first, @function\n"
        "jump_first: .cfi_startproc\n"
        "    .rept 64; inc %rax; .endr\n"
        "    jmp call_last\n"
        ".cfi_endproc; .size jump_first, . - jump_first\n"
        ".type call_last, @function\n"
        "call_last: .cfi_startproc\n"
        "    call counted\n"
        "    call counted\n"
        "    ret\n"
        ".cfi_endproc; .size call_last, . - call_last\n"
        ".type neighbour, @function\n"
        "neighbour: .cfi_startproc\n"
        "    .rept 64; inc %rax; .endr\n"
        "    ret\n"
        ".cfi_endproc; .size neighbour, . - neighbour\n"
        ".p2align 4; .popsection");

int main(void) {
    for (int i = 0; i < 100; i++) {
        jump_first();
        afterwards();
    }
    printf("done %d\n", done);
}
