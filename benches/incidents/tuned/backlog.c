// A client opens a connection for each request. Twice, a batch job opens a dozen connections to the same server at once.
// True cause: the server's listen queue of 4 overflows, the client's SYN is dropped, and it is resent a second later.
// says: open_upstream
// says: backlog|retrans|\bresent\b|overflow|(accept|listen).queue|\bsyn(\b|_)
#include "service.h"

API int serve_one(int fd) {
    struct pollfd input = {fd, POLLIN, 0};
    int n = 0;
    if (poll(&input, 1, 1) > 0 && take(fd, &n, sizeof n)) compute(20), give(fd, &n, sizeof n);
    return close(fd) + 1;
}

API int open_upstream(int port) { return dial(port, 0); }

API int handle_request(int port, int n) {
    int fd = open_upstream(port);
    give(fd, &n, sizeof n);
    take(fd, &n, sizeof n);
    return close(fd) + 1;
}

int main(void) {
    int port, listener = listening(4, &port), batch[12];
    pid_t server = spawn("catalog");
    if (!server)
        for (;;) serve_one(accept(listener, NULL, NULL));
    close(listener);
    for (int n = 0; n < 2000; n++, usleep(300)) {
        int burst = n % 800 == 700;
        for (int i = 0; burst && i < 12; i++) batch[i] = dial(port, SOCK_NONBLOCK);
        TIMED(handle_request(port, n));
        for (int i = 0; burst && i < 12; i++) close(batch[i]);
    }
    finish(server);
    report();
}
