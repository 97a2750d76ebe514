// Three threads log under one mutex. A fourth rotates the log.
// True cause: the rotation compresses the old file while it holds the mutex.
// says: append_line
// says: compress_old_log
#include "service.h"

static pthread_mutex_t log_mutex = PTHREAD_MUTEX_INITIALIZER;

API int compress_old_log(void) { return compute(70000), 1; }
API int append_line(int n) { return pthread_mutex_lock(&log_mutex) + pthread_mutex_unlock(&log_mutex) + n; }

API int handle_request(int n) {
    compute(20);
    return append_line(n) + 1;
}

API void *rotator(void *unused) {
    usleep(500000);
    pthread_mutex_lock(&log_mutex);
    compress_old_log();
    pthread_mutex_unlock(&log_mutex);
    return unused;
}

API void *peer(void *unused) {
    for (int n = 0;; n++, usleep(900)) TIMED(handle_request(n));
    return unused;
}

int main(void) {
    pthread_t thread;
    pthread_create(&thread, NULL, rotator, NULL);
    pthread_create(&thread, NULL, peer, NULL);
    pthread_create(&thread, NULL, peer, NULL);
    for (int n = 0; n < 3000; n++, usleep(300)) TIMED(handle_request(n));
    report();
}
