// Cancels computing threads asynchronously, and counts the destructors that ran. With TYPE defined as
// PTHREAD_CANCEL_DEFERRED it is only good for planning, since its threads never end.
#include <atomic>
#include <cstdio>
#include <pthread.h>
#include <unistd.h>
#define KEEP extern "C" __attribute__((noinline, used))
#ifndef TYPE
#define TYPE PTHREAD_CANCEL_ASYNCHRONOUS
#endif

static std::atomic<int> started, released;
static volatile long sink;
struct Lease { ~Lease() { released++; } };

KEEP void direct() { for (int i = 0; i < 10; i++) sink = sink + i; }
KEEP void pointed_to() { for (int i = 0; i < 10; i++) sink = sink - i; }
KEEP void before() { for (int i = 0; i < 10; i++) sink = sink ^ i; }
KEEP void briefly() { for (int i = 0; i < 10; i++) sink = sink | i; }
KEEP void afterwards() { for (int i = 0; i < 10; i++) sink = sink * i; }
static void (*volatile step)() = pointed_to;

KEEP void allow() { pthread_setcanceltype(TYPE, nullptr); }
KEEP void compute() {
    before();
    allow();
    for (started++;;) direct(), step();
}
static void (*volatile job)() = compute;

KEEP void bracket() {
    int old;
    pthread_setcanceltype(TYPE, &old);
    briefly();
    pthread_setcanceltype(old, nullptr);
    afterwards();
}

KEEP void *worker(void *) {
    Lease lease;
    bracket();
    job();
    return nullptr;
}

int main() {
    for (int round = 1; round <= 50; round++) {
        pthread_t thread;
        pthread_create(&thread, nullptr, worker, nullptr);
        while (started < round) usleep(100);
        pthread_cancel(thread);
        pthread_join(thread, nullptr);
    }
    printf("%d destructors ran\n", released.load());
}
