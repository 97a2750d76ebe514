// Requests that are marked with slowcall's header. Each span ends on another thread, and one is slow.
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "../../marks/slowcall.h"

struct job { slowcall_span span; int milliseconds; };

static void *finish(void *argument) {
    struct job *job = (struct job *)argument;
    if (job->milliseconds) usleep(1000 * job->milliseconds);
    SLOWCALL_SPAN_END(job->span, "checkout");
    return NULL;
}

int main(void) {
    for (int number = 0; number < 100; number++) {
        char id[32];
        snprintf(id, sizeof id, "request-%d, and no more", number);
        SLOWCALL_REQUEST_BEGIN(id, strchr(id, ',') - id);
        struct job job = {0, number == 70 ? 300 : 0};
        SLOWCALL_SPAN_BEGIN(job.span, "checkout");
        SLOWCALL_EVENT("cache_miss", -number);
        pthread_t thread;
        pthread_create(&thread, NULL, finish, &job);
        pthread_join(thread, NULL);
        SLOWCALL_REQUEST_END(id, strchr(id, ',') - id);
    }
}
