/* A layer's part of a cache page: bf16 [kv_heads, keys then values, PAGE_TOKENS, cached_head_dim].
 * Each [PAGE_TOKENS, cached_head_dim] is stored swizzled, so attention fetches a tile with one flat copy. */
#pragma once

#include "backend/cuda/mma.cuh"

/* The keys of the page that holds `position`; its values follow them. */
__device__ inline char *page_keys(const attention_job &job, int page_base, int position, int kv_head, int cached_dim) {
    return job.work.pages[page_base + position / PAGE_TOKENS] + job.page_offset +
           kv_head * 2 * PAGE_TOKENS * cached_dim * sizeof(device_bf16);
}
