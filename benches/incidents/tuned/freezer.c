// A busy service runs in a cgroup (the last argument). A container agent, another program, updates that cgroup now and then.
// True cause: the agent freezes the cgroup for 90 ms around each update, so the service stops wherever it is.
// says: refrigerator|freez|frozen
// neighbour: yes
// cgroup: freezer
#include "service.h"

static int agent(const char *group) {
    call_me("node-agent");
    char path[512];
    snprintf(path, sizeof path, "%s/freezer.state", group);
    int v1 = access(path, F_OK) == 0;
    if (!v1) snprintf(path, sizeof path, "%s/cgroup.freeze", group);
    await("ready");
    for (int round = 0; round < 3; round++) {
        usleep(400000);
        put(path, v1 ? "FROZEN" : "1");
        usleep(90000);
        put(path, v1 ? "THAWED" : "0");
    }
    return 0;
}

API int score_items(int n) { return compute(150), n; }

API int handle_request(int n) {
    compute(50);
    return score_items(n) + 1;
}

int main(int argc, char **argv) {
    must(argc > 1);
    if (is_neighbour(argc, argv)) return agent(argv[argc - 1]);
    char path[512];
    snprintf(path, sizeof path, "%s/cgroup.procs", argv[1]);
    publish(path, getpid());
    publish("ready", 1);
    for (uint64_t n = 0, start = now(); now() - start < 1800 * MS; n++) TIMED(handle_request(n));
    report();
}
