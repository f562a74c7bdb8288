/* What the float and integer matmul kernels share: prefetching, and loading a panel's floats. */
#pragma once

#include "base/size.h"
#include "runtime/backend/cpu/kernels.h"

enum {
    PANEL_VECTORS = PANEL / LANES,
    CACHE_LINE = 64,
    /* This prefetch distance hides the L2 cache's latency. Further ahead, the requests compete with those of the core's
     * own prefetcher, and memory is read more slowly. */
    NEAR_BYTES = 1024,
};

/* A set may have a GEMV also prefetch this far ahead, into the L2 cache. */
#ifndef FAR_BYTES
#define FAR_BYTES 0
#endif

/* The address is an integer, because it runs past the end of the last panel. */
typedef struct {
    uintptr_t address;
    size_t pace;
    bool far;
} prefetcher;

INLINE prefetcher prefetch_near(const void *w) { return (prefetcher){(uintptr_t)w + NEAR_BYTES, CACHE_LINE, false}; }
INLINE prefetcher prefetch_stream(const void *w) {
    return (prefetcher){(uintptr_t)w + NEAR_BYTES, CACHE_LINE, FAR_BYTES > 0};
}

/* Spreads the prefetch of the next panel over a kernel that reads its own `passes` times, one step a cache line. */
INLINE prefetcher prefetch_next(const tile *work, size_t passes) {
    return work->next ? (prefetcher){(uintptr_t)work->next, div_up(CACHE_LINE, passes), false} : prefetch_near(work->w);
}

INLINE void prefetch_step(prefetcher *p) {
    const char *near = (const char *)p->address; /* NOLINT(performance-no-int-to-ptr) */
    __builtin_prefetch(near);
    if (p->far) __builtin_prefetch(near + (FAR_BYTES - NEAR_BYTES), 0, 2);
    p->address += p->pace;
}

INLINE floats load_as(dtype type, const unsigned char *from) {
    return type == DTYPE_F32 ? load(from) : type == DTYPE_F16 ? load_f16(from) : load_bf16(from);
}
