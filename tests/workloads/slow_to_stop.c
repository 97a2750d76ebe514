// A process that is awkward to stop. It prints "ready", and at the end of its input how many of
// its epoll_wait calls were interrupted.
//
// usage: slow_to_stop MODE
//   spawn   two threads run /bin/true with posix_spawn in a tight loop
//   vfork   a thread waits for a vfork child, which lives until the process ends
//   shared  a child that was made with CLONE_VM counts; the address of its counter is printed next
//   exec    the threads are replaced by an exec every millisecond, until the input ends
//   rseq    a thread's rseq area is a global variable
#define _GNU_SOURCE
#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <spawn.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

static atomic_long interrupted, counter;

static void *wait_for_events(void *unused) {
    struct epoll_event event;
    // SIGCHLD interrupts this even when nothing traces the process, if it comes while posix_spawn blocks signals.
    sigset_t children;
    sigemptyset(&children), sigaddset(&children, SIGCHLD);
    pthread_sigmask(SIG_BLOCK, &children, NULL);
    for (int poller = epoll_create1(0);;) interrupted += epoll_wait(poller, &event, 1, 50) < 0 && errno == EINTR;
    return unused;
}

static void *spawn(void *unused) {
    for (pid_t child;;)
        if (!posix_spawn(&child, "/bin/true", NULL, NULL, (char *[]){"true", NULL}, environ)) waitpid(child, NULL, 0);
    return unused;
}

static int count(void *pauses) {
    for (prctl(PR_SET_PDEATHSIG, SIGKILL);; counter++)
        if (pauses) pause();
}

static void *start_child(void *flags) {
    static char stack[65536];
    clone(count, stack + sizeof stack, CLONE_VM | SIGCHLD | (long)flags, flags);
    return NULL;
}

static void *register_rseq(void *unused) {
    static __attribute__((aligned(32))) char area[32];
    counter = 1 + !syscall(SYS_rseq, area, sizeof area, 0, 0x53053053);
    for (;;) pause();
    return unused;
}

int main(int arguments_count, char **arguments) {
    const char *mode = arguments[1];
    pthread_t thread;
    for (int i = 0; i < 8; i++) pthread_create(&thread, NULL, wait_for_events, NULL);
    for (int i = 0; i < 2 && !strcmp(mode, "spawn"); i++) pthread_create(&thread, NULL, spawn, NULL);
    if (!strcmp(mode, "vfork")) pthread_create(&thread, NULL, start_child, (void *)CLONE_VFORK);
    if (!strcmp(mode, "shared")) start_child(NULL);
    if (!strcmp(mode, "rseq"))
        for (pthread_create(&thread, NULL, register_rseq, NULL); counter != 2;) usleep(1000);
    if (arguments_count == 2) puts("ready");
    if (!strcmp(mode, "shared")) printf("%lu\n", (unsigned long)&counter);
    fflush(stdout);
    if (!strcmp(mode, "exec") && poll(&(struct pollfd){0, POLLIN, 0}, 1, 1) <= 0)
        execl(arguments[0], arguments[0], mode, "again", NULL);
    while (getchar() != EOF) {}
    printf("%ld\n", interrupted);
}
