// An in-memory table is updated in batches, and a child process is forked now and then to save a snapshot of it.
// True cause: after each fork the first write to every page copies it, so the next batches are far slower.
// says: apply_batch
// shows: wp_page|copy.on.write|copie[sd]|copying|\bcow\b|fork
#include "service.h"

enum { ROWS = 1 << 24 };
static uint64_t *rows, seed = 1;

API void apply_batch(void) {
    for (int i = 0; i < 8000; i++) rows[next_random(&seed) % ROWS]++;
}

API int handle_request(int n) {
    apply_batch();
    return n;
}

API pid_t start_save(void) {
    pid_t child = spawn("saver");
    if (child) return child;
    int fd = open("/dev/null", O_WRONLY);
    for (long at = 0; at < ROWS; at += ROWS / 128, usleep(2000)) must(write(fd, rows + at, ROWS / 16) > 0);
    _exit(0);
}

int main(void) {
    rows = mmap(NULL, ROWS * 8ul, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
    for (int n = 0; n < 4000; n++, usleep(300)) {
        if (n % 1200 == 600) start_save();
        TIMED(handle_request(n));
    }
    while (wait(NULL) > 0) {}
    report();
}
