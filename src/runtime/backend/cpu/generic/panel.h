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

/* The address is an integer, because it runs past the end of the last panel. */
typedef struct {
    uintptr_t address;
    size_t pace;
} prefetcher;

INLINE prefetcher prefetch_near(const void *w) { return (prefetcher){(uintptr_t)w + NEAR_BYTES, CACHE_LINE}; }

/* Spreads the prefetch of the next panel over a kernel that reads its own `passes` times, one step a cache line. */
INLINE prefetcher prefetch_next(const tile *work, size_t passes) {
    return work->next ? (prefetcher){(uintptr_t)work->next, div_up(CACHE_LINE, passes)} : prefetch_near(work->w);
}

INLINE void prefetch_step(prefetcher *p) {
    __builtin_prefetch((const void *)p->address); /* NOLINT(performance-no-int-to-ptr) */
    p->address += p->pace;
}

INLINE floats load_as(dtype type, const unsigned char *from) {
    return type == DTYPE_F32 ? load(from) : type == DTYPE_F16 ? load_f16(from) : load_bf16(from);
}
