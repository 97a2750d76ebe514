// What an eBPF program for slowcall usually includes, and the one helper that the kernel doesn't have.
// Build with: clang -O2 -g -target bpf -I/usr/include/x86_64-linux-gnu -c FILE.bpf.c
#ifndef SLOWCALL_BPF_H
#define SLOWCALL_BPF_H

#ifndef __TARGET_ARCH_x86
#define __TARGET_ARCH_x86
#endif

#include <stdbool.h>
#include <linux/bpf.h>
#include <asm/ptrace.h>
#include <bpf/bpf_helpers.h>
#include <bpf/bpf_tracing.h>

// Asks for a snapshot. With a program that calls it, `slowcall record` is a flight recorder.
static long (*const slowcall_snapshot)(void) = (void *)0x736c6f77;

#endif
