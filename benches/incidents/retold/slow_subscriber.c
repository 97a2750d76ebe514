// Each request is mirrored to a subscriber, over a blocking socket.
// True cause: the subscriber stops reading, and the socket's buffers fill.
// says: mirror_event
// says: not reading|buffer was full
#include "service.h"

static int store;
static char event[1 << 15];

static void serve(int fd) {
    for (int n = 0; take(fd, event, sizeof event); n++)
        if (n == 1500) usleep(400000);
    exit(0);
}

API int mirror_event(int n) { return give(store, event, sizeof event), n; }

API int handle_request(int n) {
    compute(20);
    return mirror_event(n) + 1;
}

int main(void) {
    int port, listener = listening(4, &port);
    pid_t server = spawn("store");
    if (!server) serve(accept(listener, NULL, NULL));
    close(listener);
    store = dial(port, 0);
    for (int n = 0; n < 3000; n++, usleep(300)) TIMED(handle_request(n));
    finish(server);
    report();
}
