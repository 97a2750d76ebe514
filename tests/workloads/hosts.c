// A front end that asks its leaves for each request, and the leaves.
//
//     hosts leaf ADDRESS PORT SLOW       request number SLOW finds the table locked for 300 ms
//     hosts front COUNT IDS PORT ADDRESS...
//
// IDS is `traceparent`, `same` for one id on all legs, or `unmarked` for that without marking the subrequests.
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <poll.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "../../marks/slowcall.h"

#define NAMED __attribute__((noinline))
enum { MAX_LEAVES = 8 };
struct message { int number; char id[60]; };

static pthread_mutex_t table = PTHREAD_MUTEX_INITIALIZER;
static sem_t wanted, locked;
static volatile int entries;

static struct sockaddr_in address_of(const char *address, const char *port) {
    return (struct sockaddr_in){.sin_family = AF_INET, .sin_port = htons(atoi(port)), .sin_addr = {inet_addr(address)}};
}

NAMED void compact_table(void) {
    pthread_mutex_lock(&table);
    sem_post(&locked);
    usleep(300000);
    pthread_mutex_unlock(&table);
    entries = 0;
}

static void *compactor(void *unused) {
    pthread_setname_np(pthread_self(), "compactor");
    sem_wait(&wanted);
    compact_table();
    return unused;
}

NAMED void lookup_entry(void) {
    pthread_mutex_lock(&table);
    for (int step = 0; step < 2000; step++) entries++;
    pthread_mutex_unlock(&table);
    entries = 0;
}

NAMED void serve(const struct message *message, int is_slow) {
    SLOWCALL_REQUEST_BEGIN(message->id, strlen(message->id));
    if (is_slow) sem_post(&wanted), sem_wait(&locked);
    lookup_entry();
    SLOWCALL_REQUEST_END(message->id, strlen(message->id));
}

static int leaf(char **words) {
    pthread_t thread;
    sem_init(&wanted, 0, 0), sem_init(&locked, 0, 0);
    pthread_create(&thread, NULL, compactor, NULL);
    struct sockaddr_in address = address_of(words[0], words[1]);
    int listener = socket(AF_INET, SOCK_STREAM, 0);
    if (bind(listener, (struct sockaddr *)&address, sizeof address) || listen(listener, 1)) return perror("leaf"), 1;
    int front = accept(listener, NULL, NULL);
    for (struct message message; recv(front, &message, sizeof message, MSG_WAITALL) == sizeof message;) {
        serve(&message, message.number == atoi(words[2]));
        send(front, "k", 1, 0);
    }
    return 0;
}

NAMED void fan_out(int number, const char *ids, struct pollfd *leaves, int count) {
    struct message legs[1 + MAX_LEAVES];
    for (int leg = 0; leg <= count; leg++) {
        legs[leg] = (struct message){.number = number};
        if (strcmp(ids, "traceparent")) sprintf(legs[leg].id, "order-%d", number);
        else sprintf(legs[leg].id, "00-5107ca11%024x-%016x-01", number, 16 * number + leg + 1);
    }
    int marks = strcmp(ids, "unmarked");
    SLOWCALL_REQUEST_BEGIN(legs[0].id, strlen(legs[0].id));
    for (int leg = 1; leg <= count; leg++) {
        if (marks) SLOWCALL_SUBREQUEST_BEGIN(legs[leg].id, strlen(legs[leg].id));
        send(leaves[leg - 1].fd, &legs[leg], sizeof legs[leg], 0);
    }
    for (int awaited = count; awaited && poll(leaves, count, -1) > 0;) {
        for (int leg = 1; leg <= count; leg++) {
            char reply;
            if (!leaves[leg - 1].revents) continue;
            if (recv(leaves[leg - 1].fd, &reply, 1, 0) != 1) exit(1);
            if (marks) SLOWCALL_SUBREQUEST_END(legs[leg].id, strlen(legs[leg].id));
            awaited--;
        }
    }
    SLOWCALL_REQUEST_END(legs[0].id, strlen(legs[0].id));
}

static int front(char **words, int count) {
    struct pollfd leaves[MAX_LEAVES];
    for (int leaf = 0; leaf < count; leaf++) {
        struct sockaddr_in address = address_of(words[3 + leaf], words[2]);
        for (int attempt = 0;; attempt++) {
            leaves[leaf] = (struct pollfd){socket(AF_INET, SOCK_STREAM, 0), POLLIN, 0};
            if (!connect(leaves[leaf].fd, (struct sockaddr *)&address, sizeof address)) break;
            if (attempt == 6000) return perror("front"), 1;
            close(leaves[leaf].fd), usleep(10000);
        }
    }
    for (int number = 0; number < atoi(words[0]); number++) fan_out(number, words[1], leaves, count), usleep(1000);
    return 0;
}

int main(int argc, char **argv) {
    if (argc == 5 && !strcmp(argv[1], "leaf")) return leaf(argv + 2);
    return argc > 5 && argc <= 5 + MAX_LEAVES ? front(argv + 2, argc - 5) : 2;
}
