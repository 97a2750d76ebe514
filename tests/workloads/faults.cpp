// Faults in the way that its first argument names. By its second, it then prints the functions on its stack
// ("report"), turns the fault into an exception and catches that ("throw"), or dies ("die").
#include <cfenv>
#include <csignal>
#include <cstdio>
#include <cstring>
#include <dlfcn.h>
#include <execinfo.h>
#include <sys/mman.h>
#include <unistd.h>
#define KEEP extern "C" __attribute__((noinline, used))

struct Shape { virtual long area() = 0; };

static long *volatile nowhere;
static volatile long zero, total;
static volatile double nothing;
alignas(4096) long guarded[512];

KEEP long load(long *from) { return from[1]; }
KEEP void store(long *to, long value) { *to = value; }
KEEP long load_late(long *from, long a, long b) { return (a * b + 7) ^ *from; }
KEEP long divide(long a, long b) { return a / b; }
KEEP double divide_floats(double a, double b) { return a / b; }
KEEP void trap() { __builtin_trap(); }
KEEP void write_guarded(long value) { guarded[3] = value; }
KEEP long jump_virtually(Shape *shape, long step) { total = total + step * 3; return shape->area(); }
KEEP long call_virtually(Shape *shape) { return shape->area() + 1; }
KEEP long jump_wildly(long (*to)(long), long value) { return to(value * 3 + 1); }
KEEP long call_wildly(long (*to)(long)) { return to(1) + 1; }

KEEP void provoke(const char *kind) {
    static void *volatile no_table;
    Shape *shape = (Shape *)&no_table;
    auto wild = (long (*)(long))(0xdeadbeefdeadbeef + zero);
    auto is = [&](const char *name) { return !strcmp(kind, name); };
    if (is("load")) total = load(nowhere);
    if (is("store")) store(nowhere, zero);
    if (is("load_late")) total = load_late(nowhere, zero, zero);
    if (is("divide")) total = divide(total, zero);
    if (is("divide_floats")) feenableexcept(FE_DIVBYZERO), nothing = divide_floats(nothing + 1, nothing);
    if (is("trap")) trap();
    if (is("write_guarded")) mprotect(guarded, sizeof guarded, PROT_READ), write_guarded(zero);
    if (is("jump_virtually")) total = jump_virtually(shape, zero);
    if (is("call_virtually")) total = call_virtually(shape);
    if (is("jump_wildly")) total = jump_wildly(wild, zero);
    if (is("call_wildly")) total = call_wildly(wild);
    total = total + 1;
}

static void report(int signal) {
    void *frames[32];
    int depth = backtrace(frames, 32);
    for (int i = 0; i < depth; i++) {
        Dl_info info;
        if (dladdr(frames[i], &info) && info.dli_sname && info.dli_sname[0] != '_')
            printf("%s+%td\n", info.dli_sname, (char *)frames[i] - (char *)info.dli_saddr);
    }
    fflush(stdout);
    _exit(128 + signal);
}

static void raise_exception(int signal) { throw signal; }

int main(int, char **arguments) {
    void *warm[1];
    backtrace(warm, 1);
    static const int signals[] = {SIGSEGV, SIGFPE, SIGILL};
    for (int number : signals)
        if (strcmp(arguments[2], "die")) signal(number, strcmp(arguments[2], "throw") ? report : raise_exception);
    try {
        provoke(arguments[1]);
    } catch (int signal) {
        printf("caught %d\n", signal);
    }
}
