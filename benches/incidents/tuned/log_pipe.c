// Two workers print a line for each request to standard output, which is a pipe to a log shipper.
// True cause: the shipper stops reading now and then, the pipe fills, and printf blocks (one worker on the other's lock).
// says: note_access
// says: shipper
// neighbour: yes
#include "service.h"

static int shipper(void) {
    call_me("shipper");
    static char lines[1 << 16];
    must(mkfifo("out", 0600) == 0);
    publish("ready", 1);
    int fd = open("out", O_RDONLY);
    for (uint64_t last = now(); read(fd, lines, sizeof lines) > 0;)
        if (now() - last > 450 * MS) usleep(170000), last = now();
    return 0;
}

API int note_access(int n) { return printf("GET /items/%d 200 %0300d\n", n, n) > 0; }

API int handle_request(int n) {
    compute(20);
    return note_access(n) + 1;
}

API void *worker(void *unused) {
    for (int n = 0; n < 4000; n++, usleep(300)) TIMED(handle_request(n));
    return unused;
}

int main(int argc, char **argv) {
    if (is_neighbour(argc, argv)) return shipper();
    int results = dup(1);
    await("ready");
    must(dup2(open("out", O_WRONLY), 1) == 1);
    setvbuf(stdout, NULL, _IOLBF, 0);
    pthread_t threads[2];
    for (int i = 0; i < 2; i++) pthread_create(&threads[i], NULL, worker, NULL);
    for (int i = 0; i < 2; i++) pthread_join(threads[i], NULL);
    report_to(results);
}
