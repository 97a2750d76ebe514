// A service whose slow calls are made to order. It prints "ready", obeys a word and a number on each
// line of input, and prints "done". Meanwhile each of the threads that its argument asks for calls a
// function of its own, `left` or `right`, as fast as it can.
//
//   slow N    one `request` of N ms, between quick ones     hang 0   one `request` that waits for a line
//   crash 0   one `request` that faults                     fork N   a child that exits, or raises signal N
//   storm N   N requests of 100 us of work; prints the nanoseconds that they took
//   naps N    N short sleeps
#define _GNU_SOURCE
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>
#define KEEP __attribute__((noipa, used))
#define NO_TAIL_CALL() __asm__ volatile("")

static inline __attribute__((always_inline)) long now(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec * 1000000000L + t.tv_nsec;
}

KEEP void compute(long microseconds) {
    for (long end = now() + 1000 * microseconds; now() < end;) {}
}
KEEP void churn(long steps) {
    for (long i = 0, x = 3; i < steps; i++) __asm__ volatile("imul %0, %0\nimul %0, %0" : "+r"(x));
}
KEEP void doze(long milliseconds) { usleep(1000 * milliseconds); NO_TAIL_CALL(); }
KEEP void await_line(long unused) { while (getchar() != '\n' && !unused) {} }
KEEP void fault(long address) { compute(100); *(volatile int *)address = 1; }
KEEP void request(void (*work)(long), long argument) { work(argument); NO_TAIL_CALL(); }
KEEP void never_called(void) { puts("never"); }

KEEP long left(long n) { return n + 1; }
KEEP long right(long n) { return n + 2; }
KEEP void *spin(void *is_left) {
    pthread_setname_np(pthread_self(), is_left ? "left" : "right");
    for (long n = 0;;) n = is_left ? left(n) : right(n);
    return NULL;
}

int main(int argc, char **argv) {
    prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY, 0, 0, 0);
    pthread_t thread;
    for (long i = 0; argc > 1 && i < atol(argv[1]); i++) pthread_create(&thread, NULL, spin, (void *)(i % 2));
    dprintf(STDOUT_FILENO, "ready\n");
    char line[64], word[64];
    for (long number; fgets(line, sizeof line, stdin) && sscanf(line, "%63s %ld", word, &number) == 2;) {
        for (int i = 0; i < 30; i++) request(compute, 20);
        if (!strcmp(word, "slow")) request(doze, number);
        if (!strcmp(word, "hang")) request(await_line, 0);
        if (!strcmp(word, "crash")) request(fault, 0);
        if (!strcmp(word, "fork") && (fork() || (request(compute, 20), raise(number), exit(3), 0))) wait(NULL);
        for (long i = 0; !strcmp(word, "naps") && i < number; i++) usleep(20);
        if (!strcmp(word, "storm")) {
            long began = now();
            for (long i = 0; i < number; i++) request(churn, 60000);
            dprintf(STDOUT_FILENO, "%ld\n", now() - began);
        }
        dprintf(STDOUT_FILENO, "done\n");
    }
}
