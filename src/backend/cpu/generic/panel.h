/* What the two kinds of product share. */
#pragma once

#include "backend/cpu/kernels.h"
#include "base/size.h"

enum {
    PANEL_VECTORS = PANEL / LANES,
    /* Enough to hide the way from the second-level cache. Further ahead, these requests compete with those of the
     * core's own prefetcher, and memory is read more slowly. */
    PREFETCH_BYTES = 512,
};

INLINE floats load_as(dtype type, const unsigned char *from) {
    return type == DTYPE_F32 ? load(from) : type == DTYPE_F16 ? load_f16(from) : load_bf16(from);
}
