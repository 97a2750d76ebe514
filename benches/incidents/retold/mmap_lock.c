// Each request maps a scratch buffer. A loader changes the protection of a large model.
// True cause: that holds the kernel's mmap_lock, which every mmap needs.
// says: map_scratch
// says: mmap_lock|seal_model
#include "service.h"

enum { MODEL = 3 << 29 };
static char *model;

API int seal_model(void) { return mprotect(model, MODEL, PROT_READ) + 1; }
API int map_scratch(void) { return munmap(mmap(NULL, 4096, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), 4096) + 1; }

API void *loader(void *unused) {
    usleep(500000);
    seal_model();
    return unused;
}

API int handle_request(int n) {
    compute(20);
    return map_scratch() + n + 1;
}

int main(void) {
    model = mmap(NULL, MODEL, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    must(model != MAP_FAILED && madvise(model, MODEL, MADV_NOHUGEPAGE) == 0);
    for (long at = 0; at < MODEL; at += 4096) model[at] = 1;
    pthread_t thread;
    pthread_create(&thread, NULL, loader, NULL);
    for (int n = 0; n < 3000; n++, usleep(300)) TIMED(handle_request(n));
    report();
}
