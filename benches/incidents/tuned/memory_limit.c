// An upload service appends each body to a spool file, inside a cgroup (argument 1) with a memory limit.
// True cause: its page cache fills the limit, so a write has to reclaim the cgroup's pages and wait for their writeback.
// says: store_body
// shows: cgroup|memcg|try_charge|memory.(limit|max)
// cgroup: memory
#include "service.h"

static char body[128 << 10];
static int spool;

API int store_body(void) { return write(spool, body, sizeof body) > 0; }

API int handle_request(int n) {
    memset(body, n, sizeof body);
    return store_body() + 1;
}

int main(int argc, char **argv) {
    must(argc == 2);
    char path[512];
    snprintf(path, sizeof path, "%s/memory.limit_in_bytes", argv[1]);
    if (access(path, F_OK)) snprintf(path, sizeof path, "%s/memory.max", argv[1]);
    publish(path, 96 << 20);
    snprintf(path, sizeof path, "%s/cgroup.procs", argv[1]);
    publish(path, getpid());
    spool = open("spool.dat", O_WRONLY | O_CREAT | O_TRUNC, 0600);
    for (int n = 0; n < 3000; n++, usleep(300)) TIMED(handle_request(n));
    report();
}
