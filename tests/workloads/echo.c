// A server that answers each read with "ok". Usage: echo HOW [UNIX_PATH]
// It prints its port, and ends with its standard input. A request with "!" in it takes 300 ms.
//
// HOW is the way in which it serves a connection:
//   read, recv, readv, recvmsg   on a thread, with that function and its counterpart for writing
//   fork                         in a child process
//   fork-and-wait                the same, and the parent keeps the connection open until the child has ended
//   odd                          on a thread, with reads whose buffers must not be looked at
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <unistd.h>

#define KEEP __attribute__((noinline, used))
#define MUST(ok) do { if (!(ok)) { perror(#ok); exit(2); } } while (0)

enum { PAGE = 4096 };
static const char *how;
static int listener;

static int is(const char *name) { return !strcmp(how, name); }

// Each of these calls fails, or succeeds, without touching the memory that it is given.
static void pass_bad_pointers(int connection, char *bad) {
    int null = open("/dev/null", O_RDWR), other = socket(AF_INET, SOCK_STREAM, 0);
    MUST(write(null, bad, 100) == 100 && read(null, bad, 100) == 0);
    MUST(connect(other, (void *)bad, 16) == -1 && errno == EFAULT);
    MUST(read(-1, bad, 100) == -1 && readv(connection, (void *)bad, 1) == -1 && errno == EFAULT);
    MUST(recv(connection, bad, 1, MSG_TRUNC | MSG_PEEK) >= 0);
    close(null), close(other);
}

// The request ends at the very end of a page, behind which nothing may be read.
static long read_to_edge(int connection, char *bad, char **at) {
    pass_bad_pointers(connection, bad);
    long size = recv(connection, bad - PAGE, PAGE, MSG_PEEK);
    return size > 0 ? read(connection, *at = bad - size, size) : size;
}

KEEP void back_off(void) { usleep(300000); __asm__ volatile(""); }

KEEP void answer(int connection, const char *request, long size) {
    struct iovec reply = {"ok", 2};
    if (memchr(request, '!', size)) back_off();
    MUST(2 == (is("recv")      ? send(connection, "ok", 2, 0)
               : is("readv")   ? writev(connection, &reply, 1)
               : is("recvmsg") ? sendmsg(connection, &(struct msghdr){.msg_iov = &reply, .msg_iovlen = 1}, 0)
                               : write(connection, "ok", 2)));
}

static void *serve(void *argument) {
    int connection = (long)argument;
    char *buffer = mmap(NULL, 2 * PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), *at = buffer;
    MUST(mprotect(buffer + PAGE, PAGE, PROT_NONE) == 0);
    struct iovec vector = {buffer, PAGE};
    for (;;) {
        long size = is("recv")      ? recv(connection, buffer, PAGE, 0)
                    : is("readv")   ? readv(connection, &vector, 1)
                    : is("recvmsg") ? recvmsg(connection, &(struct msghdr){.msg_iov = &vector, .msg_iovlen = 1}, 0)
                    : is("odd")     ? read_to_edge(connection, buffer + PAGE, &at)
                                    : read(connection, buffer, PAGE);
        if (size <= 0) break;
        answer(connection, at, size);
    }
    // libuv closes this way. The file then gets the connection's number, and its reads and writes are no request.
    syscall(SYS_close, connection);
    int file = open("/dev/zero", O_RDWR);
    MUST(read(file, buffer, 10) == 10 && write(file, buffer, 10) == 10 && close(file) == 0);
    return NULL;
}

static void *accept_all(void *unused) {
    for (pthread_t thread;;) {
        long connection = is("recv") ? accept4(listener, NULL, NULL, SOCK_CLOEXEC) : accept(listener, NULL, NULL);
        MUST(connection >= 0);
        if (!is("fork") && !is("fork-and-wait")) MUST(pthread_create(&thread, NULL, serve, (void *)connection) == 0);
        else if (!fork()) serve((void *)connection), _exit(0);
        else is("fork") ? 0 : wait(NULL), close(connection);
    }
    return unused;
}

int main(int argc, char **argv) {
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    struct sockaddr_un path = {.sun_family = AF_UNIX};
    socklen_t size = sizeof address;
    pthread_t thread;
    how = argv[1];
    prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY, 0, 0, 0);
    signal(SIGCHLD, SIG_IGN);
    listener = socket(argc > 2 ? AF_UNIX : AF_INET, SOCK_STREAM, 0);
    if (argc > 2) strcpy(path.sun_path, argv[2]);
    if (argc > 2) MUST(bind(listener, (void *)&path, sizeof path) == 0);
    else MUST(bind(listener, (void *)&address, size) == 0 && getsockname(listener, (void *)&address, &size) == 0);
    MUST(listen(listener, 16) == 0 && pthread_create(&thread, NULL, accept_all, NULL) == 0);
    dprintf(STDOUT_FILENO, "%d\n", ntohs(address.sin_port));
    while (getchar() != EOF) {}
}
