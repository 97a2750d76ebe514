// Preloaded into the recorder: kills it just before the DIE_AT'th thing that it does to its target.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <sys/types.h>

enum { GET_REGISTERS = 12, GET_SIGNAL_MASK = 0x420a, GET_RSEQ = 0x420f };

static void step(void) {
    static atomic_long steps;
    if (++steps == atol(getenv("DIE_AT"))) raise(SIGKILL);
}

long wrap_syscall(long, long, long, long, long, long, long) __asm__("syscall");
long wrap_syscall(long number, long a, long b, long c, long d, long e, long f) {
    static long (*real)(long, ...);
    if (!real) real = dlsym(RTLD_NEXT, "syscall");
    if (number == SYS_ptrace && a != GET_SIGNAL_MASK && a != GET_RSEQ) step();
    return real(number, a, b, c, d, e, f);
}

long ptrace(int request, pid_t pid, void *address, void *data) {
    if (request != GET_REGISTERS) step();
    return ((long (*)(int, ...))dlsym(RTLD_NEXT, "ptrace"))(request, pid, address, data);
}

ssize_t pwrite64(int file, const void *bytes, size_t length, off_t offset) {
    step();
    return ((ssize_t(*)(int, const void *, size_t, off_t))dlsym(RTLD_NEXT, "pwrite64"))(file, bytes, length, offset);
}
