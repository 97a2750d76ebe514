// The library loaded by lazy_tail.c.
int host_target(int n);

int plugin_forward(int n) { return host_target(n + 1); }
