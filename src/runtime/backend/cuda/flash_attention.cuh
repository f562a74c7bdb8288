/* What the flash attention kernels share: the mask, the online softmax, which queries and keys a thread block takes,
 * and the merge of split-KV. The template parameter C gives a kernel's sizes: the head's DIM, of which a warpgroup
 * computes OUT_DIM; the QUERIES of a thread block; and the KEYS of a tile. */
#pragma once

#include "runtime/backend/cuda/kv_cache.cuh"

constexpr int GROUP_THREADS = 4 * WARP;

/* The positions that a row sees: span_first_key and span_end_key of runtime/backend/batch.h. */
struct key_range {
    int first, end;
};

__device__ inline key_range visible_keys(const attention_job &job, const device_span &s, int row) {
    const int block_start = row & -s.mask_block, window = job.window;
    key_range keys = {window ? max(0, s.position + block_start - window + 1) : 0,
                      s.position + min(block_start + s.mask_block, s.rows)};
    if (job.row_images) {
        const image_extent own = job.row_images[s.first_row + row];
        if (own.end) keys = {job.whole_images ? min(keys.first, own.first) : keys.first, own.end};
    }
    return keys;
}

/* The factor that normalizes a query's output, and log2 of the sum of its weights. */
struct ending {
    float factor, log_sum;
};

/* The online softmax of one of a thread's two queries, in base 2. Four lanes share a query. */
struct online_softmax {
    key_range sees;
    float top = -INFINITY, sum = 0;

    __device__ bool sees_all(int first_key, int keys) const {
        return first_key >= sees.first && first_key + keys <= sees.end;
    }
    template <int COUNT>
    __device__ void mask(float (&scores)[COUNT], int half, int first_key) const {
        const int first = sees.first - first_key - threadIdx.x % 4 * 2,
                  end = sees.end - first_key - threadIdx.x % 4 * 2;
#pragma unroll
        for (int i = 0; i < COUNT / 2; i++)
            if (i / 2 * 8 + i % 2 < first || i / 2 * 8 + i % 2 >= end) scores[i / 2 * 4 + 2 * half + i % 2] = -INFINITY;
    }
    /* Changes the reference maximum, and returns the factor that rescales the query's output so far. */
    __device__ float move_to(float new_top) {
        const float factor = fast_exp2(new_top == top ? 0 : top - new_top);
        top = new_top;
        sum *= factor;
        return factor;
    }
    /* Raises the reference maximum to cover a tile's masked scores, and returns the same factor. */
    template <int COUNT>
    __device__ float raise(const float (&scores)[COUNT], int half, float scale) {
        float best = -INFINITY;
#pragma unroll
        for (int i = 0; i < COUNT / 2; i++) best = fmaxf(best, scores[i / 2 * 4 + 2 * half + i % 2]);
        best = fmaxf(best, __shfl_xor_sync(ALL_LANES, best, 1));
        best = fmaxf(best, __shfl_xor_sync(ALL_LANES, best, 2)) * scale;
        /* Any reference point near the maximum will do. Keeping the old one spares rescaling the output. */
        constexpr float SLACK = 6;
        return move_to(best > top + SLACK ? ceilf(best) : top);
    }
    /* Turns the scores into softmax weights. It follows raise. */
    template <int COUNT>
    __device__ void weigh(float (&scores)[COUNT], int half, float scale) {
        const float shift = top == -INFINITY ? 0 : top;
#pragma unroll
        for (int i = 0; i < COUNT / 2; i++) {
            float &s = scores[i / 2 * 4 + 2 * half + i % 2];
            s = fast_exp2(fmaf(s, scale, -shift));
            sum += s;
        }
    }
    __device__ float total() const {
        const float pair = sum + __shfl_xor_sync(ALL_LANES, sum, 1);
        return pair + __shfl_xor_sync(ALL_LANES, pair, 2);
    }
    /* `sink` is the head's, or NULL. */
    __device__ ending finish(const float *sink) const {
        float all = total(), shift = top, fade = 1;
        if (sink) {
            const float score = __fmul_rn(*sink, LOG2_E);
            fade = fast_exp2(fminf(top - score, 0));
            shift = fmaxf(top, score);
            all = fmaf(all, fade, fast_exp2(score - shift));
        }
        return {all == 0 ? 0 : fade / all, shift + __log2f(all)};
    }
};

/* Masks and raises both of a thread's queries. One `if` covers both, so that their arithmetic can be interleaved. */
template <int COUNT>
__device__ void mask_and_raise(online_softmax (&softmax)[2], float (&scores)[COUNT], int first_key, float scale,
                               float (&factors)[2]) {
    if (__any_sync(ALL_LANES, !softmax[0].sees_all(first_key, 2 * COUNT) || !softmax[1].sees_all(first_key, 2 * COUNT)))
        softmax[0].mask(scores, 0, first_key), softmax[1].mask(scores, 1, first_key);
    factors[0] = softmax[0].raise(scores, 0, scale * LOG2_E);
    factors[1] = softmax[1].raise(scores, 1, scale * LOG2_E);
}

template <int COUNT>
__device__ void weigh(online_softmax (&softmax)[2], float (&scores)[COUNT], float scale) {
    for (int half = 0; half < 2; half++) softmax[half].weigh(scores, half, scale * LOG2_E);
}

template <int COUNT>
__device__ void rescale(float (&out)[COUNT], const float (&factors)[2]) {
    if (!__any_sync(ALL_LANES, factors[0] != 1 || factors[1] != 1)) return;
#pragma unroll
    for (int i = 0; i < COUNT; i++) out[i] *= factors[i / 2 % 2];
}

/* The tiles of keys that one split takes. */
struct key_split {
    int first_tile, tiles;

    /* Of the tiles that hold `keys`. Striped keys start at 0. */
    template <int KEYS>
    __device__ static key_split of(const attention_job &job, key_range keys, unsigned split) {
        constexpr int RUN = STRIPE_KEYS / KEYS;
        const int first = keys.first / KEYS, all = ceil_div(keys.end, KEYS) - first, round = job.stripes * RUN;
        const int start = job.stripes ? split * RUN : all * split / job.splits;
        if (job.stripes) return {start, all / round * RUN + min(max(all % round - start, 0), RUN)};
        return {first + start, int(all * (split + 1) / job.splits) - start};
    }
    template <int KEYS>
    __device__ int first_key(const attention_job &job, unsigned tile) const {
        const int skipped = max(job.stripes - 1, 0) * STRIPE_KEYS;
        return (first_tile + tile) * KEYS + tile / (STRIPE_KEYS / KEYS) * skipped;
    }
};

/* For a thread block that takes every gridDim.z-th split in turn, and numbers their pages in one run. */
__device__ inline int first_key_in_turn(const attention_job &job, key_range keys, int page) {
    for (int split = blockIdx.z;; split += gridDim.z) {
        const key_split own = key_split::of<PAGE_TOKENS>(job, keys, split);
        if (page < own.tiles) return own.first_key<PAGE_TOKENS>(job, page);
        page -= own.tiles;
    }
}

/* Which queries and keys a thread block takes. The grid is [KV heads * CLUSTER, clusters, splits], and the thread
 * blocks of a cluster take the same keys. */
struct assignment : key_split {
    device_span s;
    int kv_head;
    fast_divisor gqa_ratio;
    int first_query, count; /* numbered row * gqa_ratio + head in the span. The count may be 0 or less */
    int cluster_queries;
    key_range keys; /* of all splits */

    template <class C, int CLUSTER>
    __device__ static assignment find(const attention_job &job) {
        assignment a;
        a.kv_head = blockIdx.x / CLUSTER;
        a.gqa_ratio = job.gqa_ratio;
        int cluster = gridDim.y - 1 - blockIdx.y; /* later rows see more keys, so they start first */
        int span = job.first_span;
        for (;; span += WARP) { /* each lane counts one span's clusters */
            const int own = span + threadIdx.x % WARP;
            const int clusters = own < job.work.span_count
                                     ? ceil_div(job.work.spans[own].rows * a.gqa_ratio.value, CLUSTER * C::QUERIES)
                                     : 0;
            const int passed = __popc(__ballot_sync(ALL_LANES, warp_inclusive_sum(clusters) <= cluster));
            cluster -= __reduce_add_sync(ALL_LANES, threadIdx.x % WARP < passed ? clusters : 0);
            if (passed == WARP) continue;
            a.s = job.work.spans[span + passed];
            break;
        }
        a.first_query = cluster * CLUSTER * C::QUERIES;
        a.cluster_queries = min(CLUSTER * C::QUERIES, a.s.rows * a.gqa_ratio.value - a.first_query);
        a.keys = {visible_keys(job, a.s, a.row(0)).first, visible_keys(job, a.s, a.row(a.cluster_queries - 1)).end};
        static_cast<key_split &>(a) = of<C::KEYS>(job, a.keys, blockIdx.z);
        const int before = blockIdx.x % CLUSTER * C::QUERIES;
        a.first_query += before;
        a.count = min(C::QUERIES, a.cluster_queries - before);
        return a;
    }
    __device__ int row(int query) const { return (first_query + query) / gqa_ratio; }
    __device__ int head(int query) const { return kv_head * gqa_ratio.value + (first_query + query) % gqa_ratio; }
    /* The query's number among all of the batch's [rows, heads]. */
    __device__ unsigned index(const attention_job &job, int query) const {
        return (s.first_row + row(query)) * job.heads + head(query);
    }
};

/* A TMA bulk copy, multicast to the same address in the cluster's first `blocks` thread blocks, which are 1 or 2. */
__device__ inline void copy_to_cluster(uint32_t to, const char *from, int bytes, barrier &filled, int blocks) {
    if (blocks == 2)
        asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
                     " [%0], [%1], %2, [%3], %4;" ::"r"(to),
                     "l"(from), "r"(bytes), "r"(shared_address(&filled)), "h"(uint16_t(3))
                     : "memory");
    else
        copy_bulk(to, from, bytes, filled);
}

/* Both warpgroups copy the queries to shared memory. A barrier must follow. */
template <class C>
__device__ void load_queries(const attention_job &job, const assignment &mine, char *shared) {
    for (int query = threadIdx.x / 8; query < (mine.count <= 64 ? 64 : C::QUERIES); query += 2 * GROUP_THREADS / 8) {
        const device_bf16 *from =
            job.queries + size_t(mine.index(job, min(query, mine.count - 1))) * unsigned(job.head_dim);
#pragma unroll
        for (int piece = threadIdx.x % 8; piece < C::DIM / 8; piece += 8) {
            const bool real = piece * 8 < job.head_dim;
            copy_async(shared_address(shared) + swizzled(C::DIM, query, piece), from + (real ? piece * 8 : 0), real);
        }
    }
    commit_copies();
    await_copies<0>();
    fence_for_async<C::HOPPER>();
}

/* A warp's 16 outputs are staged in the queries' shared memory, so that they are stored 16 bytes at a time. */
template <class C, class Softmax>
__device__ void store_output(const attention_job &job, const assignment &mine, const Softmax (&softmax)[2],
                             const float (&out)[C::OUT_DIM / 2], int warp_query, int group_dim, char *shared) {
    const int lane = threadIdx.x % WARP;
    const unsigned share = job.splits > 1 ? (blockIdx.z * job.rows - job.first_row) * job.heads : 0;
#pragma unroll
    for (int half = 0; half < 2; half++) {
        const int query = warp_query + 8 * half + lane / 4;
        const auto [factor, log_sum] =
            softmax[half].finish(job.sinks && blockIdx.z == 0 ? job.sinks + mine.head(query) : nullptr);
        if (job.splits > 1 && query < mine.count && lane % 4 == 0 && group_dim == 0)
            job.partial_lse[share + mine.index(job, query)] = log_sum;
#pragma unroll
        for (int n = 0; n < C::OUT_DIM / 8; n++)
            *reinterpret_cast<uint32_t *>(shared + swizzled(C::DIM, query, group_dim / 8 + n) + lane % 4 * 4) =
                pack_pair(out[4 * n + 2 * half] * factor, out[4 * n + 2 * half + 1] * factor);
    }
    __syncwarp();
    for (int query = warp_query + lane / 8; query < min(warp_query + 16, mine.count); query += 4) {
        device_bf16 *to = (job.splits > 1 ? job.partial_out : job.out) +
                          size_t(share + mine.index(job, query)) * unsigned(job.head_dim);
#pragma unroll
        for (int n = 0; n < C::OUT_DIM / 64; n++) {
            const int piece = group_dim / 8 + 8 * n + lane % 8;
            if (piece * 8 < job.head_dim)
                *reinterpret_cast<uint4 *>(to + piece * 8) =
                    *reinterpret_cast<const uint4 *>(shared + swizzled(C::DIM, query, piece));
        }
    }
}

/* The weights with which one query's partial outputs are merged, one after another. Every kernel rounds them alike, and
 * a part without keys changes no bit. */
struct merge_weights {
    float top = -1e30f, sum = 0, fade, weight;

    /* Takes the next part, whose softmax weights are relative to 2^log, and add up to `count`. */
    __device__ void next(float log, float count) {
        const float new_top = fmaxf(top, log);
        fade = fast_exp2(top - new_top), weight = fast_exp2(log - new_top), top = new_top;
        sum = merged(sum, count);
    }
    __device__ float merged(float so_far, float part) const { return fmaf(part, weight, __fmul_rn(so_far, fade)); }
    /* As online_softmax's. The first part has counted the sink. */
    __device__ ending finish(const float * = nullptr) const {
        return {sum == 0 ? 0 : fast_reciprocal(sum), top + __log2f(sum)};
    }
};

/* Merges 8 dimensions of a query's output. */
struct merger : merge_weights {
    vec8 out = {};

    __device__ void add(float log, float count, const vec8 &part) {
        next(log, count);
#pragma unroll
        for (int i = 0; i < 8; i++) out.v[i] = merged(out.v[i], part.v[i]);
    }
    __device__ vec8 result() const { return out * finish().factor; }
};

/* Merges `count` splits of the 8 values from `at` on in [rows, heads, head_dim], loading AHEAD splits at a time. With
 * ALL, there are no more than that. */
template <int AHEAD, bool ALL = false>
__device__ vec8 merge_splits(const attention_job &job, unsigned at, int count) {
    const unsigned queries = job.rows * job.heads, values = queries * job.head_dim;
    const float *log_sums = job.partial_lse + at / job.head_dim;
    const device_bf16 *partial_out = job.partial_out + at;
    merger splits;
    int first = 0;
#pragma unroll 1
    do {
        float logs[AHEAD];
        uint4 parts[AHEAD];
#pragma unroll
        for (int i = 0; i < AHEAD; i++) {
            const unsigned split = min(first + i, count - 1);
            logs[i] = __ldcg(log_sums + split * queries);
            parts[i] = __ldcg(reinterpret_cast<const uint4 *>(partial_out + size_t(split) * values));
        }
#pragma unroll
        for (int i = 0; i < AHEAD; i++)
            splits.add(i && first + i >= count ? -INFINITY : logs[i], 1, vec8::unpack(parts[i]));
    } while (!ALL && (first += AHEAD) < count);
    return splits.result();
}
