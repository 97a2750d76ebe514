// Takes a snapshot of what led up to a `write` that failed.
//   slowcall record --bpf trigger.bpf.o -o snapshots -- COMMAND && slowcall view snapshots
#include "slowcall.bpf.h"

SEC("uretprobe/libc.so.6:write") int BPF_KRETPROBE(check, long written) {
    if (written < 0) {
        bpf_printk("a write failed on thread %d", (int)bpf_get_current_pid_tgid());
        slowcall_snapshot();
    }
    return 0;
}
