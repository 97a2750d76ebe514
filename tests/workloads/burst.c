// Works quietly for four seconds, and then calls a tiny function 20 million times, as a garbage collector might.
// Prints how many milliseconds that burst took.
#include <stdio.h>
#include <time.h>
#include <unistd.h>

static double now_ms(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1e3 + time.tv_nsec / 1e6;
}

static inline __attribute__((always_inline)) unsigned long mix(unsigned long value, int rounds) {
    while (rounds--) value = value * 3 + (value >> 7);
    return value;
}

__attribute__((noinline)) unsigned long visit(unsigned long value) { return mix(value, 12); }

int main(void) {
    volatile unsigned long value = 1;
    for (double began = now_ms(); now_ms() - began < 4000; usleep(200)) value = mix(value, 20000);
    double began = now_ms();
    for (int call = 0; call < 20000000; call++) value = visit(value);
    printf("%f\n", now_ms() - began);
}
