// A session store adds and expires small records at an even pace. Now and then a request asks for a 32 KiB buffer.
// True cause: that malloc makes glibc merge the million small chunks that were freed earlier (malloc_consolidate).
// says: format_summary
// says: malloc_consolidate|unlink_chunk
#include "service.h"

enum { BATCH = 1000, RECORDS = 1000 * BATCH };
static char *records[RECORDS];
static long live;
static uint64_t seed = 1;

API void add_records(void) {
    for (int i = 0; i < BATCH; i++) *(records[live++] = malloc(56)) = 1;
}

API void expire_records(void) {
    for (int i = 0; i < BATCH; i++) {
        long victim = next_random(&seed) % live;
        free(records[victim]);
        records[victim] = records[--live];
    }
}

API int format_summary(size_t size) {
    char *volatile text = malloc(size);
    int length = snprintf(text, size, "%ld live", live);
    free(text);
    return length + 1;
}

API int handle_request(int n) {
    if (n % 2000 < 1000) add_records();
    else expire_records();
    return format_summary(n % 2000 == 1990 ? 32768 : 64) > 0;
}

int main(void) {
    for (int n = 0; n < 6000; n++, usleep(100)) TIMED(handle_request(n));
    report();
}
