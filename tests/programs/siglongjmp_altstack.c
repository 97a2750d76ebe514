// Leaves a signal handler by siglongjmp from an alternate stack that lies above the frames it
// interrupted, and from the same stack with no call in between, in a loop that never returns.
// calls: escape 400
// calls: landed 400
// parent: landed serve
// parent: escape on_signal
#include <setjmp.h>
#include <signal.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <unistd.h>
#define KEEP __attribute__((noinline, used))

static sigjmp_buf target;
static volatile int armed = 1, landings, returns;

KEEP void escape(void) {
    if (armed) siglongjmp(target, 1);
}

KEEP void on_signal(int number) {
    escape();
    returns += number;
}

KEEP void interrupted(void) {
    raise(SIGUSR1);
    returns++;
}

KEEP void landed(void) { landings++; }

KEEP void serve(void) {
    if (sigsetjmp(target, 1)) landed();
    if (landings < 200) interrupted();
    if (landings < 400) {
        long result, pid = getpid();
        __asm__ volatile("syscall" : "=a"(result) : "a"(SYS_kill), "D"(pid), "S"(SIGUSR2) : "rcx", "r11", "memory");
    }
    returns++;
}

int main(void) {
    char above[256 * 1024];
    sigaltstack(&(stack_t){.ss_sp = above, .ss_size = sizeof above}, NULL);
    sigaction(SIGUSR1, &(struct sigaction){.sa_handler = on_signal, .sa_flags = SA_ONSTACK}, NULL);
    sigaction(SIGUSR2, &(struct sigaction){.sa_handler = on_signal}, NULL);
    serve();
    printf("landings %d returns %d\n", landings, returns);
}
