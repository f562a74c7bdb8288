/* Which tokens a sparse soft embedding keeps. Shared by host code and CUDA kernels.
 *
 * Level i holds the tokens whose probability is in [2^-(i+1), 2^-i). A row keeps the fewest levels that leave out at
 * most SPARSE_DROPPED_MAX of its mass. If that is too many tokens to be quicker, it gets the dense sum instead. */
#pragma once

#include <string.h>

#include "runtime/sample/threefry.h"

enum { SPARSE_LEVELS = 24 };

/* On SmolLM2-135M's logits and embeddings, that keeps every row within 1% of the dense sum. */
#define SPARSE_DROPPED_MAX 0.003f

/* For p >= sparse_least(SPARSE_LEVELS). */
SHARED_INLINE int sparse_level(float p) {
    uint32_t bits = 0;
    memcpy(&bits, &p, sizeof bits);
    return p >= 0.5f ? 0 : 126 - (int)(bits >> 23);
}

/* The least probability in the first `levels`. */
SHARED_INLINE float sparse_least(int levels) { return ldexpf(1, -levels); }
