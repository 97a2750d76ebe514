// An LTTng-UST tracepoint with one number, for tests/workloads/calls.c. LTTng reads this file several times.
#undef LTTNG_UST_TRACEPOINT_PROVIDER
#define LTTNG_UST_TRACEPOINT_PROVIDER bench
#undef LTTNG_UST_TRACEPOINT_INCLUDE
#define LTTNG_UST_TRACEPOINT_INCLUDE "lttng_leaf.h"

#if !defined LTTNG_LEAF_H || defined LTTNG_UST_TRACEPOINT_HEADER_MULTI_READ
#define LTTNG_LEAF_H
#include <lttng/tracepoint.h>
LTTNG_UST_TRACEPOINT_EVENT(bench, leaf, LTTNG_UST_TP_ARGS(long, value), LTTNG_UST_TP_FIELDS(lttng_ust_field_integer(long, value, value)))
#endif

#include <lttng/tracepoint-event.h>
