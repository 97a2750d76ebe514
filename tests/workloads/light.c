// Calls tiny functions very often, on threads that move between CPUs and in a forked child, with a few long calls among
// them. It prints the time of the longest call of `step` in microseconds, by its own clock.
//
//     light long     a call that spins, one that sleeps in a callee, and one that ends in a tail call
//     light mixed    every 16th call takes 20 µs
//     light serve    says "ready", and calls until its input closes; each line has one call spin and gets "done"
#define _GNU_SOURCE
#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>
#define KEEP __attribute__((noipa, used))
#define INLINE static inline __attribute__((always_inline))

enum { CALLS = 1000000, THREADS = 4, LONG_US = 300000 };
static volatile long sink;

INLINE long now_us(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec * 1000000 + t.tv_nsec / 1000;
}

INLINE void spin(long us) {
    for (long end = us ? now_us() + us : 0; end && now_us() <= end;) {}
}

KEEP void step(long us) {
    spin(us);
    sink++;
}
KEEP void inner(long us) {
    if (us) usleep(us);
    sink++;
}
KEEP void outer(long us) {
    inner(us);
    sink++;
}
KEEP void leaf(void) { sink++; }
KEEP void forward(long us) {
    spin(us);
    leaf();
}

static void *wander(void *unused) {
    cpu_set_t allowed, one;
    sched_getaffinity(0, sizeof allowed, &allowed);
    for (int n = 0; n < CALLS; n++) {
        if (n % 5000 == 0 && CPU_ISSET(n / 5000 % 4, &allowed)) {
            CPU_ZERO(&one);
            CPU_SET(n / 5000 % 4, &one);
            sched_setaffinity(0, sizeof one, &one);
        }
        step(0);
    }
    return unused;
}

INLINE long timed_step(long us) {
    long start = now_us();
    step(us);
    return now_us() - start;
}

static long long_calls(void) {
    pthread_t threads[THREADS];
    for (int n = 0; n < THREADS; n++) pthread_create(&threads[n], NULL, wander, NULL);
    if (!fork()) {
        wander(NULL);
        for (int n = 0; n < 1000; n++) outer(n == 777 ? LONG_US : 0);
        _exit(0);
    }
    for (int n = 0; n < THREADS; n++) pthread_join(threads[n], NULL);
    wait(NULL);
    for (int n = 0; n < 1000; n++) forward(n == 777 ? LONG_US : 0);
    step(0);
    return timed_step(3 * LONG_US);
}

static long serve(void) {
    long longest = 0;
    puts("ready");
    for (char byte; !fflush(stdout);) {
        long start = now_us();
        for (int n = 0; n < 2000; n++) {
            step(0);
            for (int work = 0; work < 200; work++) __asm__ volatile("");
        }
        if (poll(&(struct pollfd){0, POLLIN, 0}, 1, 0)) {
            if (read(0, &byte, 1) != 1) break;
            step(LONG_US);
            puts("done");
        }
        if (now_us() - start > longest) longest = now_us() - start;
    }
    return longest;
}

int main(int argc, char **argv) {
    const char *mode = argc > 1 ? argv[1] : "";
    if (!strcmp(mode, "mixed"))
        for (int n = 0; n < 256000; n++) step(n % 16 ? 0 : 20);
    else
        printf("%ld\n", strcmp(mode, "serve") ? long_calls() : serve());
}
