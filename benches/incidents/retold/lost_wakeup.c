// Each request waits for a flusher to confirm its write, with a timeout for safety.
// True cause: the flusher once forgets to signal, so the wait runs to its timeout.
// says: await_flush
// says: timedwait|timed out|timer
#include "service.h"
#include <semaphore.h>

static sem_t writes, flushed;

API void *flusher(void *unused) {
    for (int n = 0; !sem_wait(&writes); n++)
        if (compute(30), n != 1400) sem_post(&flushed);
    return unused;
}

API int await_flush(int n) {
    struct timespec limit;
    clock_gettime(CLOCK_REALTIME, &limit);
    limit.tv_sec++;
    return sem_post(&writes) + sem_timedwait(&flushed, &limit) + n;
}

API int handle_request(int n) {
    compute(20);
    return await_flush(n) + 1;
}

int main(void) {
    sem_init(&writes, 0, 0), sem_init(&flushed, 0, 0);
    pthread_t thread;
    pthread_create(&thread, NULL, flusher, NULL);
    for (int n = 0; n < 3000; n++, usleep(300)) TIMED(handle_request(n));
    report();
}
