/* What the two kinds of product share. */
#pragma once

#include "backend/cpu/kernels.h"
#include "base/size.h"

enum {
    PANEL_VECTORS = PANEL / LANES,
    /* A core's own prefetcher keeps too few lines in flight to fill its path to memory. Panels lie end to end, so
     * reading this far ahead also covers the start of the next. */
    PREFETCH_BYTES = 2048,
};

INLINE floats load_as(dtype type, const unsigned char *from) {
    return type == DTYPE_F32 ? load(from) : type == DTYPE_F16 ? load_f16(from) : load_bf16(from);
}
