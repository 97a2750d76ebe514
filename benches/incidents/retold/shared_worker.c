// Requests hand a small job to a worker, which also gets the nightly export.
// True cause: the request's job waits in the queue behind the export.
// says: await_result
// says: export_rows
#include "service.h"
#include <semaphore.h>

static sem_t jobs, results;
static volatile int has_export;

API int export_rows(void) { return compute(90000), 1; }
API int sign_token(void) { return compute(15), 1; }

API void *worker(void *unused) {
    for (call_me("worker"); !sem_wait(&jobs); sem_post(&results)) {
        if (has_export) has_export = !export_rows();
        sign_token();
    }
    return unused;
}

API int await_result(int n) {
    has_export = n == 1700;
    return sem_post(&jobs) + sem_wait(&results) + 1;
}

API int handle_request(int n) {
    compute(20);
    return await_result(n) + 1;
}

int main(void) {
    sem_init(&jobs, 0, 0), sem_init(&results, 0, 0);
    pthread_t thread;
    pthread_create(&thread, NULL, worker, NULL);
    for (int n = 0; n < 3000; n++, usleep(300)) TIMED(handle_request(n));
    report();
}
