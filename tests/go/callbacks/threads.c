#include <pthread.h>

long callback(long);

static void *run(void *unused) {
    long sum = (long)unused;
    for (int i = 0; i < 100; i++) sum += callback(99);
    return (void *)sum;
}

long run_all(void) {
    pthread_t threads[3];
    for (int i = 0; i < 3; i++) pthread_create(&threads[i], 0, run, 0);
    long sum = (long)run(0);
    for (int i = 0; i < 3; i++) {
        void *result;
        pthread_join(threads[i], &result);
        sum += (long)result;
    }
    return sum;
}
