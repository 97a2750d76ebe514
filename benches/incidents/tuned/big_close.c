// An event loop answers requests, and on a timer drops an old log segment that has already been deleted.
// True cause: that close() is the last reference to a large file, so the kernel frees all its pages while requests wait.
// says: retire_segment
// says: close|evict|truncate
#include "service.h"
#include <sys/epoll.h>
#include <sys/timerfd.h>

static int segments[3], kept, pair[2];

API int retire_segment(void) { return kept ? close(segments[--kept]) + 1 : 0; }

API int on_timer(int fd) {
    uint64_t ticks;
    return read(fd, &ticks, sizeof ticks) + retire_segment();
}

API int on_request(int fd) {
    int n;
    if (!take(fd, &n, sizeof n)) return 0;
    compute(20);
    give(fd, &n, sizeof n);
    return 1;
}

API void event_loop(void) {
    int events = epoll_create1(0), timer = timerfd_create(CLOCK_MONOTONIC, 0);
    timerfd_settime(timer, 0, &(struct itimerspec){{0, 450 * MS}, {0, 450 * MS}}, NULL);
    epoll_ctl(events, EPOLL_CTL_ADD, timer, &(struct epoll_event){EPOLLIN, {.fd = timer}});
    epoll_ctl(events, EPOLL_CTL_ADD, pair[0], &(struct epoll_event){EPOLLIN, {.fd = pair[0]}});
    for (struct epoll_event event;;) {
        if (epoll_wait(events, &event, 1, -1) < 1) continue;
        if (!(event.data.fd == timer ? on_timer(timer) : on_request(pair[0]))) return;
    }
}

static void *client(void *unused) {
    call_me("client");
    for (int n = 0, echo; n < 4000; n++, usleep(300)) TIMED((give(pair[1], &n, sizeof n), take(pair[1], &echo, sizeof echo)));
    close(pair[1]);
    return unused;
}

int main(void) {
    static char block[4096] = {1};
    for (; kept < 3; kept++) {
        segments[kept] = open("segment.log", O_WRONLY | O_CREAT | O_TRUNC, 0600);
        unlink("segment.log");
        for (int i = 0; i < 65536; i++) must(write(segments[kept], block, sizeof block) > 0);
    }
    socketpair(AF_UNIX, SOCK_STREAM, 0, pair);
    pthread_t thread;
    pthread_create(&thread, NULL, client, NULL);
    event_loop();
    pthread_join(thread, NULL);
    report();
}
