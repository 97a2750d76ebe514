// Counters lie under a spin lock. A statistics thread reads them, and publishes them.
// True cause: it waits for its collector while it holds the lock, and the request spins.
// says: count_hit
// says: publish_counters
#include "service.h"

static pthread_spinlock_t counters;

API int publish_counters(void) { return usleep(80000) + 1; }
API int count_hit(int n) { return pthread_spin_lock(&counters) + pthread_spin_unlock(&counters) + n; }

API void *statistics(void *unused) {
    usleep(500000);
    pthread_spin_lock(&counters);
    publish_counters();
    pthread_spin_unlock(&counters);
    usleep(100000);
    return unused;
}

API int handle_request(int n) {
    compute(20);
    return count_hit(n) + 1;
}

int main(void) {
    pthread_spin_init(&counters, 0);
    pthread_t thread;
    pthread_create(&thread, NULL, statistics, NULL);
    for (int n = 0; n < 3000; n++, usleep(300)) TIMED(handle_request(n));
    report();
}
