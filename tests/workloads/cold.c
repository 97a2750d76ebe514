// Calls 4,096 tiny functions in turn, and walks through 2 MiB of other memory before each turn, so that every call finds
// the nearer caches cold. Prints the nanoseconds for a call in the best turn.
#include <stdio.h>
#include <time.h>

#define TIMES_8(F, n) F(n##0) F(n##1) F(n##2) F(n##3) F(n##4) F(n##5) F(n##6) F(n##7)
#define TIMES_64(F, n) TIMES_8(F, n##0) TIMES_8(F, n##1) TIMES_8(F, n##2) TIMES_8(F, n##3) \
    TIMES_8(F, n##4) TIMES_8(F, n##5) TIMES_8(F, n##6) TIMES_8(F, n##7)
#define TIMES_512(F, n) TIMES_64(F, n##0) TIMES_64(F, n##1) TIMES_64(F, n##2) TIMES_64(F, n##3) \
    TIMES_64(F, n##4) TIMES_64(F, n##5) TIMES_64(F, n##6) TIMES_64(F, n##7)
#define ALL(F) TIMES_512(F, 00) TIMES_512(F, 01) TIMES_512(F, 02) TIMES_512(F, 03) \
    TIMES_512(F, 04) TIMES_512(F, 05) TIMES_512(F, 06) TIMES_512(F, 07)
#define DEFINE(n) __attribute__((noipa)) long step_##n(long x) { return x * 3 + (x >> 7) + n; }
#define CALL(n) x = step_##n(x);

ALL(DEFINE)
static volatile char other[2 << 20];

int main(void) {
    double best = 1e9;
    for (long turn = 0, x = 0; turn < 1000; turn++) {
        for (unsigned at = 0; at < sizeof other; at += 64) other[at] = x;
        struct timespec began, ended;
        clock_gettime(CLOCK_MONOTONIC, &began);
        ALL(CALL)
        clock_gettime(CLOCK_MONOTONIC, &ended);
        double each = ((ended.tv_sec - began.tv_sec) * 1e9 + (ended.tv_nsec - began.tv_nsec)) / 4096;
        if (each < best) best = each;
    }
    printf("%.2f\n", best);
}
