// Calls with known arguments, results and USDT hits. Usage: orders [THREADS]
// Each thread places a thousand orders. With "serve" it does so for each line of input, and says whether its
// tracepoint is on. With "confined" it first takes on a seccomp filter that kills it for reading its own memory.
#define _GNU_SOURCE
#define _SDT_HAS_SEMAPHORES 1
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/sdt.h>
#include <sys/syscall.h>
#include <unistd.h>
#define KEEP __attribute__((noipa, used))
#define SEMAPHORE __attribute__((section(".probes"))) volatile unsigned short

SEMAPHORE shop_order_semaphore, shop_shapes_semaphore;
long stock = 77;

// Order 500 has a key that points nowhere, which the program itself never reads.
KEEP long place_order(long id, const char *key) {
    if (shop_order_semaphore) DTRACE_PROBE3(shop, order, id, (int)-id, key);
    return 3 * id;
}
KEEP long forward_order(long id) { return place_order(id, "forwarded"); }
KEEP const char *echo(const char *text) { return text; }
KEEP int mixed(double price, int count, unsigned char flag, short a, long b, long c, long d, long last) {
    return price > 0 ? count + flag + a + b + c + d + last : 0;
}
KEEP int descend(int depth) {
    volatile int below = depth ? descend(depth - 1) : 0;
    return below + 1;
}
KEEP void shapes(long *nowhere) {
    volatile char local = -3;
    __asm__ volatile(STAP_PROBE_ASM(shop, shapes, -4@$-5 -1@%0 8@stock(%%rip) 8@8(%1)) : : "m"(local), "r"(nowhere));
}
KEEP void wait_for(const char *what, int milliseconds) { if (what) usleep(1000 * milliseconds); __asm__ volatile(""); }

static void *place_all(void *total) {
    for (long id = 0; id < 1000; id++) {
        char key[32];
        snprintf(key, sizeof key, "key-%ld", id);
        __sync_fetch_and_add((long *)total, place_order(id, id == 500 ? (char *)8 : key));
    }
    return NULL;
}

static void confine(void) {
    struct sock_filter filter[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_process_vm_readv, 0, 1),
        BPF_STMT(BPF_RET, SECCOMP_RET_KILL_PROCESS),
        BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW),
    };
    struct sock_fprog program = {4, filter};
    if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) || prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program)) exit(2);
}

static void texts(void) {
    char *page = mmap(NULL, 8192, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    munmap(page + 4096, 4096);
    memset(page, 'x', 4096);
    echo(""), echo(page), echo(page + 4090), echo("\"\033[2J\xff");
    page[4095] = 0;
    echo(page + 4090), echo(page + 4095 - 256);
}

int main(int argc, char **argv) {
    const char *way = argc > 1 ? argv[1] : "1";
    long total = 0;
    prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY, 0, 0, 0);
    if (strstr(way, "confined")) echo("before"), confine();
    if (strstr(way, "serve")) {
        dprintf(STDOUT_FILENO, "ready\n");
        for (char line[64]; fgets(line, sizeof line, stdin);) {
            place_all(&total);
            for (int i = 0; i < 30; i++) wait_for(NULL, 0);
            if (atoi(line)) wait_for("the warehouse", atoi(line));
            dprintf(STDOUT_FILENO, "%s\n", shop_order_semaphore ? "on" : "off");
        }
        return 0;
    }
    pthread_t threads[64];
    for (int i = 1; i < atoi(way); i++) pthread_create(&threads[i], NULL, place_all, &total);
    place_all(&total);
    for (int i = 1; i < atoi(way); i++) pthread_join(threads[i], NULL);
    texts(), shapes(NULL), descend(300), mixed(1.5, -2, 200, -4, 5, 6, 7, 8), forward_order(0);
    printf("%ld\n", total);
}
