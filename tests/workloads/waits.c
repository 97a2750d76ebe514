// A request loop in which one request meets a wait of 200 ms that involves others. Usage: waits KIND [REQUESTS]
//
//   chain     a mutex whose holder waits for another mutex      rwlock    an rwlock that a writer holds
//   cond      a condition that another thread signals           deadlock  two mutexes in two orders, for ever
//   flock     a file that a child process has locked            poll      a reply that it polls a socket for
//   convoy    none, but four threads contend for a mutex        pingpong  none; for each line of input it passes
//   deep      a function that computes, under many frames                 a byte to and fro, and prints the
//                                                                         nanoseconds that took for each sleep
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/prctl.h>
#include <time.h>
#include <unistd.h>
#define KEEP __attribute__((noipa, used))
#define INLINE static inline __attribute__((always_inline))
#define NO_TAIL_CALL() __asm__ volatile("")
#define MUST(ok) do { if (!(ok)) { perror(#ok); exit(2); } } while (0)

enum { WAIT_US = 200000, TRIPS = 20000 };
static pthread_mutex_t table = PTHREAD_MUTEX_INITIALIZER, journal = PTHREAD_MUTEX_INITIALIZER;
static pthread_rwlock_t config = PTHREAD_RWLOCK_INITIALIZER;
static pthread_cond_t filled = PTHREAD_COND_INITIALIZER;
static sem_t ready;
static int is_filled, ends[2], back[2];

INLINE long now(clockid_t clock) {
    struct timespec t;
    clock_gettime(clock, &t);
    return t.tv_sec * 1000000000L + t.tv_nsec;
}
INLINE void inlined_churn(long steps) {
    for (long i = 0, x = 3; i < steps; i++) __asm__ volatile("imul %0, %0\nimul %0, %0" : "+r"(x));
}
KEEP void pause_briefly(void) { usleep(WAIT_US); NO_TAIL_CALL(); }
KEEP void take(pthread_mutex_t *mutex) { pthread_mutex_lock(mutex); NO_TAIL_CALL(); }

// Returns when the thread has got as far as to post `ready`.
static void start(const char *name, void *(*body)(void *)) {
    pthread_t thread;
    MUST(pthread_create(&thread, NULL, body, (void *)name) == 0);
    sem_wait(&ready);
}
#define THREAD(body, before, after) \
    KEEP void *body(void *name) { pthread_setname_np(pthread_self(), name); before; sem_post(&ready); after; return NULL; }
THREAD(flush, take(&journal), (pause_briefly(), pthread_mutex_unlock(&journal)))
THREAD(compact, take(&table), (take(&journal), pthread_mutex_unlock(&journal), pthread_mutex_unlock(&table)))
THREAD(reload, pthread_rwlock_wrlock(&config), (pause_briefly(), pthread_rwlock_unlock(&config)))
THREAD(fill, , (pause_briefly(), take(&table), is_filled = 1, pthread_mutex_unlock(&table), pthread_cond_signal(&filled)))
THREAD(reply, , (pause_briefly(), (void)!write(ends[1], "", 1)))
THREAD(contend, , for (;;) (take(&table), usleep(200), pthread_mutex_unlock(&table), usleep(10)))
THREAD(echo, char byte, while (read(ends[0], &byte, 1) == 1) MUST(write(back[1], &byte, 1) == 1))

static void set_chain(void) { start("flusher", flush); start("compactor", compact); }
static void set_rwlock(void) { start("reloader", reload); }
static void set_cond(void) { start("filler", fill); }
static void set_deadlock(void) { take(&journal); start("compactor", compact); }
static void set_convoy(void) { for (int i = 0; i < 4; i++) start("contender", contend); }
static void set_flock(void) {
    char byte;
    MUST(pipe(ends) == 0);
    if (fork()) { MUST(read(ends[0], &byte, 1) == 1); return; }
    MUST(flock(open("books.lock", O_CREAT | O_RDWR, 0666), LOCK_EX) == 0 && write(ends[1], "", 1) == 1);
    pause_briefly();
    _exit(0);
}
static void set_poll(void) {
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    socklen_t size = sizeof address;
    int listener = socket(AF_INET, SOCK_STREAM, 0);
    MUST(bind(listener, (void *)&address, size) == 0 && listen(listener, 1) == 0);
    MUST(getsockname(listener, (void *)&address, &size) == 0);
    MUST(connect(ends[0] = socket(AF_INET, SOCK_STREAM, 0), (void *)&address, size) == 0);
    ends[1] = accept(listener, NULL, NULL);
    printf("127.0.0.1:%d\n", ntohs(address.sin_port));
    start("peer", reply);
}

KEEP void read_table(void) { take(&table); pthread_mutex_unlock(&table); NO_TAIL_CALL(); }
KEEP void read_config(void) { pthread_rwlock_rdlock(&config); pthread_rwlock_unlock(&config); NO_TAIL_CALL(); }
KEEP void await_filling(void) {
    take(&table);
    while (!is_filled) pthread_cond_wait(&filled, &table);
    pthread_mutex_unlock(&table);
}
KEEP void open_books(void) { MUST(flock(open("books.lock", O_RDWR), LOCK_EX) == 0); }
KEEP void await_reply(void) { MUST(poll(&(struct pollfd){ends[0], POLLIN, 0}, 1, -1) == 1); }
KEEP void untraced_leaf(void) { inlined_churn(100000); }
KEEP void untraced_descent(int depth) { depth ? untraced_descent(depth - 1) : untraced_leaf(); NO_TAIL_CALL(); }
KEEP void compute(void) {
    for (long end = now(CLOCK_THREAD_CPUTIME_ID) + 1000L * WAIT_US; now(CLOCK_THREAD_CPUTIME_ID) < end;) untraced_descent(3);
}
KEEP void handle_request(void (*meet)(void)) {
    inlined_churn(6000);
    if (meet) meet();
    NO_TAIL_CALL();
}

KEEP void bounce(void) {
    char byte = 0;
    for (int i = 0; i < TRIPS; i++) MUST(write(ends[1], &byte, 1) == 1 && read(back[0], &byte, 1) == 1);
}
static void pingpong(void) {
    prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY, 0, 0, 0);
    MUST(pipe(ends) == 0 && pipe(back) == 0);
    start("echo", echo);
    dprintf(STDOUT_FILENO, "ready\n");
    for (int letter; (letter = getchar()) != EOF;) {
        long began = now(CLOCK_MONOTONIC);
        handle_request(letter == 'c' ? compute : letter == '\n' ? bounce : NULL);
        if (letter == '\n') dprintf(STDOUT_FILENO, "%ld\n", (now(CLOCK_MONOTONIC) - began) / TRIPS / 2);
    }
    exit(0);
}

static const struct { const char *name; void (*set)(void), (*meet)(void); } kinds[] = {
    {"chain", set_chain, read_table}, {"rwlock", set_rwlock, read_config},     {"cond", set_cond, await_filling},
    {"flock", set_flock, open_books}, {"deadlock", set_deadlock, read_table},  {"poll", set_poll, await_reply},
    {"deep", NULL, compute},          {"convoy", set_convoy, pause_briefly},   {"pingpong", pingpong, NULL},
};

int main(int argc, char **argv) {
    sem_init(&ready, 0, 0);
    for (size_t kind = 0; argc > 1 && kind < sizeof kinds / sizeof *kinds; kind++) {
        if (strcmp(argv[1], kinds[kind].name)) continue;
        for (int i = 0; i < (argc > 2 ? atoi(argv[2]) : 300); i++) {
            if (i == 250 && kinds[kind].set) kinds[kind].set();
            handle_request(i == 250 ? kinds[kind].meet : NULL);
            usleep(500);
        }
        return 0;
    }
    return 2;
}
