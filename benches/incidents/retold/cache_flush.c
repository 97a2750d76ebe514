// A request that changes the settings frees the whole cache.
// True cause: free gives 600 MiB back to the kernel.
// says: drop_cache
// says: munmap|unmap|giving memory
#include "service.h"

enum { CACHE = 600 << 20 };
static char *volatile cache;

API int drop_cache(int n) { return n == 1500 ? free(cache), 1 : 0; }

API int handle_request(int n) {
    compute(20);
    return drop_cache(n) + 1;
}

int main(void) {
    prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0);
    cache = malloc(CACHE);
    for (long at = 0; at < CACHE; at += 4096) cache[at] = 1;
    for (int n = 0; n < 3000; n++, usleep(300)) TIMED(handle_request(n));
    report();
}
