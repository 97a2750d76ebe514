// Does things that ordinary programs do, and that a tracer can get in the way of. The first argument says which.
//
//   lock      locks all its memory, and prints how many kilobytes are resident
//   orphan    leaves a child, which prints who has become its parent and then calls `request` 100 times
//   hook      overwrites `rate` with a jump until a line comes, puts the saved bytes back, and calls it
//   move      moves its code to anonymous memory, and calls `request` 100 times for each line
//   no-tsc    forbids itself to read the TSC, and does the same
//   hide      makes itself non-dumpable and calls `tiny` fast until its input ends; with "child", in a fork
//   burst     calls `tiny` every 3,000 cycles until a line comes, and then seldom until its input ends
//   load LIB  loads the library, and calls its `twice` once a millisecond until its input ends
#define _GNU_SOURCE
#include <dlfcn.h>
#include <poll.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>
#define KEEP __attribute__((noinline, used))
#define MUST(ok) do { if (!(ok)) { perror(#ok); exit(2); } } while (0)

extern char _init[], etext[];
static volatile long sink;

KEEP long tiny(long n) { return n * n + 3 * n + 1; }
KEEP long request(long n) { return n * n * n + 5 * n; }
KEEP long rate(long n) { return 40 * n + 40 / (n + 1) + 40 % (n + 7); }
KEEP long fake_rate(long n) { return n; }

static void say(const char *word) { dprintf(STDOUT_FILENO, "%s\n", word); }
static int has_input(int milliseconds) { return poll(&(struct pollfd){STDIN_FILENO, POLLIN, 0}, 1, milliseconds); }
static int read_line(void) { return read(STDIN_FILENO, &(char){0}, 1) == 1; }

static void lock(void) {
    MUST(mlockall(MCL_CURRENT | MCL_FUTURE) == 0);
    sink += request(sink);
    char line[200];
    for (FILE *status = fopen("/proc/self/status", "r"); fgets(line, sizeof line, status);)
        if (!strncmp(line, "VmRSS:", 6)) printf("%ld\n", atol(line + 6));
}

static void orphan(void) {
    pid_t parent = getpid();
    if (fork()) return;
    while (getppid() == parent) usleep(1000);
    printf("%d\n", getppid());
    for (int i = 0; i < 100; i++) sink += request(sink), usleep(2000);
}

static void hook(void) {
    long (*volatile function)(long) = rate;
    unsigned char *code = (unsigned char *)function, saved[5], jump[5] = {0xe9};
    int32_t distance = (unsigned char *)fake_rate - (code + 5);
    memcpy(jump + 1, &distance, 4);
    MUST(mprotect((void *)((uintptr_t)code & -4096), 8192, PROT_READ | PROT_WRITE | PROT_EXEC) == 0);
    memcpy(saved, code, 5), memcpy(code, jump, 5);
    say("ready");
    read_line();
    long hooked = function(1);
    memcpy(code, saved, 5);
    dprintf(STDOUT_FILENO, "%ld %ld\n", hooked, function(1));
    read_line();
}

static void move(void) {
    uintptr_t start = (uintptr_t)_init & -4096, size = (((uintptr_t)etext + 4095) & -4096) - start;
    char *copy = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    memcpy(copy, (void *)start, size);
    MUST(mprotect(copy, size, PROT_READ | PROT_EXEC) == 0);
    MUST(mremap(copy, size, size, MREMAP_FIXED | MREMAP_MAYMOVE, start) != MAP_FAILED);
}

// Until there is input. A multiplication takes three cycles.
static void call_every(int multiplications) {
    while (!has_input(0))
        for (int i = 0; i < 1000000 / multiplications; i++) {
            sink = tiny(sink);
            for (int j = 0; j < multiplications; j++) __asm__ volatile("imul %%eax, %%eax" ::: "eax", "cc");
        }
}

int main(int argc, char **argv) {
    prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY, 0, 0, 0);
    MUST(argc > 1);
    if (!strcmp(argv[1], "lock")) lock();
    if (!strcmp(argv[1], "orphan")) orphan();
    if (!strcmp(argv[1], "hook")) hook();
    if (!strcmp(argv[1], "move")) move();
    if (!strcmp(argv[1], "no-tsc")) MUST(prctl(PR_SET_TSC, PR_TSC_SIGSEGV) == 0);
    if (!strcmp(argv[1], "move") || !strcmp(argv[1], "no-tsc"))
        for (say("ready"); read_line(); say("done"))
            for (int i = 0; i < 100; i++) sink += request(sink);
    if (!strcmp(argv[1], "hide")) {
        MUST(prctl(PR_SET_DUMPABLE, 0) == 0);
        if (argc > 2 && fork()) return wait(NULL) < 0;
        for (say("ready"); !has_input(0);)
            for (int i = 0; i < 100000; i++) sink = tiny(i);
    }
    if (!strcmp(argv[1], "burst")) {
        say("ready");
        call_every(1000);
        read_line(), say("done");
        call_every(1000000);
    }
    if (!strcmp(argv[1], "load")) {
        int (*twice)(int) = (int (*)(int))dlsym(dlopen(argv[2], RTLD_NOW), "twice");
        for (say("ready"); !has_input(1);) MUST(twice(4) == 8);
    }
}
