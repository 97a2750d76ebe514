// Checks its own code as the FIPS module of BoringSSL does, with the symbol prefix that AWS-LC can be built with.
// Build it with -fno-toplevel-reorder. It prints a hash of the code between the two symbols.
#include <stdio.h>
#define KEEP __attribute__((noinline, used))
#define HIDDEN __attribute__((visibility("hidden")))

static volatile long sink;
extern HIDDEN const unsigned char aws_lc_BORINGSSL_bcm_text_start[], aws_lc_BORINGSSL_bcm_text_end[];

KEEP void outside(void) { for (int i = 0; i < 10; i++) sink = sink + i; }

__asm__(".text; .p2align 4; .globl aws_lc_BORINGSSL_bcm_text_start; aws_lc_BORINGSSL_bcm_text_start:");

KEEP void first_inside(void) { for (int i = 0; i < 10; i++) sink = sink - i; }

KEEP unsigned hash(const unsigned char *start, const unsigned char *end) {
    unsigned sum = 0;
    while (start < end) sum = sum * 31 + *start++;
    return sum;
}

KEEP void integrity_test(void) {
    printf("%s: %x\n", "FIPS integrity test", hash(aws_lc_BORINGSSL_bcm_text_start, aws_lc_BORINGSSL_bcm_text_end));
}

KEEP void last_inside(void) { for (int i = 0; i < 10; i++) sink = sink ^ i; }

__asm__(".text; .globl aws_lc_BORINGSSL_bcm_text_end; aws_lc_BORINGSSL_bcm_text_end:");

int main(void) {
    outside(), first_inside(), last_inside(), integrity_test();
}
