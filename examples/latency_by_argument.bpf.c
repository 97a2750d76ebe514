// How long `write` takes for each file descriptor.
//   slowcall record --bpf latency_by_argument.bpf.o -- COMMAND && slowcall report
#include "slowcall.bpf.h"

struct call { __u64 start; int descriptor; };
struct latency { __u64 calls, total_ns; };

struct {
    __uint(type, BPF_MAP_TYPE_HASH);
    __uint(max_entries, 4096);
    __type(key, __u32);
    __type(value, struct call);
} running SEC(".maps");

struct {
    __uint(type, BPF_MAP_TYPE_HASH);
    __uint(max_entries, 1024);
    __type(key, int);
    __type(value, struct latency);
} by_descriptor SEC(".maps");

SEC("uprobe/libc.so.6:write") int BPF_KPROBE(begin, int descriptor) {
    __u32 thread = bpf_get_current_pid_tgid();
    struct call call = {bpf_ktime_get_ns(), descriptor};
    bpf_map_update_elem(&running, &thread, &call, BPF_ANY);
    return 0;
}

SEC("uretprobe/libc.so.6:write") int BPF_KRETPROBE(end) {
    __u32 thread = bpf_get_current_pid_tgid();
    struct call *call = bpf_map_lookup_elem(&running, &thread);
    if (!call) return 0;
    struct latency none = {};
    bpf_map_update_elem(&by_descriptor, &call->descriptor, &none, BPF_NOEXIST);
    struct latency *latency = bpf_map_lookup_elem(&by_descriptor, &call->descriptor);
    if (latency) {
        __sync_fetch_and_add(&latency->calls, 1);
        __sync_fetch_and_add(&latency->total_ns, bpf_ktime_get_ns() - call->start);
    }
    bpf_map_delete_elem(&running, &thread);
    return 0;
}
