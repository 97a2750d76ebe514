// A checkpointing agent, another program, stops a busy service for a moment.
// True cause: SIGSTOP, and SIGCONT 100 ms later.
// says: stopped by a signal|do_signal_stop
// neighbour: yes
#include "service.h"

API int rank_items(int n) { return compute(200), n; }

API int handle_request(int n) {
    compute(20);
    return rank_items(n) + 1;
}

int main(int argc, char **argv) {
    if (is_neighbour(argc, argv)) {
        int service = await("pid");
        return usleep(400000) + kill(service, SIGSTOP) + usleep(100000) + kill(service, SIGCONT);
    }
    publish("pid", getpid());
    for (int n = 0; n < 6000; n++) TIMED(handle_request(n));
    report();
}
