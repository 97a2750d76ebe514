// A container has a fifth of a CPU. A thread in it builds an index now and then.
// True cause: the index uses up the quota, and the requests are throttled with it.
// says: throttled
// cgroup: cpu
#include "service.h"

API void *indexer(void *unused) {
    usleep(600000);
    compute(60000);
    return unused;
}

API int handle_request(int n) {
    compute(20);
    return n + 1;
}

int main(int argc, char **argv) {
    char path[512];
    must(argc > 1);
    snprintf(path, sizeof path, "%s/cpu.cfs_quota_us", argv[1]);
    if (access(path, F_OK)) snprintf(path, sizeof path, "%s/cpu.max", argv[1]);
    publish(path, 20000);
    snprintf(path, sizeof path, "%s/cgroup.procs", argv[1]);
    publish(path, getpid());
    pthread_t thread;
    pthread_create(&thread, NULL, indexer, NULL);
    for (int n = 0; n < 2000; n++) {
        uint64_t due = now() + 600000;
        usleep(600);
        handle_request(n);
        finished(due);
    }
    report();
}
