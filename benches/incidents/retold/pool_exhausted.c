// Requests borrow a connection from a pool of two. Reports borrow from it too.
// True cause: two reports have both connections for 100 ms.
// says: borrow_connection
// says: run_report
#include "service.h"
#include <semaphore.h>

static sem_t pool;

API int borrow_connection(int n) { return sem_wait(&pool) + n; }
API int run_report(void) { return usleep(100000) + 1; }

API void *reporter(void *unused) {
    usleep(500000);
    borrow_connection(0), run_report(), sem_post(&pool);
    pause();
    return unused;
}

API int handle_request(int n) {
    compute(20);
    borrow_connection(n);
    return sem_post(&pool) + 1;
}

int main(void) {
    sem_init(&pool, 0, 2);
    pthread_t thread;
    pthread_create(&thread, NULL, reporter, NULL);
    pthread_create(&thread, NULL, reporter, NULL);
    for (int n = 0; n < 3000; n++, usleep(300)) TIMED(handle_request(n));
    report();
}
