// A web service reads a key from a cache server, another program, for each request. Only the web service is observed.
// True cause: the cache server stops for 120 ms now and then to start a snapshot, and its reply comes that much later.
// says: load_profile
// says: kvstore|127\.0\.0\.1
// neighbour: yes
#include "service.h"

static int cache_server(void) {
    call_me("kvstore");
    int port, listener = listening(16, &port);
    publish("port", port);
    for (int key, fd = accept(listener, NULL, NULL); take(fd, &key, sizeof key);) {
        compute(key % 1200 == 1000 ? 120000 : 15);
        give(fd, &key, sizeof key);
    }
    return 0;
}

API int load_profile(int fd, int key) {
    give(fd, &key, sizeof key);
    return take(fd, &key, sizeof key) + key;
}

API int handle_request(int fd, int n) {
    compute(20);
    return load_profile(fd, n) + 1;
}

int main(int argc, char **argv) {
    if (is_neighbour(argc, argv)) return cache_server();
    int fd = dial(await("port"), 0);
    for (int n = 0; n < 4000; n++, usleep(300)) TIMED(handle_request(fd, n));
    report();
}
