// Coroutines throw, and are suspended by a destructor while the exception unwinds through them. Meanwhile the others
// and the scheduler throw and catch. The last resumption makes `suspend` itself throw.
//
// -DDIRECT: no function of the scheduler is open while a coroutine runs.
// -DIN_FRAME: the stacks lie in the frame of `main`.
// -DBY_HAND: the switch is written in assembly.
#include <ucontext.h>
#define KEEP extern "C" __attribute__((noinline, used))
#define INLINE static inline __attribute__((always_inline))
#define TASKS 3
#define ROUNDS 10
#define STACK (32 << 10)

static char (*stacks)[STACK];
static int current, finished;
static volatile int sink, cancelled;

KEEP void body();

#ifdef BY_HAND
static void *home, *tasks[TASKS];
extern "C" void switch_stacks(void **from, void *to);
__asm__(".text; .globl switch_stacks; .type switch_stacks, @function; .p2align 4; switch_stacks:"
        "push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15; mov %rsp, (%rdi); mov %rsi, %rsp;"
        "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; ret; .size switch_stacks, . - switch_stacks");
#define ENTER(task) switch_stacks(&home, tasks[task])
#define LEAVE(task) switch_stacks(&tasks[task], home)
static void prepare(int task) {
    void **top = (void **)(stacks[task] + STACK);
    top[-2] = (void *)body;
    tasks[task] = top - 8;
}
#else
static ucontext_t home, tasks[TASKS];
#define ENTER(task) swapcontext(&home, &tasks[task])
#define LEAVE(task) swapcontext(&tasks[task], &home)
static void prepare(int task) {
    getcontext(&tasks[task]);
    tasks[task].uc_stack = {stacks[task], 0, STACK};
    makecontext(&tasks[task], body, 0);
}
#endif

KEEP void suspend() {
    LEAVE(current);
    if (cancelled) throw 'c';
}

KEEP void before() { sink++; }
KEEP void after() { sink++; }
KEEP void cleanup() {
    before();
    suspend();
    after();
    sink++;
}

struct Guard {
    __attribute__((always_inline)) ~Guard() { cleanup(); }
};

KEEP void thrower() {
    if (sink >= 0) throw 1;
}
KEEP void middle() {
    Guard guard;
    thrower();
    sink++;
}

KEEP void recovered() { sink++; }
KEEP void attempt() {
    try {
        middle();
    } catch (int) {
    }
    recovered();
    sink++;
}

KEEP void last_words() { sink++; }
KEEP void linger() {
    try {
        suspend();
    } catch (char) {
    }
    last_words();
    sink++;
}

KEEP void body() {
    for (int i = 0; i < ROUNDS; i++) attempt();
    linger();
    finished++;
    for (;;) LEAVE(current);
}

KEEP void own_throw() {
    if (sink >= 0) throw 2;
}
KEEP void between() {
    try {
        own_throw();
    } catch (int) {
    }
    sink++;
}

#ifdef DIRECT
INLINE
#else
KEEP
#endif
void resume(int task) {
    current = task;
    ENTER(task);
    sink++;
}

int main() {
#ifdef IN_FRAME
    alignas(16) char room[TASKS][STACK];
#else
    alignas(16) static char room[TASKS][STACK];
#endif
    stacks = room;
    for (int task = 0; task < TASKS; task++) prepare(task);
    for (int round = 0; round < ROUNDS + 2; round++) {
        cancelled = round > ROUNDS;
        for (int task = 0; task < TASKS; task++) {
            resume(task);
            between();
        }
    }
    return finished != TASKS;
}
