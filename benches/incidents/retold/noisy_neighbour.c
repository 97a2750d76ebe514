// A service is pinned to a CPU. A backup, another program, runs there with a higher priority.
// True cause: the backup has the CPU for 80 ms.
// says: preempted
// says: backup
// neighbour: yes
#include "service.h"

API int rank_items(int n) { return compute(200), n; }

API int handle_request(int n) {
    compute(20);
    return rank_items(n) + 1;
}

int main(int argc, char **argv) {
    cpu_set_t allowed;
    sched_getaffinity(0, sizeof allowed, &allowed);
    pin(&allowed, 0);
    if (is_neighbour(argc, argv)) {
        call_me("backup");
        must(sched_setscheduler(0, SCHED_FIFO, &(struct sched_param){1}) == 0);
        return await("ready"), usleep(400000), compute(80000), pause();
    }
    publish("ready", 1);
    for (int n = 0; n < 6000; n++) TIMED(handle_request(n));
    report();
}
