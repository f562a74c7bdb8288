/* The pools that cache pages come from. A model sizes their pages, and the cache fills them. */
#pragma once

#include "runtime/backend/batch.h"

enum {
    CACHE_FULL,
    CACHE_SLIDING,
    /* With a quantized cache, a sequence's first pages may be plain. Those come from pool CACHE_KINDS + their kind. */
    CACHE_STATES = 2 * CACHE_KINDS, /* a page holds one sequence's state, for all the recurrent layers */
    CACHE_POOLS,
};
