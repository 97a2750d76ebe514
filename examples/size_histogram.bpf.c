// The sizes that `malloc` is asked for. Key N counts those from 2^N up to twice that.
//   slowcall record --bpf size_histogram.bpf.o -- COMMAND && slowcall report
#include "slowcall.bpf.h"

struct {
    __uint(type, BPF_MAP_TYPE_PERCPU_ARRAY);
    __uint(max_entries, 64);
    __type(key, __u32);
    __type(value, __u64);
} by_power_of_two SEC(".maps");

SEC("uprobe/malloc") int BPF_KPROBE(count, __u64 size) {
    __u32 power = 0;
    while (size >>= 1) power++;
    __u64 *count = bpf_map_lookup_elem(&by_power_of_two, &power);
    if (count) *count += 1;
    return 0;
}
