// Each request locks its session's file. A cleaner, another program, locks that too.
// True cause: the cleaner keeps the lock for 120 ms.
// says: open_session
// says: sessions\.db
// says: cleaner
// neighbour: yes
#include "service.h"

static int sessions;

API int open_session(int n) { return lockf(sessions, F_LOCK, 0) + lockf(sessions, F_ULOCK, 0) + n; }

API int handle_request(int n) {
    compute(20);
    return open_session(n) + 1;
}

int main(int argc, char **argv) {
    sessions = open("sessions.db", O_RDWR | O_CREAT, 0600);
    if (is_neighbour(argc, argv)) {
        call_me("cleaner");
        await("ready"), usleep(500000);
        return lockf(sessions, F_LOCK, 0) + usleep(120000) + lockf(sessions, F_ULOCK, 0) + pause();
    }
    publish("ready", 1);
    for (int n = 0; n < 3000; n++, usleep(300)) TIMED(handle_request(n));
    report();
}
