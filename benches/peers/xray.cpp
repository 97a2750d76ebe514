// Runs XRay's flight data recorder from before `main` to the exit, if XRAY_BUFFERS says among how many buffers to share 512 MiB.
// Link with -Wl,--wrap=open.
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <sys/mman.h>
#include <unistd.h>
#include <xray/xray_interface.h>
#include <xray/xray_log_interface.h>

extern "C" int __real_open(const char *path, int flags, int mode);

// XRay wants the TSC's frequency from a file that few kernels have. Only the times that it prints depend on it.
extern "C" int __wrap_open(const char *path, int flags, int mode) {
    if (!strstr(path, "tsc_freq_khz")) return __real_open(path, flags, mode);
    int file = memfd_create("frequency", 0);
    return pwrite(file, "2000000\n", 8, 0) == 8 ? file : -1;
}

__attribute__((constructor)) static void start() {
    const char *buffers = getenv("XRAY_BUFFERS");
    if (!buffers) return;
    char options[128];
    snprintf(options, sizeof options, "func_duration_threshold_us=0:buffer_size=%d:buffer_max=%s", (512 << 20) / atoi(buffers), buffers);
    if (__xray_log_select_mode("xray-fdr") != XRAY_REGISTRATION_OK || __xray_log_init_mode("xray-fdr", options) != XRAY_LOG_INITIALIZED) abort();
    __xray_patch();
    atexit([] { __xray_log_finalize(), __xray_log_flushLog(); });
}
