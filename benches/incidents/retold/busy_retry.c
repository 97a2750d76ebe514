// A write to an embedded database is tried again while that is busy.
// True cause: the busy handler sleeps, for longer each time.
// says: commit_row
// says: "cause": ?"sleep"
#include "service.h"

API int is_busy(int n, int attempt) { return n % 1100 == 900 && attempt < 6; }

API int commit_row(int n) {
    for (int attempt = 0; is_busy(n, attempt); attempt++) usleep(1000 << attempt);
    return n;
}

API int handle_request(int n) {
    compute(20);
    return commit_row(n) + 1;
}

int main(void) {
    for (int n = 0; n < 3000; n++, usleep(300)) TIMED(handle_request(n));
    report();
}
