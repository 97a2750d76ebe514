// Updates take a table's write lock, and three query threads take its read lock for 2 ms at a time. Queries come in rushes.
// True cause: glibc's rwlock prefers readers, so in a rush their short holds overlap without a gap and the writer starves.
// says: apply_update
// says: reader|starv|rdlock|read.lock|holders|query-([abc]).*query-(?!\1)
#include "service.h"

static pthread_rwlock_t table = PTHREAD_RWLOCK_INITIALIZER;
static volatile int done;
static uint64_t start;

API int stream_rows(int n) { return usleep(1700 + n % 7 * 100) + 1; }

API int run_query(int n) {
    pthread_rwlock_rdlock(&table);
    stream_rows(n);
    return pthread_rwlock_unlock(&table) + 1;
}

API void *query_thread(void *name) {
    call_me(name);
    for (int n = ((char *)name)[6]; !done; n++) {
        run_query(n);
        if ((now() - start) / MS % 700 < 500) usleep(20000);
    }
    return NULL;
}

API int apply_update(int n) {
    pthread_rwlock_wrlock(&table);
    compute(10);
    return pthread_rwlock_unlock(&table) + n;
}

API int handle_request(int n) {
    compute(10);
    return apply_update(n) + 1;
}

int main(void) {
    char *names[] = {"query-a", "query-b", "query-c"};
    pthread_t threads[3];
    start = now();
    for (int i = 0; i < 3; i++) pthread_create(&threads[i], NULL, query_thread, names[i]);
    for (int n = 0; now() - start < 2300 * MS; n++, usleep(300)) TIMED(handle_request(n));
    done = 1;
    for (int i = 0; i < 3; i++) pthread_join(threads[i], NULL);
    report();
}
