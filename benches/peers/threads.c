// Prints the CPU time for a call of a tiny function, when threads make the calls together. Usage: threads THREADS CALLS
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

enum { MAX_THREADS = 1000 };

static pthread_barrier_t start;
static long each, spent;

__attribute__((noinline, used)) long leaf(long x) {
    __asm__ volatile("" : "+r"(x));
    return x * 3 + (x >> 7) + 1;
}

static inline __attribute__((always_inline)) long cpu_ns(void) {
    struct timespec t;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &t);
    return t.tv_sec * 1000000000 + t.tv_nsec;
}

static void *work(void *unused) {
    pthread_barrier_wait(&start);
    long began = cpu_ns(), x = 0;
    for (long call = 0; call < each; call++) x = leaf(x);
    __atomic_add_fetch(&spent, cpu_ns() - began, __ATOMIC_RELAXED);
    return unused;
}

int main(int argc, char **argv) {
    int count = argc == 3 ? atoi(argv[1]) : 0;
    if (count < 1 || count > MAX_THREADS) return 2;
    each = atol(argv[2]) / count;
    pthread_t threads[MAX_THREADS];
    pthread_barrier_init(&start, NULL, count);
    for (int thread = 0; thread < count; thread++) pthread_create(&threads[thread], NULL, work, NULL);
    for (int thread = 0; thread < count; thread++) pthread_join(threads[thread], NULL);
    printf("{\"calls\": %ld, \"call_ns\": %.1f}\n", each * count, (double)spent / (each * count));
}
