// A library tail-calls a function of the program through a lazily bound linkage table, so the first
// call goes by way of the loader.
// flags: -rdynamic
// calls: plugin_forward 10
// calls: host_target 10
// parent: host_target plugin_forward
#include <dlfcn.h>
#include <stdio.h>

static volatile int hits;

__attribute__((noinline, used)) int host_target(int n) { return hits += n; }

int main(int argc, char **argv) {
    void *library = argc > 1 ? dlopen(argv[1], RTLD_LAZY) : NULL;
    if (!library) return 2;
    int (*forward)(int) = (int (*)(int))dlsym(library, "plugin_forward");
    for (int i = 0; i < 10; i++) forward(i);
    printf("hits %d\n", hits);
}
