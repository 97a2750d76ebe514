// Single-steps itself through calls, tail calls, a longjmp and a deep recursion, so that a signal
// handler with traced calls of its own runs between every two instructions of every probe. Prints
// how often the handler ran.
#include <signal.h>
#include <stdio.h>
#define KEEP __attribute__((noipa, used))

static void *landing[5];
static volatile long traps, sink;

KEEP void in_handler(void) { traps++; }
KEEP void on_trap(int number) {
    in_handler();
    sink += number;
}

KEEP void leaf(void) { sink++; }
KEEP void forward(void) { leaf(); }
KEEP void bail_out(void) { __builtin_longjmp(landing, 1); }
KEEP void doomed(void) {
    bail_out();
    sink++;
}
KEEP void descend(int depth) {
    if (depth) descend(depth - 1);
    sink++;
}
KEEP void attempt(void) {
    if (!__builtin_setjmp(landing)) doomed();
}

KEEP void round_of_calls(void) {
    forward();
    attempt();
    descend(139);
    sink++;
}

int main(void) {
    signal(SIGTRAP, on_trap);
    __asm__ volatile("pushf; orl $0x100, (%%rsp); popf" ::: "memory", "cc");
    for (int i = 0; i < 2; i++) round_of_calls();
    __asm__ volatile("pushf; andl $~0x100, (%%rsp); popf" ::: "memory", "cc");
    printf("%ld\n", traps);
}
