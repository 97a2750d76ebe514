// A client sends most commands in one write, and a rare one as a header and a body.
// True cause: Nagle's algorithm holds the body back until the peer's delayed ACK.
// says: send_command
// says: nagle|delayed.ack
#include "service.h"

static int store;

static void serve(int fd) {
    for (int command[2]; take(fd, command, sizeof command);) give(fd, command, sizeof *command);
    exit(0);
}

API int send_command(int n) {
    int command[2] = {n, n}, first = n % 1000 == 700 ? sizeof n : sizeof command;
    give(store, command, first);
    if (first == sizeof n) give(store, command + 1, sizeof n);
    return take(store, &n, sizeof n);
}

API int handle_request(int n) {
    compute(20);
    return send_command(n) + 1;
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
