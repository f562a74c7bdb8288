/* What attention multiplies the rotated dimensions of q by. Shared by host code and CUDA kernels. */
#pragma once

#include <math.h>

#include "base/shared_inline.h"

/* All zeros is a gain of 1. */
typedef struct {
    float excess;    /* over 1, at every position: YaRN's and LongRoPE's, where they cover only a part of the head */
    float growth;    /* Llama 4's attention temperature, ... */
    unsigned period; /* ... which rises after every so many positions */
} query_gain;

SHARED_INLINE float query_gain_at(query_gain g, unsigned position) {
    const unsigned periods = g.period ? position / g.period : 0;
    return (1 + g.excess) * (periods ? 1 + g.growth * logf(1 + (float)periods) : 1);
}
