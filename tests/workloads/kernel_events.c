// Does something that strains the kernel's events, and then serves 50 requests. One of those sleeps for 300 ms
// in `doze`, and after them it computes for 200 ms in `compute`. Usage: kernel_events KIND [NUMBER [DEVICE]]
//
//   plain        nothing                               forks N    forks N children, and serves from one more
//   child        a child sleeps 2,000 times            move N     makes `ready`, awaits `go`, and moves to CPU N
//   clones       starts threads until there is `go`    spin       computes in requests for ever
//   io N DEVICE  has N direct writes of 4 KiB in flight at once
//   turns N      in place of the sleep, two real-time threads take its CPU: `first` for N ms, and `last` for 200 - N ms
#define _GNU_SOURCE
#include <fcntl.h>
#include <linux/aio_abi.h>
#include <pthread.h>
#include <sched.h>
#include <semaphore.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define KEEP __attribute__((noinline, used))
#define NO_TAIL_CALL() __asm__ volatile("")
#define MUST(ok) do { if (!(ok)) { perror(#ok); exit(2); } } while (0)

static inline __attribute__((always_inline)) long cpu_us(void) {
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return now.tv_sec * 1000000 + now.tv_nsec / 1000;
}

KEEP void compute(long microseconds) {
    for (long end = cpu_us() + microseconds; cpu_us() < end;)
        for (long i = 0, x = 3; i < 50000; i++) __asm__ volatile("imul %0, %0\nimul %0, %0" : "+r"(x));
}
KEEP void doze(long microseconds) { usleep(microseconds); NO_TAIL_CALL(); }
KEEP void handle_request(void (*work)(long), long microseconds) { work(microseconds); NO_TAIL_CALL(); }

static void *do_nothing(void *unused) { return unused; }
static void announce(void) { MUST(close(creat("ready", 0644)) == 0); }
static int may_go(void) { return access("go", F_OK) == 0; }

static void fork_many(long count) {
    for (long i = 0; i < count; i++) {
        if (fork() == 0) _exit(0);
        wait(NULL);
    }
    usleep(300000);
    if (fork() != 0) wait(NULL), exit(0);
}

static void have_restless_child(void) {
    if (fork() == 0) {
        for (int i = 0; i < 2000; i++) usleep(100);
        _exit(0);
    }
    wait(NULL);
}

static void stay_on(long cpu) {
    cpu_set_t only;
    CPU_ZERO(&only);
    CPU_SET(cpu, &only);
    MUST(sched_setaffinity(0, sizeof only, &only) == 0);
}

static void move_to(long cpu) {
    for (announce(); !may_go();) usleep(10000);
    stay_on(cpu);
}

static struct taker { const char *name; int priority; long microseconds; sem_t go; } takers[] = {
    {.name = "first", .priority = 3}, {.name = "last", .priority = 2}};

static void *take_cpu(void *argument) {
    struct taker *taker = argument;
    MUST(pthread_setname_np(pthread_self(), taker->name) == 0);
    MUST(pthread_setschedparam(pthread_self(), SCHED_FIFO, &(struct sched_param){taker->priority}) == 0);
    while (sem_wait(&taker->go)) {}
    if (taker == takers) sem_post(&takers[1].go);
    compute(taker->microseconds);
    for (;;) pause();
}

static void start_takers(long first_ms) {
    stay_on(sched_getcpu());
    // As a real-time thread, this one is next after `last`, ahead of any other that has waited for the CPU.
    MUST(sched_setscheduler(0, SCHED_FIFO, &(struct sched_param){1}) == 0);
    for (int i = 0; i < 2; i++) {
        pthread_t thread;
        takers[i].microseconds = 1000 * (i ? 200 - first_ms : first_ms);
        MUST(sem_init(&takers[i].go, 0, 0) == 0 && pthread_create(&thread, NULL, take_cpu, &takers[i]) == 0);
    }
    usleep(300000);
}

static void lose_cpu(long microseconds) { sem_post(&takers[0].go), compute(microseconds); }

static void start_threads(void) {
    for (announce(); !may_go(); usleep(100000))
        for (int i = 0; i < 20; i++) {
            pthread_t thread;
            MUST(pthread_create(&thread, NULL, do_nothing, NULL) == 0 && pthread_join(thread, NULL) == 0);
        }
}

static void write_at_once(long count, const char *device) {
    static char block[4096] __attribute__((aligned(4096)));
    int file = open(device, O_WRONLY | O_DIRECT);
    aio_context_t context = 0;
    struct iocb *writes = calloc(count, sizeof *writes), **list = calloc(count, sizeof *list);
    struct io_event *results = calloc(count, sizeof *results);
    MUST(file >= 0 && syscall(SYS_io_setup, count, &context) == 0);
    for (long i = 0; i < count; i++) {
        writes[i] = (struct iocb){.aio_lio_opcode = IOCB_CMD_PWRITE, .aio_fildes = file, .aio_buf = (long)block,
                                  .aio_nbytes = sizeof block, .aio_offset = i * sizeof block};
        list[i] = &writes[i];
    }
    MUST(syscall(SYS_io_submit, context, count, list) == count);
    for (long done = 0, more; done < count; done += more > 0 ? more : 0)
        more = syscall(SYS_io_getevents, context, 1, count, results, NULL);
}

int main(int argc, char **argv) {
    const char *kind = argc > 1 ? argv[1] : "plain";
    long number = argc > 2 ? atol(argv[2]) : 0;
    if (!strcmp(kind, "forks")) fork_many(number);
    if (!strcmp(kind, "child")) have_restless_child();
    if (!strcmp(kind, "move")) move_to(number);
    if (!strcmp(kind, "clones")) start_threads();
    if (!strcmp(kind, "io") && argc > 3) return write_at_once(number, argv[3]), 0;
    if (!strcmp(kind, "turns")) {
        start_takers(number);
        for (int i = 0; i < 50; i++) handle_request(i == 40 ? lose_cpu : compute, 100);
        return 0;
    }
    if (!strcmp(kind, "spin"))
        for (announce();;) handle_request(compute, 500);
    for (int i = 0; i < 50; i++) i == 40 ? handle_request(doze, 300000) : handle_request(compute, 100);
    compute(200000);
}
