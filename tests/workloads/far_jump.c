// Leaves calls by a longjmp through a large frame that is not to be traced, and goes on from the catcher.
#include <setjmp.h>
#define KEEP __attribute__((noinline, used))

static jmp_buf landing;
static volatile int sink;

KEEP void doomed(void) {
    if (sink >= 0) longjmp(landing, 1);
}

KEEP void untraced(int size) {
    volatile char room[size];
    room[0] = 0;
    doomed();
    sink += room[0];
}

KEEP void later(void) { sink++; }

KEEP void catcher(int size) {
    volatile char room[3000];
    room[0] = 0;
    if (!setjmp(landing)) untraced(size);
    later();
    sink += room[0];
}

int main(void) {
    for (int size = 1 << 10; size <= 1 << 20; size *= 2) catcher(size);
}
