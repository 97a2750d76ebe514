// Hand-written functions that take and return values in the flags, across a call, a return and a
// tail call.
// calls: pass_flags 64
// calls: relay_flags 64
// parent: pass_flags relay_flags
#include <stdio.h>

enum { CF = 1, PF = 4, AF = 16, ZF = 64, SF = 128, OF = 2048 };

long through(long flags);
__asm__(".pushsection .text\n"
        ".p2align 4; .type pass_flags, @function\n"
        "pass_flags: .cfi_startproc\n"
        "    lea 1(%rdi), %rax\n"
        "    lea 1(%rax), %rax\n"
        "    ret\n"
        ".cfi_endproc; .size pass_flags, . - pass_flags\n"
        ".p2align 4; .type relay_flags, @function\n"
        "relay_flags: .cfi_startproc\n"
        "    mov $1, %eax\n"
        "    jmp pass_flags\n"
        ".cfi_endproc; .size relay_flags, . - relay_flags\n"
        ".p2align 4; .globl through; .type through, @function\n"
        "through: .cfi_startproc\n"
        "    push %rdi; .cfi_adjust_cfa_offset 8\n"
        "    popf; .cfi_adjust_cfa_offset -8\n"
        "    call relay_flags\n"
        "    pushf; .cfi_adjust_cfa_offset 8\n"
        "    pop %rax; .cfi_adjust_cfa_offset -8\n"
        "    ret\n"
        ".cfi_endproc; .size through, . - through\n"
        ".p2align 4; .popsection");

int main(void) {
    static const long each[] = {CF, PF, AF, ZF, SF, OF};
    int wrong = 0;
    for (int set = 0; set < 64; set++) {
        long flags = 0;
        for (int i = 0; i < 6; i++) flags |= set >> i & 1 ? each[i] : 0;
        wrong += (through(flags) & (CF | PF | AF | ZF | SF | OF)) != flags;
    }
    printf("wrong %d\n", wrong);
    return wrong != 0;
}
