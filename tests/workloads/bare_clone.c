// Makes children without the C library's help, in the way that its argument names, and works beside them.
// Prints the ids that the kernel gives each: "parent PID TID" and "child PID TID".
#define _GNU_SOURCE
#include <sched.h>
#include <signal.h>
#include <stddef.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>
#define KEEP __attribute__((noinline, used))
#define THREAD (CLONE_VM | CLONE_FS | CLONE_FILES | CLONE_SIGHAND | CLONE_THREAD | CLONE_SYSVSEM)
#define CHILDREN 2
#define ROUNDS 5000

// The stacks are so small that a frame on one could pass for the caller of a call on the next.
static _Alignas(16) char stacks[CHILDREN][16 << 10];
static volatile long sink;
static _Atomic int go = 1, finished;

static void say(const char *who) {
    char line[64];
    int length = snprintf(line, sizeof line, "%s %ld %ld\n", who, syscall(SYS_getpid), syscall(SYS_gettid));
    sink += write(1, line, length);
}

KEEP void child_leaf(void) { sink++; }
KEEP void child_step(void) {
    child_leaf();
    sink++;
}
KEEP void parent_leaf(void) { sink--; }
KEEP void parent_step(void) {
    parent_leaf();
    sink++;
}

KEEP void child_work(void) {
    for (int i = 0; i < ROUNDS; i++) {
        child_step();
        // Long enough for the recorder to look whether this thread lives.
        if (i == ROUNDS / 2) syscall(SYS_nanosleep, &(struct timespec){.tv_nsec = 150000000}, NULL);
    }
    sink++;
}

KEEP int child_main(void *unused) {
    while (!go) syscall(SYS_sched_yield);
    child_work();
    say("child");
    finished++;
    return (int)syscall(SYS_exit, unused);
}

static void child_start(void) { child_main(NULL); }

KEEP void clone_inline(char *top) {
    long result = SYS_clone;
    __asm__ volatile("syscall; test %%eax, %%eax; jnz 1f; xor %%edi, %%edi; call child_main; 1:"
                     : "+a"(result)
                     : "D"(THREAD), "S"(top)
                     : "rcx", "r11", "memory");
}

// A filter that kills for `gettid`.
static void install_filter(void) {
    struct {
        unsigned short code;
        unsigned char yes, no;
        unsigned value;
    } code[] = {{0x20, 0, 0, 0}, {0x15, 0, 1, SYS_gettid}, {0x06, 0, 0, 0x80000000}, {0x06, 0, 0, 0x7fff0000}};
    struct {
        unsigned short length;
        void *code;
    } program = {4, code};
    if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) || prctl(PR_SET_SECCOMP, 2, &program)) _exit(2);
}

KEEP int quiet_child(void *unused) {
    child_work();
    finished++;
    return unused != NULL;
}

int main(int count, char **words) {
    const char *way = count > 1 ? words[1] : "";
    int is_filtered = !strcmp(way, "filtered"), is_fork = !strncmp(way, "fork", 4);
    go = strcmp(way, "wait") != 0;
    if (is_filtered) install_filter();
    for (int i = 0; i < CHILDREN; i++) {
        char *top = stacks[i] + sizeof stacks[i];
        if (!strcmp(way, "thread") || !go) clone(child_main, top, THREAD, NULL);
        if (is_filtered) clone(quiet_child, top, THREAD, NULL);
        if (!strcmp(way, "process")) clone(child_main, top, CLONE_VM | SIGCHLD, NULL);
        if (!strcmp(way, "vfork")) clone(child_main, top, CLONE_VM | CLONE_VFORK | SIGCHLD, NULL);
        if (!strcmp(way, "inline")) clone_inline(top);
        if (!strcmp(way, "fork")) clone(child_main, top, SIGCHLD, NULL);
        if (!strcmp(way, "fork-syscall") && !syscall(SYS_clone, SIGCHLD, 0, 0, 0, 0)) child_main(NULL);
        if (!strcmp(way, "syscall")) {
            // The child returns from `syscall` on its new stack.
            void (**start)(void) = (void (**)(void))top - 16;
            *start = child_start;
            syscall(SYS_clone, THREAD, start, 0, 0, 0);
        }
    }
    if (!go) {
        sink += write(1, "ready\n", 6);
        sink += read(0, &(char){0}, 1);
        go = 1;
    }
    for (int i = 0; i < ROUNDS; i++) parent_step();
    while (wait(NULL) > 0) {}
    while (!is_fork && finished < CHILDREN) usleep(1000);
    if (!is_filtered) say("parent");
}
