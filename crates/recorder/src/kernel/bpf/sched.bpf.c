// Measures the off-CPU time and the block I/O of the traced threads, from the scheduler's and the block layer's
// tracepoints. Of any other task, it records only that it woke a traced thread or ran in its place. From the network's
// tracepoints it learns how long the bytes that a traced thread reads have lain in their socket, and which connection
// that is.
//
// Each traced thread has a `struct thread`, which the tracepoints fill in as the thread goes through a wait. Every wait
// goes into the histograms. A long wait also becomes an event in the ring, and short waits are reported as sums.
//
//             sched_switch              sched_waking                 sched_switch
//   running -------|...... asleep ...........|..... in the run queue .....|------- running
//               off_at                   woken_at                   histograms, and an event
//
// `scripts/build-bpf` compiles this file to sched.bpf.o. It includes no header, so that the object depends on nothing
// but the compiler. The object loads from Linux 5.10 on: the verifier skips a branch that `EXISTS` or a similar macro
// rules out, and so never sees a newer helper in it.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

#define SEC(name) __attribute__((section(name), used))
#define INLINE static inline __attribute__((always_inline))
#define EXISTS(field) __builtin_preserve_field_info(field, 2)
#define TYPE_EXISTS(type) __builtin_preserve_type_info(*(type *)0, 0)
#define SIZE_OF(type) __builtin_preserve_type_info(*(type *)0, 1)
#define HELPER_EXISTS(name) __builtin_preserve_enum_value(*(enum bpf_func_id *)name, 0)
// Hides where a value came from, so that the compiler keeps the check or the load that the verifier must see.
#define OPAQUE(value) asm volatile("" : "+r"(value))

char LICENSE[] SEC("license") = "Dual MIT/GPL";

// The kernel's helpers, by their numbers.
static void *(*const map_lookup)(void *map, const void *key) = (void *)1;
static long (*const map_update)(void *map, const void *key, const void *value, u64 flags) = (void *)2;
static long (*const map_delete)(void *map, const void *key) = (void *)3;
static u64 (*const ktime_ns)(void) = (void *)5;
static u64 (*const current_pid_tgid)(void) = (void *)14;
static struct task_struct *(*const current_task)(void) = (void *)35;  // untyped, so it needs READ
static long (*const read_kernel)(void *to, u32 size, const void *from) = (void *)113;
static long (*const read_kernel_string)(void *to, u32 size, const void *from) = (void *)115;
static u64 (*const jiffies)(void) = (void *)118;
static void *(*const ring_reserve)(void *ring, u64 size, u64 flags) = (void *)131;
static void (*const ring_submit)(void *event, u64 flags) = (void *)132;
static u64 (*const ring_query)(void *ring, u64 what) = (void *)134;
static long (*const task_stack)(void *task, void *to, u32 size, u64 flags) = (void *)141;
static struct task_struct *(*const typed_current_task)(void) = (void *)158;
static struct pt_regs *(*const task_registers)(void *task) = (void *)175;
enum bpf_func_id { BPF_FUNC_task_pt_regs = 175 };  // since Linux 5.15; typed_current_task is there since 5.11

// Reads a field through a pointer that the verifier doesn't know. A bad pointer gives zero.
#define READ(field) ({ __typeof__(field) value_ = 0; read_kernel(&value_, sizeof value_, &(field)); value_; })

// The kernel's types, with only the fields that are used. The loader finds their real offsets (CO-RE).
#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)
struct pt_regs { unsigned long di, si, dx, orig_ax; };
struct ns_common { u32 inum; };
struct pid_namespace { struct ns_common ns; };
struct upid { int nr; struct pid_namespace *ns; };
struct pid { u32 level; struct upid numbers[1]; };
struct cfs_rq { int throttle_count; };
struct sched_entity { u64 sum_exec_runtime, prev_sum_exec_runtime; struct cfs_rq *cfs_rq; };
struct inode { u16 i_mode; unsigned long i_ino; };
struct qstr { const u8 *name; };
struct dentry { struct qstr d_name; };
struct path { struct dentry *dentry; };
struct file { struct inode *f_inode; void *private_data; struct path f_path; };
struct fdtable { u32 max_fds; struct file **fd; };
struct files_struct { struct fdtable *fdt; };
struct in6_addr { int unused; };
struct sock_common {
    u32 skc_daddr, skc_rcv_saddr, skc_hash;
    u16 skc_dport, skc_num, skc_family;
    u8 skc_state;
    struct in6_addr skc_v6_daddr, skc_v6_rcv_saddr;
};
struct sk_buff_head { u32 qlen; };
struct sock { struct sock_common __sk_common; struct sk_buff_head sk_receive_queue; };
struct inet_connection_sock { struct { u32 lrcvtime; } icsk_ack; };
struct tcp_sock { u64 bytes_received, bytes_acked; u32 rcv_nxt, copied_seq, snd_una, write_seq; };
struct unix_sock { void *addr; };
struct socket { struct sock *sk; };
struct bio { struct bio *bi_next; void *bi_private; };
struct bio_list { struct bio *head; };
struct request { struct bio *bio; };
struct trace_event_raw_block_bio_queue { u32 dev; };
typedef struct { int counter; } atomic_t;
struct signal_struct { atomic_t live; };
struct task_struct___before_5_14 { long state; };
struct task_struct {
    u32 __state, flags, in_iowait : 1;
    int pid, tgid;
    _Bool throttled;
    char comm[16];
    void *stack;
    struct sched_entity se;
    struct task_struct *group_leader;
    struct pid *thread_pid;
    struct files_struct *files;
    struct signal_struct *signal;
    struct bio_list *bio_list;
};
#pragma clang attribute pop

// The kernel's constants. THREAD_SIZE and the numbers of the system calls are those of x86-64.
enum { HASH = 1, ARRAY = 2, PERCPU_ARRAY = 6, LRU_HASH = 9, RINGBUF = 27, NO_WAKEUP = 1, UNREAD_BYTES = 0 };
enum { TASK_UNINTERRUPTIBLE = 2, TASK_DEAD = 0x80, PF_KTHREAD = 0x200000, THREAD_SIZE = 16384 };
enum { AF_UNIX = 1, AF_INET = 2, AF_INET6 = 10, TCP_ESTABLISHED = 1, TCP_SYN_SENT = 2 };
enum { S_IFMT = 0170000, S_IFSOCK = 0140000, SYS_FUTEX = 202, SYS_EPOLL_WAIT = 232 };

// The loader sets these. All times in this file are in nanoseconds.
const volatile u32 pid_namespace = 0;  // the inode of the recorder's PID namespace, or zero for the initial one
const volatile u32 follows_forks = 0;  // whether the children of a traced process are traced
const volatile u64 min_listed_wait = 0, min_listed_io = 0;  // a shorter wait or block I/O gets no event of its own
const volatile u64 ring_bytes = 0;

// Waits that are too short to list are summed over this long, and reported if they come to a tenth of it.
#define SHORT_WAITS_PERIOD 10000000
// Walking a kernel stack takes microseconds, so only a sleep this long gets one. Less will do if it is uninterruptible.
#define MIN_WAIT_FOR_STACK 20000000
#define MIN_D_STATE_FOR_STACK 1000000
// Of the bios that were merged into one request, this many are timed.
#define MAX_MERGED_BIOS 1024
// Bytes that have lain in a Unix socket for less than this get no event.
#define MIN_UNIX_QUEUE_TIME 1000000
// A busy connection is described anew after two to the power of this many jiffies, since the recorder can miss an event.
#define DESCRIPTION_PERIOD_BITS 7
#define DESCRIBED_CONNECTIONS 4096
// A task's id is looked for in this many levels of nested PID namespaces, counting the initial one.
#define MAX_PID_LEVELS 8

// raw.rs repeats the types below. Their ids are those of the recorder's PID namespace.

// Any task, traced or not. An empty name means that there is none.
struct task { u32 pid, tid; char name[16]; };

// How a thread left its CPU. D_STATE is uninterruptible sleep, and THROTTLED means that its cgroup had no quota left.
enum { PREEMPTED = 1, IN_IOWAIT = 2, THROTTLED = 4, D_STATE = 8 };
struct thread {
    u64 off_at;  // when it left its CPU, or zero while it runs
    u64 woken_at;
    u64 short_since;  // the start of the period over which the next two fields sum its short waits
    u32 short_asleep, short_ready;
    u32 pid, tid, flags, padding;
    struct task waker;
    struct task ran_instead;  // the task that had the CPU while this thread was in the run queue
    struct task_struct *preempter;  // the one that took the CPU from it, if any. It may have been freed since
    u64 preempter_runtime;          // that task's CPU time until then
};

enum { EVENT_OFF_CPU, EVENT_SHORT_WAITS, EVENT_BLOCK_IO, EVENT_TCP_READ, EVENT_UNIX_READ, EVENT_CONNECT, EVENT_STREAM };
// A TCP socket as a read leaves it. The sequence numbers are those from which `bytes_received` and `bytes_acked` count.
struct stream {
    u64 bytes_received, bytes_written;
    u32 first_received, first_acked;
    u8 local_address[16];
    u16 local_port, has_unread;
};
struct event {
    u32 kind;
    u32 inode_mode;        // of the descriptor in the system call's first argument, or zero if there is none
    u64 time;              // when the wait, the period or the block I/O ended
    struct thread thread;  // a block I/O sets only the ids, and `off_at` to the time of its submission
    // The other fields are set for a sleep. The last four kinds set the ids and the descriptor in `arguments[0]`. A
    // connect also sets the peer, and a read `arguments[1]` to the bytes' age: in jiffies for TCP, else in nanoseconds.
    // Its `arguments[2]` says whether the other end has hung up. EVENT_STREAM sets the peer and `stream`.
    u64 syscall, arguments[3], inode;
    u16 address_family;  // zero unless the descriptor is a socket
    u16 peer_port;       // in network byte order
    u8 peer_address[16];
    char file_name[44];    // the last part of the path
    union {
        u64 kernel_stack[16];  // ended by a zero, unless it is full
        struct stream stream;
    };
};

// The first three are in the order of `KernelLatency` in Rust.
enum { RUN_QUEUE, OFF_CPU, BLOCK_IO, HISTOGRAMS, BUCKETS = 496 };
struct histogram { u64 total, longest, lost, counts[BUCKETS]; };

// A bio that was submitted and has not completed. Its `bi_private` tells it from a later bio at the same address.
struct pending_bio { u64 time, bi_private; u32 pid, tid; };

#define MAP(name, kind, key_type, value_type, entries) \
    struct { int (*type)[kind]; int (*max_entries)[entries]; key_type *key; value_type *value; } name SEC(".maps")
// The traced processes, by their ids in the recorder's PID namespace.
MAP(processes, HASH, u32, u32, 8192);
// Their threads, by their ids in the initial PID namespace.
MAP(threads, HASH, u32, struct thread, 16384);
// Their pending bios, by address. An LRU map would silently evict the slowest I/O, and on a machine with many CPUs it
// would do so long before it is full.
MAP(bios, HASH, u64, struct pending_bio, 16384);
// The names of the Unix sockets that they have read from, by address. An accepted socket shares its listener's name.
MAP(unix_names, LRU_HASH, u64, u32, 1024);
// Since when each socket of such a name has had unread bytes, by the socket's address.
MAP(unread_since, LRU_HASH, u64, u64, 16384);
// By the hash of a TCP connection that they have read from: that hash, and when it was last described.
MAP(described, ARRAY, u32, u64, DESCRIBED_CONNECTIONS);
MAP(histograms, PERCPU_ARRAY, u32, struct histogram, HISTOGRAMS);
struct { int (*type)[RINGBUF]; int (*max_entries)[4096]; } events SEC(".maps");  // resized to `ring_bytes`

// A task's id in the recorder's PID namespace. Zero if the task is outside that namespace, or has been reaped.
INLINE u32 id_in_namespace(struct task_struct *task) {
    struct pid *pid = READ(task->thread_pid);
    u32 deepest = READ(pid->level);
    for (u32 level = 1; level < MAX_PID_LEVELS && level <= deepest; level++) {
        struct upid *number = (void *)pid->numbers + level * SIZE_OF(struct upid);
        struct pid_namespace *namespace = READ(number->ns);
        if (READ(namespace->ns.inum) == pid_namespace) return READ(number->nr);
    }
    return 0;
}

// The ids of a tracepoint's argument and of the current task, in the recorder's PID namespace.
INLINE u32 tid_of(struct task_struct *task) { return pid_namespace ? id_in_namespace(task) : task->pid; }
INLINE u32 pid_of(struct task_struct *task) { return pid_namespace ? id_in_namespace(task->group_leader) : task->tgid; }
INLINE u32 current_tid(void) { return pid_namespace ? id_in_namespace(current_task()) : current_pid_tgid(); }

INLINE u32 current_pid(void) {
    return pid_namespace ? id_in_namespace(READ(current_task()->group_leader)) : current_pid_tgid() >> 32;
}

INLINE int is_traced(u32 pid) { return map_lookup(&processes, &pid) != 0; }

INLINE void describe_task(struct task *to, struct task_struct *task) {
    to->pid = pid_of(task);
    to->tid = tid_of(task);
    read_kernel(to->name, sizeof to->name, task->comm);
}

INLINE u32 state_of(struct task_struct *task) {
    return EXISTS(task->__state) ? task->__state : READ(((struct task_struct___before_5_14 *)task)->state);
}

// For kernels without `task_registers`. There, the registers with which a task entered the kernel are at the very top
// of its kernel stack.
INLINE struct pt_regs *saved_user_registers(struct task_struct *task) {
    return READ(task->stack) + THREAD_SIZE - SIZE_OF(struct pt_regs);
}

#define USER_REGISTER(task, typed_task, name) \
    (HELPER_EXISTS(BPF_FUNC_task_pt_regs) ? task_registers(typed_task)->name : READ(saved_user_registers(task)->name))

INLINE void clear_task(struct task *task) { task->name[0] = 0; }

INLINE void add_to_histogram(u32 latency, u64 time) {
    struct histogram *histogram = map_lookup(&histograms, &latency);
    if (!histogram) return;
    // This must agree with `bucket_of` in histogram.rs.
    u64 rest = time, shift = 0;
    for (int step = 32; step; step /= 2)
        if (rest >> step >= 8) rest >>= step, shift += step;
    u64 bucket = 8 * shift + rest;
    OPAQUE(bucket);
    if (bucket < BUCKETS) histogram->counts[bucket]++;
    histogram->total += time;
    if (time > histogram->longest) histogram->longest = time;
}

// Counts a wait or a block I/O that will be missing from the histogram or from the ring.
INLINE void count_lost(u32 latency) {
    struct histogram *histogram = map_lookup(&histograms, &latency);
    if (histogram) histogram->lost++;
}

// Returns null, and counts the loss, if the ring is full.
INLINE struct event *reserve_event(u32 kind, u64 now) {
    // `ring_reserve` takes a lock that all CPUs share. It isn't called while the ring is full, so that the CPUs
    // take the lock no more often than the recorder reads an event.
    int has_room = ring_query(&events, UNREAD_BYTES) + 2 * sizeof(struct event) < ring_bytes;
    struct event *event = has_room ? ring_reserve(&events, sizeof *event, 0) : 0;
    if (!event) return count_lost(kind == EVENT_BLOCK_IO ? BLOCK_IO : OFF_CPU), event;
    event->kind = kind;
    event->time = now;
    event->inode_mode = event->address_family = event->kernel_stack[0] = 0;
    return event;
}

// `in_iowait` is a bit field. The loader supplies its byte offset (0), its size (1) and the shifts that extract it
// (4 and 5).
INLINE int is_in_iowait(struct task_struct *task) {
    u64 word = 0;
    void *at = (void *)task + __builtin_preserve_field_info(task->in_iowait, 0);
    read_kernel(&word, __builtin_preserve_field_info(task->in_iowait, 1) & 15 ?: 1, at);
    return word << __builtin_preserve_field_info(task->in_iowait, 4) >>
           __builtin_preserve_field_info(task->in_iowait, 5);
}

// Newer kernels throttle each task on its way back to user space, and older ones throttle its whole run queue.
INLINE int is_throttled(struct task_struct *task) {
    if (EXISTS(task->throttled)) return task->throttled;
    if (EXISTS(task->se.cfs_rq) && EXISTS(task->se.cfs_rq->throttle_count)) return task->se.cfs_rq->throttle_count > 0;
    return 0;
}

INLINE void describe_peer(struct event *event, struct sock *sock) {
    event->address_family = READ(sock->__sk_common.skc_family);
    event->peer_port = READ(sock->__sk_common.skc_dport);
    if (event->address_family == AF_INET) read_kernel(event->peer_address, 4, &sock->__sk_common.skc_daddr);
    if (event->address_family == AF_INET6 && EXISTS(sock->__sk_common.skc_v6_daddr))
        read_kernel(event->peer_address, 16, &sock->__sk_common.skc_v6_daddr);
}

// Takes the first argument of the task's system call for a descriptor, and describes its file or socket in the event.
INLINE void describe_descriptor(struct event *event, struct task_struct *task) {
    struct fdtable *table = task->files->fdt;
    u32 descriptor = event->arguments[0];
    if (descriptor >= READ(table->max_fds)) return;
    struct file **slots = READ(table->fd), *file = READ(slots[descriptor]);
    struct inode *inode = READ(file->f_inode);
    event->inode_mode = READ(inode->i_mode);
    event->inode = READ(inode->i_ino);
    if ((event->inode_mode & S_IFMT) != S_IFSOCK) {
        struct dentry *entry = READ(file->f_path.dentry);
        read_kernel_string(event->file_name, sizeof event->file_name, READ(entry->d_name.name));
        return;
    }
    struct socket *socket = READ(file->private_data);
    describe_peer(event, READ(socket->sk));
}

// Sends the event for a long wait that ends now. For a sleep, it adds the system call and perhaps the kernel stack,
// unless `task` is null.
INLINE void report_wait(struct thread *thread, struct task_struct *task, u64 now) {
    struct event *event = reserve_event(EVENT_OFF_CPU, now);
    if (!event) return;
    event->thread = *thread;
    event->syscall = -1;
    if (task && !(thread->flags & PREEMPTED)) {
        u64 syscall = event->syscall = USER_REGISTER(task, task, orig_ax);
        event->arguments[0] = USER_REGISTER(task, task, di);
        event->arguments[1] = USER_REGISTER(task, task, si);
        event->arguments[2] = USER_REGISTER(task, task, dx);
        if ((int)syscall >= 0 && syscall != SYS_FUTEX && syscall != SYS_EPOLL_WAIT) describe_descriptor(event, task);
        if (now - thread->off_at >= (thread->flags & D_STATE ? MIN_D_STATE_FOR_STACK : MIN_WAIT_FOR_STACK))
            task_stack(task, event->kernel_stack, sizeof event->kernel_stack, 0);
    }
    ring_submit(event, NO_WAKEUP);
}

// Adds a wait to the thread's sums. If their period is over, it first reports them and starts a new period.
INLINE void add_short_wait(struct thread *thread, u64 now, u64 off, u64 ready) {
    if (thread->off_at - thread->short_since >= SHORT_WAITS_PERIOD) {
        int is_worth_reporting = thread->short_asleep + thread->short_ready >= SHORT_WAITS_PERIOD / 10;
        struct event *event = is_worth_reporting ? reserve_event(EVENT_SHORT_WAITS, now) : 0;
        if (event) {
            event->thread = *thread;
            event->time = thread->short_since + SHORT_WAITS_PERIOD;
            ring_submit(event, NO_WAKEUP);
        }
        thread->short_since = thread->off_at;
        thread->short_asleep = thread->short_ready = 0;
    }
    thread->short_asleep += off - ready;
    thread->short_ready += ready;
}

// For how long a task that leaves its CPU has had it. For a real-time task it is too long.
INLINE u64 timeslice(struct task_struct *task) { return task->se.sum_exec_runtime - task->se.prev_sum_exec_runtime; }

// For how long the task that preempted a thread has run since. Zero if none did, or its memory is another task's by now.
INLINE u64 preempter_time(struct thread *thread, u64 ready) {
    struct task_struct *task = thread->preempter;
    u64 time = READ(task->se.sum_exec_runtime) - thread->preempter_runtime;
    return task && time < 2 * ready ? time : 0;
}

INLINE struct thread *add_thread(struct task_struct *task) {
    u32 key = task->pid;
    struct thread fresh = {.pid = pid_of(task), .tid = tid_of(task)};
    if (map_update(&threads, &key, &fresh, 0)) count_lost(OFF_CPU);
    return map_lookup(&threads, &key);
}

// Ends a thread's wait. `task` and `previous`, which had the CPU before it, are null if that end has long passed.
INLINE void end_wait(struct thread *thread, struct task_struct *task, struct task_struct *previous, u64 now) {
    // A wake-up can come while the thread is still on its way to sleep.
    if (thread->flags & PREEMPTED || thread->woken_at < thread->off_at) thread->woken_at = thread->off_at;
    if (thread->woken_at > now) thread->woken_at = now;
    u64 off = now - thread->off_at, ready = now - thread->woken_at;
    add_to_histogram(OFF_CPU, off);
    add_to_histogram(RUN_QUEUE, ready);
    if (off < min_listed_wait) {
        add_short_wait(thread, now, off, ready);
    } else {
        // `ran_instead` has the task that preempted this thread, if any. The task that ran just before this thread is
        // blamed in its place if it had more of the wait.
        if (previous && previous->pid && ready >= min_listed_wait) {
            u64 first = preempter_time(thread, ready);
            if (first < ready / 2 && first <= timeslice(previous)) describe_task(&thread->ran_instead, previous);
        }
        report_wait(thread, task, now);
        clear_task(&thread->waker);
    }
    thread->off_at = 0;
}

// Some kernels now and then run no program for a switch. If that gave the task its CPU, its last wait seems to go on
// when it leaves the CPU again. The wait really ended as its timeslice began.
INLINE void end_missed_wait(struct thread *thread, struct task_struct *task, u64 now) {
    u64 earliest = thread->woken_at > thread->off_at ? thread->woken_at : thread->off_at, ran = timeslice(task);
    end_wait(thread, 0, 0, earliest + ran < now ? now - ran : earliest);
}

// Begins the wait of a task that leaves its CPU, if it is traced. The time goes to `now`, which spares `switch_in` a
// read of the clock.
INLINE void switch_out(struct task_struct *task, struct task_struct *next, int is_preempted, u64 *now) {
    u32 key = task->pid, state = state_of(task);
    if (state & TASK_DEAD) {
        map_delete(&threads, &key);
        return;
    }
    struct thread *thread = map_lookup(&threads, &key);
    if (!thread && (!is_traced(pid_of(task)) || !(thread = add_thread(task)))) return;
    *now = ktime_ns();
    if (thread->off_at) end_missed_wait(thread, task, *now);
    thread->off_at = *now;
    clear_task(&thread->ran_instead);
    thread->preempter = 0;
    if (is_preempted || !state) {
        thread->flags = PREEMPTED | (is_throttled(task) ? THROTTLED : 0);
        if (next->pid) {
            describe_task(&thread->ran_instead, next);
            thread->preempter = next;
            thread->preempter_runtime = next->se.sum_exec_runtime;
        }
    } else {
        thread->flags = state & TASK_UNINTERRUPTIBLE ? D_STATE | (is_in_iowait(task) ? IN_IOWAIT : 0) : 0;
    }
}

// Ends the wait of a task that gets a CPU, if it is traced. `now` is zero if the clock hasn't been read yet.
INLINE void switch_in(struct task_struct *task, struct task_struct *previous, u64 now) {
    u32 key = task->pid;
    struct thread *thread = map_lookup(&threads, &key);
    if (thread && thread->off_at) end_wait(thread, task, previous, now ?: ktime_ns());
}

SEC("tp_btf/sched_switch") int sched_switch(u64 *arguments) {
    struct task_struct *previous = (void *)arguments[1], *next = (void *)arguments[2];
    u64 now = 0;
    if (previous->pid) switch_out(previous, next, arguments[0] & 1, &now);
    if (next->pid) switch_in(next, previous, now);
    return 0;
}

SEC("tp_btf/sched_waking") int sched_waking(u64 *arguments) {
    struct task_struct *task = (void *)arguments[0];
    u32 key = task->pid;
    struct thread *thread = map_lookup(&threads, &key);
    if (!thread) return 0;
    u64 now = ktime_ns();
    if (!thread->off_at || now - thread->off_at < min_listed_wait) return thread->woken_at = now, 0;
    // If an interrupt does the waking, the current task is not the waker. An interrupt runs on a stack of its own,
    // unless it came from user space, and in that case the task is in no system call.
    struct task_struct *waker = current_task();
    // `arguments` lies on the current kernel stack. A trip through the map turns that pointer into a plain number.
    thread->woken_at = (u64)arguments;
    asm volatile("" ::: "memory");
    u64 own_stack = thread->woken_at;
    thread->woken_at = now;
    if (!(READ(waker->flags) & PF_KTHREAD) && own_stack - (u64)READ(waker->stack) < 2 * THREAD_SIZE &&
        (int)USER_REGISTER(waker, typed_current_task(), orig_ax) >= 0) {
        thread->waker.pid = current_pid();
        thread->waker.tid = current_tid();
        read_kernel(thread->waker.name, sizeof thread->waker.name, waker->comm);
    }
    if (is_throttled(task)) thread->flags |= THROTTLED;
    return 0;
}

SEC("tp_btf/sched_process_fork") int sched_process_fork(u64 *arguments) {
    struct task_struct *parent = (void *)arguments[0], *child = (void *)arguments[1];
    if (child->pid != child->tgid) return 0;
    u32 pid = pid_of(child);
    // The id of an untraced child may once have been that of a traced process, so it is removed.
    if (!follows_forks || !is_traced(pid_of(parent))) map_delete(&processes, &pid);
    else if (map_update(&processes, &pid, &pid, 0)) count_lost(OFF_CPU);
    return 0;
}

// A thread that calls `exec` takes over the id of its process's leader. It never exits under its former id, so that
// entry is removed here.
SEC("tp_btf/sched_process_exec") int sched_process_exec(u64 *arguments) {
    struct task_struct *task = (void *)arguments[0];
    u32 former_tid = arguments[1];
    if (former_tid != (u32)task->pid) map_delete(&threads, &former_tid);
    return 0;
}

// A process is removed when its last thread exits. Later would be too late: once it is reaped, it has no id in a PID
// namespace.
SEC("tp_btf/sched_process_exit") int sched_process_exit(u64 *arguments) {
    struct task_struct *task = (void *)arguments[0];
    if (task->signal->live.counter) return 0;
    u32 pid = pid_of(task);
    map_delete(&processes, &pid);
    return 0;
}

SEC("tp_btf/block_bio_queue") int block_bio_queue(u64 *arguments) {
    // Before Linux 5.11 this tracepoint had a class of its own, and the queue as its first argument.
    u64 bio = arguments[0];
    OPAQUE(bio);
    if (TYPE_EXISTS(struct trace_event_raw_block_bio_queue)) bio = arguments[1];
    u32 pid = current_pid();
    // While `bio_list` is set, a stacking driver such as device-mapper is passing on a bio that is timed already.
    if (!is_traced(pid) || READ(current_task()->bio_list)) return map_delete(&bios, &bio), 0;
    struct pending_bio pending = {ktime_ns(), (u64)READ(((struct bio *)bio)->bi_private), pid, current_tid()};
    if (map_update(&bios, &bio, &pending, 0)) count_lost(BLOCK_IO);
    return 0;
}

// Times a bio that has completed. The function is global, so that the verifier checks it once, and not for each
// iteration of its caller's loop.
__attribute__((noinline)) int complete_bio(u64 bio) {
    struct pending_bio *pending = map_lookup(&bios, &bio);
    if (!pending) return 0;
    if (pending->bi_private == (u64)READ(((struct bio *)bio)->bi_private)) {
        u64 now = ktime_ns();
        add_to_histogram(BLOCK_IO, now - pending->time);
        struct event *event = now - pending->time >= min_listed_io ? reserve_event(EVENT_BLOCK_IO, now) : 0;
        if (event) {
            event->thread.off_at = pending->time;
            event->thread.pid = pending->pid;
            event->thread.tid = pending->tid;
            ring_submit(event, NO_WAKEUP);
        }
    }
    map_delete(&bios, &bio);
    return 0;
}

// A bio completes at one of the next two tracepoints: with its request, or by itself on a device that has no requests.
SEC("tp_btf/block_rq_complete") int block_rq_complete(u64 *arguments) {
    struct request *request = (void *)arguments[0];
    struct bio *bio = READ(request->bio);
    for (int merged = 0; bio && merged < MAX_MERGED_BIOS; merged++, bio = READ(bio->bi_next)) complete_bio((u64)bio);
    return 0;
}

SEC("tp_btf/block_bio_complete") int block_bio_complete(u64 *arguments) {
    // Reading the argument as bytes makes a number of it, which is what `complete_bio` takes.
    complete_bio(READ(arguments[1]));
    return 0;
}

// Begins an event about the descriptor in the current system call. Returns null if the task isn't traced. Such events
// only add detail, so they leave half of the ring to the scheduler's, and EVENT_STREAM leaves even more.
INLINE struct event *reserve_socket_event(u32 kind) {
    u32 pid = current_pid();
    if (!is_traced(pid) || ring_query(&events, UNREAD_BYTES) > ring_bytes / (kind == EVENT_STREAM ? 4 : 2)) return 0;
    struct event *event = reserve_event(kind, ktime_ns());
    if (!event) return 0;
    event->thread.pid = pid;
    event->thread.tid = current_tid();
    event->arguments[0] = USER_REGISTER(current_task(), typed_current_task(), di);
    return event;
}

INLINE void report_read(u32 kind, u64 age, int has_hung_up) {
    struct event *event = reserve_socket_event(kind);
    if (!event) return;
    event->arguments[1] = age;
    event->arguments[2] = has_hung_up;
    ring_submit(event, NO_WAKEUP);
}

// Tells which connection a read is on, and where in its stream. In each period it does so for the first read, and for the
// first that leaves no byte unread. The socket is locked, so its counters agree.
INLINE void describe_stream(struct sock *sock, u64 now) {
    u32 hash = sock->__sk_common.skc_hash, index = hash % DESCRIBED_CONNECTIONS;
    u64 *last = map_lookup(&described, &index), mark = (u64)hash << 32 | (u32)(now >> DESCRIPTION_PERIOD_BITS << 1);
    if (!last || *last == mark || !is_traced(current_pid())) return;
    struct tcp_sock *tcp = (void *)sock;
    u32 next = READ(tcp->rcv_nxt), has_unread = READ(tcp->copied_seq) != next;
    struct event *event = *last == (mark | has_unread) ? 0 : reserve_socket_event(EVENT_STREAM);
    if (!event) return;
    *last = mark | has_unread;
    struct stream *stream = &event->stream;
    u64 acked = READ(tcp->bytes_acked);
    u32 unacked = READ(tcp->snd_una);
    stream->bytes_received = READ(tcp->bytes_received);
    stream->bytes_written = acked + (u32)(READ(tcp->write_seq) - unacked);
    stream->first_received = next - stream->bytes_received;
    stream->first_acked = unacked - acked;
    stream->has_unread = has_unread;
    stream->local_port = READ(sock->__sk_common.skc_num);
    describe_peer(event, sock);
    if (event->address_family == AF_INET) read_kernel(stream->local_address, 4, &sock->__sk_common.skc_rcv_saddr);
    if (event->address_family == AF_INET6 && EXISTS(sock->__sk_common.skc_v6_rcv_saddr))
        read_kernel(stream->local_address, 16, &sock->__sk_common.skc_v6_rcv_saddr);
    ring_submit(event, NO_WAKEUP);
}

// Runs as a read copies bytes from a TCP socket. TCP notes the jiffy in which data last came, so the usual read costs
// one comparison here, and nothing has to run when the data comes. An age of one jiffy can be no time at all.
SEC("tp_btf/tcp_rcv_space_adjust") int tcp_rcv_space_adjust(u64 *arguments) {
    struct inet_connection_sock *sock = (void *)arguments[0];
    u64 now = jiffies();
    u32 age = (u32)now - READ(sock->icsk_ack.lrcvtime);
    if ((int)age > 1)
        report_read(EVENT_TCP_READ, age, READ(((struct sock *)sock)->__sk_common.skc_state) != TCP_ESTABLISHED);
    describe_stream((void *)sock, now);
    return 0;
}

// A Unix socket has no such time, so the next two programs note when bytes come. Their tracepoints are from Linux 6.3.
SEC("tp_btf/sk_data_ready") int sk_data_ready(u64 *arguments) {
    struct sock *sock = (void *)arguments[0];
    if (sock->__sk_common.skc_family != AF_UNIX || sock->sk_receive_queue.qlen != 1) return 0;
    u64 name = (u64)READ(((struct unix_sock *)sock)->addr);
    if (!name || !map_lookup(&unix_names, &name)) return 0;
    u64 key = READ(arguments[0]), now = ktime_ns();
    map_update(&unread_since, &key, &now, 0);
    // If a reader has taken the bytes meanwhile, it may not have found the entry, which a later read would inherit.
    if (!READ(sock->sk_receive_queue.qlen)) map_delete(&unread_since, &key);
    return 0;
}

SEC("tp_btf/sock_recv_length") int sock_recv_length(u64 *arguments) {
    struct sock *sock = (void *)arguments[0];
    if (sock->__sk_common.skc_family != AF_UNIX || (int)arguments[1] <= 0) return 0;
    u64 name = (u64)READ(((struct unix_sock *)sock)->addr), key = READ(arguments[0]);
    if (!name) return 0;
    u64 *since = map_lookup(&unread_since, &key);
    if (since) {
        u64 age = ktime_ns() - *since;
        map_delete(&unread_since, &key);
        if (age >= MIN_UNIX_QUEUE_TIME) report_read(EVENT_UNIX_READ, age, 0);
    } else if (!map_lookup(&unix_names, &name)) {
        u32 pid = current_pid();
        if (is_traced(pid)) map_update(&unix_names, &name, &pid, 0);
    }
    return 0;
}

// Gives the peer of a `connect`, which the probes can't read if the call doesn't block.
SEC("tp_btf/inet_sock_set_state") int inet_sock_set_state(u64 *arguments) {
    struct event *event = (int)arguments[2] == TCP_SYN_SENT ? reserve_socket_event(EVENT_CONNECT) : 0;
    if (!event) return 0;
    describe_peer(event, (void *)arguments[0]);
    ring_submit(event, NO_WAKEUP);
    return 0;
}

// The filter for the perf timers that sample the whole machine. It lets only the traced processes' samples through.
SEC("perf_event") int filter_sample(void *unused __attribute__((unused))) { return is_traced(current_pid()); }
