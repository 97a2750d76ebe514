// A server with one event loop, which answers each read with "ok". Usage: one_loop [UNIX_PATH]
// It prints its port, and ends with its standard input. A line there has its main thread take three locks, and the next
// line has it give them back. Each line is answered with "done".
//
// A request that ends in "!" takes 300 ms. One that ends in "m", "r" or "s" takes the mutex, the read lock or the spin
// lock. For those four, "began" is printed first.
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/prctl.h>
#include <sys/un.h>
#include <unistd.h>

#define KEEP __attribute__((noinline, used))
#define MUST(ok) do { if (!(ok)) { perror(#ok); exit(2); } } while (0)

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_rwlock_t rwlock = PTHREAD_RWLOCK_INITIALIZER;
static pthread_spinlock_t spin_lock;
static int listener, poller;

static void watch(int descriptor) {
    MUST(epoll_ctl(poller, EPOLL_CTL_ADD, descriptor, &(struct epoll_event){EPOLLIN, {.fd = descriptor}}) == 0);
}

KEEP void back_off(void) { MUST(usleep(300000) == 0); }

KEEP void answer(int connection, char last) {
    if (strchr("!mrs", last)) dprintf(STDOUT_FILENO, "began\n");
    if (last == '!') back_off();
    if (last == 'm') pthread_mutex_lock(&mutex), pthread_mutex_unlock(&mutex);
    if (last == 'r') pthread_rwlock_rdlock(&rwlock), pthread_rwlock_unlock(&rwlock);
    if (last == 's') pthread_spin_lock(&spin_lock), pthread_spin_unlock(&spin_lock);
    MUST(write(connection, "ok", 2) == 2);
}

KEEP void poll_once(void) {
    struct epoll_event ready[8];
    for (int count = epoll_wait(poller, ready, 8, -1), index = 0; index < count; index++) {
        char request[64];
        long descriptor = ready[index].data.fd, size;
        if (descriptor == listener) watch(accept(listener, NULL, NULL));
        else if ((size = read(descriptor, request, sizeof request)) > 0) answer(descriptor, request[size - 1]);
        else close(descriptor);
    }
}

static void *serve(void *unused) {
    for (;;) poll_once();
    return unused;
}

KEEP void hold_locks(void) {
    pthread_mutex_lock(&mutex), pthread_rwlock_wrlock(&rwlock), pthread_spin_lock(&spin_lock);
    dprintf(STDOUT_FILENO, "done\n");
    getchar();
    pthread_mutex_unlock(&mutex), pthread_rwlock_unlock(&rwlock), pthread_spin_unlock(&spin_lock);
    dprintf(STDOUT_FILENO, "done\n");
}

int main(int argc, char **argv) {
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    struct sockaddr_un path = {.sun_family = AF_UNIX};
    socklen_t size = sizeof address;
    pthread_t thread;
    prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY, 0, 0, 0);
    pthread_spin_init(&spin_lock, 0);
    listener = socket(argc > 1 ? AF_UNIX : AF_INET, SOCK_STREAM, 0), poller = epoll_create1(0);
    if (argc > 1) strcpy(path.sun_path, argv[1]);
    if (argc > 1) MUST(bind(listener, (void *)&path, sizeof path) == 0);
    else MUST(bind(listener, (void *)&address, size) == 0 && getsockname(listener, (void *)&address, &size) == 0);
    MUST(listen(listener, 16) == 0);
    watch(listener);
    MUST(pthread_create(&thread, NULL, serve, NULL) == 0);
    dprintf(STDOUT_FILENO, "%d\n", ntohs(address.sin_port));
    while (getchar() != EOF) hold_locks();
}
