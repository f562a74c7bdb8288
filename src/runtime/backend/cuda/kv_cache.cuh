/* The layout of the paged KV cache. A layer's part of a page holds, for each KV head, its keys and then its values:
 *
 *     plain      bf16 [PAGE_TOKENS, cached_head_dim], swizzled, so that attention fetches a tile with one flat copy
 *     quantized  codes [PAGE_TOKENS, head_dim], then a float16 scale and bias [PAGE_TOKENS, head_dim / cache_group] */
#pragma once

#include <type_traits>

#include "runtime/backend/cuda/mma.cuh"

__device__ inline bool is_quantized(const attention_job &job, int position) {
    return job.cache_bits && position / PAGE_TOKENS >= job.plain_pages;
}

/* The layer's part of the page that holds `position`. */
__device__ inline char *layer_in_page(const attention_job &job, int page_base, int position) {
    const int page = position / PAGE_TOKENS;
    return job.work.pages[page_base + page] + (page < job.plain_pages ? job.plain_page_offset : job.page_offset);
}

/* A head's keys in a plain page; its values follow them. */
__device__ inline char *page_keys(const attention_job &job, int page_base, int position, int kv_head, int cached_dim) {
    return layer_in_page(job, page_base, position) + kv_head * 2 * PAGE_TOKENS * cached_dim * sizeof(device_bf16);
}

/* A head's keys, or its values, in a quantized page. Piece i of a token is its dimensions 8i to 8i + 7. */
struct quantized_head {
    char *codes;
    __half2 *factors;
    int bits, pieces, group_shift;

    __device__ quantized_head(const attention_job &job, int page_base, int position, int kv_head, bool is_value)
        : bits(job.cache_bits), pieces(job.head_dim / 8) {
        group_shift = __ffs(job.cache_group / 8) - 1;
        const int code_bytes = PAGE_TOKENS * pieces * bits, factor_count = PAGE_TOKENS * pieces >> group_shift;
        codes = layer_in_page(job, page_base, position) +
                (2 * kv_head + is_value) * (code_bytes + factor_count * sizeof *factors);
        factors = reinterpret_cast<__half2 *>(codes + code_bytes);
    }
    __device__ char *codes_of(int token, int piece) const { return codes + (token * pieces + piece) * bits; }
    __device__ __half2 &factors_of(int token, int piece) const {
        return factors[(token * pieces + piece) >> group_shift];
    }
};

/* Values are clamped as they are cached, because attention masks a page's stale values by a weight of zero, which would
 * not cancel a NaN left by another request. The clamped value still overflows the request that wrote it. */
__device__ inline float finite(float value) { return fmaxf(fminf(value, 1e38f), -1e38f); }

/* The whole thread block dequantizes KEYS tokens of a head, from `first_token` on, into a tile in shared memory. */
template <int BITS, int KEYS, int DIM, int THREADS>
__device__ void expand_tile(const quantized_head &head, int first_token, bool is_value, char *tile) {
    constexpr int PIECES = DIM / 8, EACH = KEYS * PIECES / THREADS;
    using word = std::conditional_t<BITS == 8, uint64_t, uint32_t>;
    const int piece = threadIdx.x % PIECES;
    const auto row_of = [](int i) { return int(i * THREADS + threadIdx.x) / PIECES; };
    word codes[EACH] = {};
    __half2 factors[EACH] = {};
#pragma unroll
    for (int i = 0; i < EACH; i++) {
        if (piece >= head.pieces) break;
        codes[i] = *reinterpret_cast<const word *>(head.codes_of(first_token + row_of(i), piece));
        factors[i] = head.factors_of(first_token + row_of(i), piece);
    }
#pragma unroll
    for (int i = 0; i < EACH; i++) {
        float2 f = __half22float2(factors[i]);
        if (is_value && !isfinite(f.x + f.y)) f = {0, finite(NAN)};
        vec8 values;
#pragma unroll
        for (int j = 0; j < 8; j++) values.v[j] = fmaf(uint32_t(codes[i] >> j * BITS) & ((1 << BITS) - 1), f.x, f.y);
        values.store(reinterpret_cast<device_bf16 *>(tile + swizzled(DIM, row_of(i), piece)));
    }
}
