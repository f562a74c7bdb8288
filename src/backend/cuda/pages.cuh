/* A layer's part of a cache page: bf16 [kv_heads, keys then values, PAGE_TOKENS, cached_head_dim].
 * Each [PAGE_TOKENS, cached_head_dim] is stored swizzled, so attention fetches a tile with one flat copy. */
#pragma once

#include "backend/cuda/mma.cuh"

/* The keys of the page that holds `position`; its values follow them. */
__device__ inline char *page_keys(const attention_job &job, int page_base, int position, int kv_head, int cached_dim) {
    return job.work.pages[page_base + position / PAGE_TOKENS] + job.page_offset +
           kv_head * 2 * PAGE_TOKENS * cached_dim * sizeof(device_bf16);
}

__device__ inline void rotate(float &a, float &b, float angle) {
    const float turns = rintf(angle * 0.15915494f);
    float sine, cosine;
    __sincosf(fmaf(turns, 1.7484555e-7f, fmaf(turns, -6.2831855f, angle)), &sine, &cosine); /* 2 pi, in two parts */
    const float first = a * cosine - b * sine;
    b = b * cosine + a * sine;
    a = first;
}

/* Attention gives a page's stale values a weight of zero, which would not cancel a NaN that another request left there.
 * A value this large still overflows the request that it belongs to. */
__device__ inline float finite(float value) { return fmaxf(fminf(value, 1e38f), -1e38f); }
