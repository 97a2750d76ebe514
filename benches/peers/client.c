// Sends Redis one SET after another, and prints the percentiles of the times that a user would feel, as JSON.
// Usage: client PORT REQUESTS
#include <arpa/inet.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <time.h>

static long now_ns(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000 + time.tv_nsec;
}

static int by_length(const void *one, const void *other) {
    long difference = *(const long *)one - *(const long *)other;
    return (difference > 0) - (difference < 0);
}

int main(int argc, char **argv) {
    long count = argc == 3 ? atol(argv[2]) : 0, *times = count > 0 ? calloc(count, sizeof *times) : NULL;
    if (!times) return fputs("usage: client PORT REQUESTS\n", stderr), 2;
    struct sockaddr_in redis = {.sin_family = AF_INET, .sin_port = htons(atoi(argv[1]))};
    redis.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    int connection = socket(AF_INET, SOCK_STREAM, 0);
    if (connect(connection, (struct sockaddr *)&redis, sizeof redis)) return perror("connect"), 1;
    for (long nth = 0; nth < count; nth++) {
        char request[48], reply[16];
        int length = sprintf(request, "SET key%ld %ld\r\n", nth % 5000, nth);
        long began = now_ns();
        if (send(connection, request, length, 0) != length || recv(connection, reply, sizeof reply, 0) < 1)
            return perror("SET"), 1;
        times[nth] = now_ns() - began;
    }
    qsort(times, count, sizeof *times, by_length);
    printf("{\"p50_us\": %f, \"p99_us\": %f, \"p999_us\": %f}\n", times[count / 2] / 1e3,
           times[count * 99 / 100] / 1e3, times[count * 999 / 1000] / 1e3);
}
