// Forbids itself the time stamp counter, in the way that its argument names, from within open calls.
// Then it goes on, with threads and forks where that is allowed, and prints "survived".
#define _GNU_SOURCE
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>
#define KEEP __attribute__((noinline, used))

static volatile long sink;
static _Atomic int finished;
static const char *way;

KEEP void leaf(void) { sink++; }
KEEP void forward(void) { leaf(); }
KEEP void bystander(void) { sink++; }

KEEP void *work(void *unused) {
    for (int i = 0; i < 100; i++) forward();
    return unused;
}

KEEP long strict_inline(void) {
    long result = SYS_prctl;
    __asm__ volatile("syscall" : "+a"(result) : "D"(PR_SET_SECCOMP), "S"(1) : "rcx", "r11", "memory");
    return result;
}

KEEP void confine(void) {
    long failed = 0;
    if (!strcmp(way, "strict")) failed = prctl(PR_SET_SECCOMP, 1);
    if (!strcmp(way, "strict-prctl")) failed = syscall(SYS_prctl, PR_SET_SECCOMP, 1);
    if (!strcmp(way, "strict-seccomp")) failed = syscall(SYS_seccomp, 0, 0, NULL);
    if (!strcmp(way, "strict-inline")) failed = strict_inline();
    if (!strcmp(way, "tsc")) failed = prctl(PR_SET_TSC, PR_TSC_SIGSEGV);
    if (!strcmp(way, "tsc-prctl")) failed = syscall(SYS_prctl, PR_SET_TSC, PR_TSC_SIGSEGV);
    // As libseccomp does to learn whether the system call is there.
    if (!strcmp(way, "harmless")) failed = !syscall(SYS_seccomp, 0, 1, NULL) || prctl(PR_SET_TSC, PR_TSC_ENABLE);
    if (failed) exit(2);
}

KEEP void enclosing(void) {
    confine();
    work(NULL);
    sink++;
}

KEEP void *sandbox(void *unused) {
    enclosing();
    if (strncmp(way, "strict", 6)) {
        pthread_t thread;
        int status;
        if (pthread_create(&thread, NULL, work, NULL) || pthread_join(thread, NULL)) exit(2);
        if (!fork()) _exit(work(NULL) != NULL);
        if (wait(&status) < 0 || status) exit(3);
    }
    sink += write(1, "survived\n", 9);
    finished = 1;
    return (void *)syscall(SYS_exit, unused);
}

int main(int count, char **words) {
    pthread_t thread;
    way = words[1];
    if (count > 2) {
        sink += write(1, "ready\n", 6);
        sink += read(0, &(char){0}, 1);
    }
    if (pthread_create(&thread, NULL, sandbox, NULL)) return 2;
    for (int i = 0; i < 20000 && !finished; i++) usleep(1000);
    bystander();
    return !finished;
}
