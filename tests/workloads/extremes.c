// Goes past the probes' limits. Usage: extremes deep|chain|threads
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#define KEEP __attribute__((noipa, used))

static volatile long sink;

KEEP void leaf(void) { sink++; }
KEEP void descend(long depth) {
    if (depth > 1) descend(depth - 1);
    sink++;
}

long pong(long remaining);
KEEP long ping(long remaining) { return remaining ? pong(remaining - 1) : 7; }
KEEP long pong(long remaining) {
    leaf();
    return ping(remaining - 1);
}

KEEP void *thread_main(void *unused) {
    sink++;
    return unused;
}

int main(int argc, char **argv) {
    if (argc != 2) return 2;
    if (!strcmp(argv[1], "deep")) descend(300000);
    if (!strcmp(argv[1], "chain")) ping(2000000);
    for (int i = 0; !strcmp(argv[1], "threads") && i < 40000; i++) {
        pthread_t thread;
        if (pthread_create(&thread, NULL, thread_main, NULL) || pthread_join(thread, NULL)) return 3;
    }
    leaf();
    printf("%ld\n", sink);
}
