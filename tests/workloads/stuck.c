// A process whose threads stay where they are. Usage: stuck KIND
//
//   deadlock  two threads take two mutexes in two orders      crowd  400 threads wait for a mutex whose holder sleeps
//   flock     it waits for a file that its child has locked   spin   a thread computes      idle  all wait for work
//
// Each kind also has four idle workers. It prints "ready", and for each line of input how many of its waits have been interrupted.
#define _GNU_SOURCE
#include <fcntl.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/file.h>
#include <sys/prctl.h>
#include <unistd.h>
#define KEEP __attribute__((noipa, used))
#define NO_TAIL_CALL() __asm__ volatile("")
#define MUST(ok) do { if (!(ok)) { perror(#ok); exit(2); } } while (0)

static pthread_mutex_t accounts = PTHREAD_MUTEX_INITIALIZER, journal = PTHREAD_MUTEX_INITIALIZER;
static pthread_barrier_t both;
static sem_t begun;
static _Atomic int interruptions;

static void start(const char *name, void *(*body)(void *)) {
    pthread_t thread;
    MUST(pthread_create(&thread, NULL, body, NULL) == 0 && pthread_setname_np(thread, name) == 0);
}
#define THREAD(name, body) KEEP void *name(void *unused) { body; NO_TAIL_CALL(); return unused; }
#define IN_ORDER(first, second) (pthread_mutex_lock(&first), pthread_barrier_wait(&both), pthread_mutex_lock(&second))
THREAD(transfer, IN_ORDER(accounts, journal))
THREAD(audit, IN_ORDER(journal, accounts))
THREAD(back_up, (pthread_mutex_lock(&accounts), sem_post(&begun), sleep(3600)))
THREAD(deposit, pthread_mutex_lock(&accounts))
THREAD(open_books, flock(open("books.lock", O_RDWR), LOCK_EX))
THREAD(add_interest, for (;;) NO_TAIL_CALL())
// A stop by ptrace makes epoll_wait fail.
THREAD(await_job, for (int set = epoll_create1(0);; interruptions++) epoll_wait(set, &(struct epoll_event){0}, 1, -1))

static void lock_in_child(void) {
    int ends[2];
    char byte;
    MUST(pipe(ends) == 0);
    if (fork()) { MUST(read(ends[0], &byte, 1) == 1); return; }
    MUST(flock(open("books.lock", O_CREAT | O_RDWR, 0666), LOCK_EX) == 0 && write(ends[1], "", 1) == 1);
    sleep(3600);
    _exit(0);
}

int main(int argc, char **argv) {
    MUST(argc == 2 && pthread_barrier_init(&both, NULL, 2) == 0 && sem_init(&begun, 0, 0) == 0);
    prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY, 0, 0, 0);
    if (!strcmp(argv[1], "flock")) lock_in_child(), start("bookkeeper", open_books);
    if (!strcmp(argv[1], "deadlock")) start("teller", transfer), start("auditor", audit);
    if (!strcmp(argv[1], "spin")) start("actuary", add_interest);
    if (!strcmp(argv[1], "crowd")) {
        start("archivist", back_up);
        sem_wait(&begun);
        for (int i = 0; i < 400; i++) start("teller", deposit);
    }
    for (int i = 0; i < 4; i++) start("worker", await_job);
    dprintf(STDOUT_FILENO, "ready\n");
    for (int letter; (letter = getchar()) != EOF;) dprintf(STDOUT_FILENO, "%d\n", interruptions);
    return 0;
}
