// Single-steps itself through two coroutines, so that a signal handler with traced calls of its own runs between
// every two instructions of the probes that park and resume their frames. Prints how often the handler ran.
#include <signal.h>
#include <stdio.h>
#include <ucontext.h>
#define KEEP __attribute__((noipa, used))

static ucontext_t home, tasks[2];
static char stacks[2][128 << 10];
static volatile long traps, sink, current;

KEEP void in_handler(void) { traps++; }
KEEP void on_trap(int number) {
    in_handler();
    sink += number;
}

KEEP void leaf(void) { sink++; }
KEEP void suspend(void) {
    swapcontext(&tasks[current], &home);
    sink++;
}
KEEP void step(void) {
    suspend();
    leaf();
    swapcontext(&tasks[current], &home);
    leaf();
    sink++;
}
KEEP void body(void) {
    step();
    step();
    sink++;
}
KEEP void resume(void) {
    swapcontext(&home, &tasks[current]);
    sink++;
}

int main(void) {
    for (int task = 0; task < 2; task++) {
        getcontext(&tasks[task]);
        tasks[task].uc_stack = (stack_t){.ss_sp = stacks[task], .ss_size = sizeof stacks[task]};
        tasks[task].uc_link = &home;
        makecontext(&tasks[task], body, 0);
    }
    signal(SIGTRAP, on_trap);
    __asm__ volatile("pushf; orl $0x100, (%%rsp); popf" ::: "memory", "cc");
    for (int turn = 0; turn < 10; turn++) {
        current = turn % 2;
        resume();
    }
    __asm__ volatile("pushf; andl $~0x100, (%%rsp); popf" ::: "memory", "cc");
    printf("%ld\n", traps);
}
