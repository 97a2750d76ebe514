// A threaded server keeps a descriptor for every fourth request.
// True cause: the kernel's table of descriptors doubles, which waits for an RCU grace period.
// says: keep_descriptor
// says: descriptors|fdtable|expand_files|rcu
#include "service.h"

API void *idler(void *unused) { return pause(), unused; }
API int keep_descriptor(int n) { return n % 4 ? 0 : dup(0) + 1; }

API int handle_request(int n) {
    compute(20);
    return keep_descriptor(n) + 1;
}

int main(void) {
    pthread_t thread;
    pthread_create(&thread, NULL, idler, NULL);
    for (int n = 0; n < 3000; n++, usleep(300)) TIMED(handle_request(n));
    report();
}
