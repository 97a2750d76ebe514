// An event loop serves a client, another program, and expires old keys on a timer.
// True cause: one expiry runs for 80 ms, while a request lies unread.
// says: expire_keys
// says: queued
// neighbour: yes
#include "service.h"

API int expire_keys(int round) { return compute(round == 9 ? 80000 : 10), 1; }

API int answer(int fd) {
    int n;
    return take(fd, &n, sizeof n) && (compute(20), give(fd, &n, sizeof n), 1);
}

static int client(void) {
    int fd = dial(await("port"), 0);
    for (int n = 0; n < 4000; n++, usleep(300)) TIMED((give(fd, &n, sizeof n), take(fd, &n, sizeof n)));
    report_to(open("figures", O_WRONLY | O_CREAT, 0600));
    return 0;
}

int main(int argc, char **argv) {
    if (is_neighbour(argc, argv)) return client();
    int port, listener = listening(4, &port), round = 0;
    publish("port", port);
    struct pollfd input = {accept(listener, NULL, NULL), POLLIN, 0};
    for (uint64_t due = now(); poll(&input, 1, 100) < 1 || answer(input.fd);)
        if (now() > due) expire_keys(round++), due = now() + 100 * MS;
    char figures[200] = "";
    must(read(open("figures", O_RDONLY), figures, sizeof figures - 1) > 0);
    fputs(figures, stdout);
}
