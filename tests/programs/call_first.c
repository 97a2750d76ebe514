// Functions that call within their first five bytes, so that the call itself has to move. The callee
// must still see its original return address.
// calls: direct_first 100
// calls: register_first 100
// calls: stack_first 100
// calls: caller_address 300
// may-skip: register_first
// parent: stack_first main
#include <stdio.h>
#define KEEP __attribute__((noinline, used))

KEEP char *caller_address(void) { return __builtin_return_address(0); }

char *direct_first(void), *register_first(void *), *stack_first(void *);
__asm__(".pushsection .text\n"
        ".p2align 4; .globl direct_first; .type direct_first, @function\n"
        "direct_first: .cfi_startproc\n"
        "    push %rax; .cfi_adjust_cfa_offset 8\n"
        "    call caller_address\n"
        "    pop %rcx; .cfi_adjust_cfa_offset -8\n"
        "    ret\n"
        ".cfi_endproc; .size direct_first, . - direct_first\n"
        ".p2align 4; .globl register_first; .type register_first, @function\n"
        "register_first: .cfi_startproc\n"
        "    push %rax; .cfi_adjust_cfa_offset 8\n"
        "    call *%rdi\n"
        "    pop %rcx; .cfi_adjust_cfa_offset -8\n"
        "    ret\n"
        ".cfi_endproc; .size register_first, . - register_first\n"
        ".skip 160, 0x90\n"
        ".p2align 4; .globl stack_first; .type stack_first, @function\n"
        "stack_first: .cfi_startproc\n"
        "    push %rdi; .cfi_adjust_cfa_offset 8\n"
        "    ds call *(%rsp)\n"
        "    pop %rcx; .cfi_adjust_cfa_offset -8\n"
        "    ret\n"
        ".cfi_endproc; .size stack_first, . - stack_first\n"
        ".p2align 4; .popsection");

int main(void) {
    int wrong = 0;
    for (int i = 0; i < 100; i++) {
        wrong += direct_first() != (char *)direct_first + 6;
        wrong += register_first(caller_address) != (char *)register_first + 3;
        wrong += stack_first(caller_address) != (char *)stack_first + 5;
    }
    printf("wrong %d\n", wrong);
    return wrong != 0;
}
