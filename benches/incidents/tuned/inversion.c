// Requests and a low-priority thread share settings under a mutex. A real-time encoder shares that thread's CPU.
// True cause: priority inversion. The encoder preempts the mutex's holder, and the request waits for all of its work.
// says: refresh_settings
// says: encoder
#include "service.h"
#include <semaphore.h>

static pthread_mutex_t settings = PTHREAD_MUTEX_INITIALIZER;
static volatile int done;
static sem_t frames;
static cpu_set_t allowed;

API int encode_frame(void) { return compute(3000), 1; }

API void *encoder(void *unused) {
    call_me("encoder");
    pin(&allowed, 1);
    must(sched_setscheduler(0, SCHED_FIFO, &(struct sched_param){1}) == 0);
    while (sem_wait(&frames), !done)
        for (int i = 0; i < 25; i++) encode_frame();
    return unused;
}

API int refresh_settings(int n) {
    pthread_mutex_lock(&settings);
    if (n % 100 == 99) sem_post(&frames);
    compute(20);
    return pthread_mutex_unlock(&settings) + 1;
}

API void *watcher(void *unused) {
    call_me("watcher");
    pin(&allowed, 1);
    for (int n = 0; !done; n++, usleep(5000)) refresh_settings(n);
    return unused;
}

API int current_gain(int n) {
    pthread_mutex_lock(&settings);
    return pthread_mutex_unlock(&settings) + n;
}

API int handle_request(int n) {
    compute(20);
    return current_gain(n) + 1;
}

int main(void) {
    pthread_t threads[2];
    sem_init(&frames, 0, 0);
    sched_getaffinity(0, sizeof allowed, &allowed);
    pthread_create(&threads[0], NULL, encoder, NULL);
    pthread_create(&threads[1], NULL, watcher, NULL);
    pin(&allowed, 0);
    for (int n = 0; n < 4500; n++, usleep(300)) TIMED(handle_request(n));
    done = 1;
    sem_post(&frames);
    for (int i = 0; i < 2; i++) pthread_join(threads[i], NULL);
    report();
}
