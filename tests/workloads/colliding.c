// Runs threads whose ids differ by multiples of 65,536, all at once, in a PID namespace of its own.
// Each calls, jumps, spawns and recurses over the edge of a page of frames.
#define _GNU_SOURCE
#include <fcntl.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>
#define KEEP __attribute__((noinline, used))
#define THREADS 40

static pthread_barrier_t all_there;
static sem_t judged;
static volatile long sink, started;

KEEP void leaf(long tid) { sink += tid; }
KEEP void forward(long tid) { leaf(tid); }
KEEP void in_vfork_child(void) { sink++; }
KEEP void descend(int depth) {
    if (depth) descend(depth - 1);
    sink++;
}

KEEP void spawn(void) {
    pid_t child = vfork();
    if (!child) {
        in_vfork_child();
        _exit(0);
    }
    waitpid(child, NULL, 0);
}

KEEP void work(void) {
    long tid = gettid();
    pthread_barrier_wait(&all_there);
    for (int i = 0; i < 200; i++) {
        forward(tid);
        if (i == 100) spawn();
    }
    descend(149);
    sink++;
}

// Another process may have taken the id that was meant for this thread.
KEEP void *start(void *expected) {
    int has_it = gettid() == (long)expected;
    started += has_it;
    sem_post(&judged);
    if (has_it) work();
    return NULL;
}

int main(void) {
    pthread_t threads[THREADS];
    int last = open("/proc/sys/kernel/ns_last_pid", O_WRONLY);
    pthread_barrier_init(&all_there, NULL, THREADS);
    sem_init(&judged, 0, 0);
    for (long tid = 1000; started < THREADS; tid += 65536) {
        char text[16];
        if (pwrite(last, text, sprintf(text, "%ld", tid - 1), 0) < 0) return 2;
        if (pthread_create(&threads[started], NULL, start, (void *)tid)) return 2;
        while (sem_wait(&judged)) {}
    }
    for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
}
