// Each request adds a thousand keys to an open hash table.
// True cause: the table doubles, and one request moves every key.
// says: grow_table
#include "service.h"

static uint64_t *slots, size, used, seed = 1;

INLINE void place(uint64_t key) {
    uint64_t at = key & (size - 1);
    while (slots[at]) at = (at + 1) & (size - 1);
    slots[at] = key;
}

API int grow_table(void) {
    uint64_t *old = slots, old_size = size;
    slots = calloc(size = size ? 2 * size : 4096, sizeof *slots);
    for (uint64_t at = 0; at < old_size; at++)
        if (old[at]) place(old[at]);
    return free(old), 1;
}

API int add_keys(int n) {
    if (2 * (used += 1000) > size) grow_table();
    for (int key = 0; key < 1000; key++) place(next_random(&seed));
    return n;
}

API int handle_request(int n) {
    compute(20);
    return add_keys(n) + 1;
}

int main(void) {
    for (int n = 0; n < 3000; n++, usleep(300)) TIMED(handle_request(n));
    report();
}
