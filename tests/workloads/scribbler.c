// A child fills the memory that it shares with its tracer with seeded junk, again and again, while
// its parent computes on two threads. Prints how many results were wrong.
#include <pthread.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>
#define KEEP __attribute__((noipa, used))

static atomic_int wrong, done;

KEEP long sum_to(long n) {
    long below = n ? sum_to(n - 1) : 0;
    __asm__ volatile("" : "+r"(below));
    return below + n;
}
KEEP long forward(long n) { return sum_to(n); }

KEEP void *compute(void *unused) {
    while (!done) wrong += forward(300) != 300 * 301 / 2;
    return unused;
}

static int scribble(uint64_t state) {
    uint64_t *start = NULL, *end = NULL;
    char line[512];
    for (FILE *maps = fopen("/proc/self/maps", "r"); fgets(line, sizeof line, maps);)
        if (strstr(line, "memfd:slowcall") && strstr(line, " rw-s ")) {
            uint64_t *first;
            sscanf(line, "%p-%p", (void **)&first, (void **)&end);
            if (!start) start = first;
        }
    if (!start) return 1;
    // Random words, small numbers that look like offsets and ids, all ones, and zeroes.
    static const uint64_t masks[] = {-1, 0x0000ffff00ffffe0, 0x0000000f0000000f, 0};
    for (int pass = 0; pass < 5; pass++)
        for (volatile uint64_t *word = start; word < end; word++) {
            state = state * 6364136223846793005u + 1442695040888963407u;
            *word = pass == 2 ? -1ul : (state ^ state >> 29) & masks[pass < 2 ? pass : pass - 1];
        }
    for (int i = 0; i < 100000; i++) {
        state = state * 6364136223846793005u + 1;
        start[state >> 48] = state >> i % 64;
    }
    return 0;
}

int main(int argc, char **argv) {
    pthread_t threads[2];
    for (int i = 0; i < 2; i++) pthread_create(&threads[i], NULL, compute, NULL);
    if (fork() == 0) _exit(scribble(argc > 1 ? atol(argv[1]) : 1));
    int status;
    wait(&status);
    usleep(200000);
    done = 1;
    for (int i = 0; i < 2; i++) pthread_join(threads[i], NULL);
    printf("wrong %d child %d\n", wrong, status);
}
