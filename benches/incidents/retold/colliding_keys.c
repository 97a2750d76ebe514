// Requests arrive every 200 µs. For a while, their keys all fall into one bucket.
// True cause: each lookup walks a long chain, a little longer than the time between two requests.
// says: walk_chain
// spread: yes
#include "service.h"

API int walk_chain(int links) { return compute(links), links; }

API int handle_request(int n) {
    compute(20);
    return walk_chain(n / 3000 == 2 ? 330 : 5) + 1;
}

int main(void) {
    uint64_t due = now();
    for (int n = 0; n < 15000; n++, due += 200000) {
        if (now() < due) clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &(struct timespec){due / 1000000000, due % 1000000000}, NULL);
        handle_request(n);
        finished(due);
    }
    report();
}
