// Waits for a mutex under 1,000 open calls. Its holder prints "ready", and lets go at the end of its input.
#include <pthread.h>
#include <stdio.h>

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;

__attribute__((noinline, used)) void descend(int depth) {
    if (depth) descend(depth - 1);
    else pthread_mutex_lock(&mutex);
    __asm__ volatile("");
}

static void *waiter(void *unused) {
    descend(1000);
    return unused;
}

int main(void) {
    pthread_t thread;
    pthread_mutex_lock(&mutex);
    pthread_create(&thread, NULL, waiter, NULL);
    puts("ready");
    fflush(stdout);
    while (getchar() != EOF) {}
    pthread_mutex_unlock(&mutex);
    pthread_join(thread, NULL);
}
