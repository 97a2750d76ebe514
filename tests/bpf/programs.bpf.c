// eBPF objects for orders.c. -DNAME picks one.
#include "../../examples/slowcall.bpf.h"
#include <bpf/usdt.bpf.h>

#define MAP(name, kind, entries, key_type, value_type) \
    struct { __uint(type, BPF_MAP_TYPE_##kind); __uint(max_entries, entries); __type(key, key_type); __type(value, value_type); } name SEC(".maps")
#define ORDER(name) SEC("uprobe/place_order") int BPF_KPROBE(name, long id, const char *key)

#if defined MAPS
struct shelf { char letter[3]; short row; };
struct order { long id; int twice; char key[12]; };
MAP(sums, HASH, 16, __u64, __u64);
MAP(shelves, HASH, 2, struct shelf, int);
MAP(passing, HASH, 64, __u64, long);
MAP(counts, PERCPU_ARRAY, 2, __u32, __u64);
MAP(last, ARRAY, 3, __u32, struct order);
struct { __uint(type, BPF_MAP_TYPE_RINGBUF); __uint(max_entries, 4096); __type(value, struct order); } rare SEC(".maps");
struct { __uint(type, BPF_MAP_TYPE_RINGBUF); __uint(max_entries, 4096); } raw SEC(".maps");
long results, from_five = 5, unreadable, lost, full, traced;
const volatile long every = 400;

static __noinline void add(void *map, __u64 key, long more) {
    __u64 zero = 0;
    bpf_map_update_elem(map, &key, &zero, BPF_NOEXIST);
    __u64 *sum = bpf_map_lookup_elem(map, &key);
    if (sum) __sync_fetch_and_add(sum, more);
}

ORDER(enter) {
    add(&sums, (__u64)id % 4, id);
    __u32 second = 1;
    __u64 *count = bpf_map_lookup_elem(&counts, &second);
    if (count) *count += 1;
    __u64 unique = bpf_get_current_pid_tgid() << 16 | id;
    bpf_map_update_elem(&passing, &unique, &id, BPF_NOEXIST);
    long *found = bpf_map_lookup_elem(&passing, &unique);
    if (!found || *found != id || bpf_map_delete_elem(&passing, &unique) || bpf_map_lookup_elem(&passing, &unique)) lost = 1;

    struct order order = {id, 2 * id};
    if (bpf_probe_read_user_str(order.key, sizeof order.key, key) < 0) __sync_fetch_and_add(&unreadable, 1);
    if (id == 999) bpf_map_update_elem(&last, &second, &order, BPF_ANY);
    struct shelf shelf;
    __builtin_memset(&shelf, 0, sizeof shelf); // Its padding is part of the key.
    shelf.letter[0] = 'A' + (__u64)id % 3, shelf.row = -1;
    if (bpf_map_update_elem(&shelves, &shelf, &second, BPF_ANY)) full = 1;
    if (id == 0 || (__u64)id % every) return 0;
    struct order *record = bpf_ringbuf_reserve(&rare, sizeof *record, 0);
    if (record) *record = order, bpf_ringbuf_submit(record, 0);
    bpf_ringbuf_output(&raw, &order, 12, 0);
    bpf_printk("%d%% of %s is %5lx, not %s or %u", (int)-id, key, id, order.key, 7);
    return 0;
}
SEC("uretprobe/orders:forward_order") int BPF_KRETPROBE(forwarded, long result) { from_five += 1 + result; return 0; }
SEC("uretprobe/place_order") int BPF_KRETPROBE(leave, long result) { __sync_fetch_and_add(&results, result); return 0; }
SEC("usdt/shop:order") int BPF_USDT(hit, long id, int negative) { __sync_fetch_and_add(&traced, id - negative); return 0; }
#elif defined RACE
MAP(seen, HASH, 30000, long, long);
long inserted;
ORDER(race) {
    for (long more = 0; more < 20; more++) {
        long key = 20 * id + more, zero = 0;
        if (!bpf_map_update_elem(&seen, &key, &zero, BPF_NOEXIST)) __sync_fetch_and_add(&inserted, 1);
        long *count = bpf_map_lookup_elem(&seen, &key);
        if (count) __sync_fetch_and_add(count, 1);
    }
    return 0;
}
#elif defined EVERYWHERE
MAP(depths, HASH, 1024, __u64, __u64);
SEC("uprobe/*") int enter(struct pt_regs *registers) {
    __u64 key = PT_REGS_SP(registers) >> 12 & 511, time = bpf_ktime_get_ns();
    return bpf_map_update_elem(&depths, &key, &time, BPF_ANY);
}
SEC("uretprobe/*") int leave(struct pt_regs *registers) { return PT_REGS_RC(registers) / (bpf_get_prandom_u32() & 3); }
#elif defined COUNT
MAP(counts, PERCPU_ARRAY, 1, __u32, __u64);
SEC("uprobe/leaf") int count(void *registers) {
    __u32 first = 0;
    __u64 *count = bpf_map_lookup_elem(&counts, &first);
    if (count) __sync_fetch_and_add(count, 1);
    return 0;
}
#elif defined WRONG
MAP(pair, ARRAY, 2, __u32, __u64);
const volatile long constant = 1;
long survived;
static __noinline long store(volatile __u64 *place) { return *place = 1; }
ORDER(wrong) {
    __u32 first = 0, beyond = 2;
    volatile __u64 *value = bpf_map_lookup_elem(&pair, &first), local[2] = {};
    switch (id) {
    case 1: value[1] = 1; break;
    case 2: value[-1] = 1; break;
    case 3: *(volatile __u64 *)bpf_map_lookup_elem(&pair, &beyond) = 1; break;
    case 4: store((void *)PT_REGS_SP(ctx)); break;
    case 5: local[0] = *(volatile char *)key; break;
    case 6: local[id * 100] = 1; break;
    case 7: ((volatile struct pt_regs *)ctx)->rdi = 0; break;
    case 8: *(volatile long *)&constant = 2; break;
    case 9: bpf_probe_read_user((void *)local, 4096, key); break;
    case 10: bpf_map_lookup_elem((void *)key, &first); break;
    case 11: bpf_map_update_elem(&pair, &first, key, BPF_ANY); break;
    case 12: while (*value != 1) *value += 0; break;
    default: survived++;
    }
    return 0;
}
#elif defined ENDLESS
ORDER(endless) { for (char bytes[8];;) bpf_probe_read_user(bytes, 8, key); }
#elif defined NO_HELPER
ORDER(stack) { return bpf_get_current_task(); }
#elif defined NO_MAP
MAP(recent, LRU_HASH, 8, int, int);
ORDER(nothing) { return 0; }
#elif defined NO_SECTION
SEC("kprobe/vfs_read") int in_kernel(void *registers) { return 0; }
#elif defined NO_FUNCTION
SEC("uprobe/place_ordre") int mistyped(void *registers) { return 0; }
#endif
