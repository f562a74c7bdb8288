/* Fused attention over cache pages, for every kind of span.
 *
 * Tiling:   the (row, head) queries that share a KV head are packed together. A block is two groups of four warps,
 *           each with 64 queries and their running softmax and output in registers. A head of 512 would not fit
 *           there, so both groups then take the same 64 queries, and half of the output's dimensions each.
 *           Tiles of keys and of values pass through a ring in shared memory. The last warp to finish with a slot
 *           refills it, so no warp waits for another, and one group's softmax overlaps the other's products.
 *           A quantized cache has no ring: the whole block expands one tile at a time into shared memory.
 * Budget:   arithmetic: 4 * queries * keys * head_dim FLOP; a sliding layer of a 26B step is 5.4 GFLOP.
 * Numerics: float32 scores and sums; the weights are rounded to bfloat16 for their product with the values. */
#include "backend/cuda/pages.cuh"

namespace {

constexpr int GROUP_THREADS = 4 * WARP, THREADS = 2 * GROUP_THREADS;

template <int DIM_, bool HOPPER_, bool QUANTIZED_>
struct config {
    static constexpr int DIM = DIM_, OUT_DIM = DIM < 256 ? DIM : 256, QUERIES = DIM <= 256 ? 128 : 64;
    static constexpr bool HOPPER = HOPPER_, QUANTIZED = QUANTIZED_;
    /* Without Hopper, everything must fit in 99 KB. */
    static constexpr int TILE_BYTES = DIM <= 128 ? PAGE_TOKENS * DIM * 2 : (HOPPER ? 32 : 16) * 1024;
    static constexpr int KEYS = TILE_BYTES / (DIM * 2), SLOTS = !QUANTIZED && (HOPPER || DIM <= 128) ? 4 : 2;
    static constexpr int QUERY_BYTES = QUERIES * DIM * 2, RING_END = QUERY_BYTES + SLOTS * TILE_BYTES;
    /* Groups that share queries each score half of the dimensions, if there is room to exchange the halves. */
    static constexpr bool HALVES = HOPPER && DIM > OUT_DIM;
};

template <class C>
struct ring_state {
    delivery<C::HOPPER> filled[C::SLOTS];
    unsigned readers_done[C::SLOTS];
    float4 halves[C::HALVES ? 2 : 1][C::HALVES ? C::KEYS / 8 : 1][C::HALVES ? THREADS : 1]; /* for even and odd tiles */
};

/* scores [64, KEYS] = queries keys^T */
template <class C>
__device__ void score(float (&scores)[C::KEYS / 2], uint32_t queries, uint32_t keys) {
    if constexpr (C::HOPPER) {
        const uint64_t a = describe_operand(queries, C::DIM), b = describe_operand(keys, C::DIM);
        wgmma_begin();
#pragma unroll
        for (int k = 0; k < C::OUT_DIM / 16; k++) { /* all of the head, or with HALVES the group's half */
            const int along = swizzled(C::DIM, 0, 2 * k) >> 4;
            wgmma_shared<C::KEYS>(scores, a + along, b + along, k > 0);
        }
        wgmma_commit();
        wgmma_await<0>();
        pin(scores);
    } else {
        const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP % 4;
#pragma unroll
        for (float &s : scores) s = 0;
#pragma unroll
        for (int k = 0; k < C::DIM / 16; k++) {
            uint32_t a[4], b[4];
            const int across = k / 4 * ATOM_BYTES, piece = k % 4 * 2;
            load_matrices(a, queries + swizzled(C::DIM, 16 * warp + lane % 16, piece + lane / 16) + across);
            const uint32_t corner = keys + swizzled(C::DIM, lane / 16 * 8 + lane % 8, piece + lane / 8 % 2) + across;
#pragma unroll
            for (int n = 0; n < C::KEYS / 16; n++) {
                load_matrices(b, corner + swizzled(C::DIM, 16 * n, 0));
                mma(&scores[8 * n], a, b[0], b[1]);
                mma(&scores[8 * n + 4], a, b[2], b[3]);
            }
        }
    }
}

/* Adds the scores of the thread at the same place in the other group. */
template <int COUNT>
__device__ void add_other_half(float (&scores)[COUNT], float4 (&exchange)[COUNT / 4][THREADS]) {
#pragma unroll
    for (int i = 0; i < COUNT / 4; i++)
        exchange[i][threadIdx.x] = {scores[4 * i], scores[4 * i + 1], scores[4 * i + 2], scores[4 * i + 3]};
    asm volatile("bar.sync %0, %1;" ::"r"(3 + threadIdx.x / WARP % 4), "n"(2 * WARP) : "memory");
#pragma unroll
    for (int i = 0; i < COUNT / 4; i++) {
        const float4 other = exchange[i][threadIdx.x ^ GROUP_THREADS];
        scores[4 * i] += other.x, scores[4 * i + 1] += other.y, scores[4 * i + 2] += other.z,
            scores[4 * i + 3] += other.w;
    }
}

/* out [64, OUT_DIM] += weights values */
template <class C>
__device__ void mix(float (&out)[C::OUT_DIM / 2], const float (&weights)[C::KEYS / 2], uint32_t values) {
    uint32_t a[C::KEYS / 16][4];
#pragma unroll
    for (int i = 0; i < C::KEYS / 4; i++) a[i / 4][i % 4] = pack_pair(weights[2 * i], weights[2 * i + 1]);
    if constexpr (C::HOPPER) {
        pin(out);
        wgmma_begin();
#pragma unroll
        for (int k = 0; k < C::KEYS / 16; k++)
            wgmma_transposed<C::OUT_DIM>(out, a[k],
                                         describe_operand(values, C::DIM) + (swizzled(C::DIM, 16 * k, 0) >> 4));
        wgmma_commit();
        wgmma_await<0>();
        pin(out);
    } else {
        const int lane = threadIdx.x % WARP;
#pragma unroll
        for (int k = 0; k < C::KEYS / 16; k++)
#pragma unroll
            for (int n = 0; n < C::OUT_DIM / 16; n++) {
                uint32_t b[4];
                load_matrices_transposed(b, values + swizzled(C::DIM, lane % 16, n % 4 * 2 + lane / 16) +
                                                swizzled(C::DIM, 16 * k, n / 4 * 8));
                mma(&out[8 * n], a[k], b[0], b[1]);
                mma(&out[8 * n + 4], a[k], b[2], b[3]);
            }
    }
}

/* The positions that a row sees: span_first_key and span_end_key of backend/batch.h. */
struct key_range {
    int first, end;
};

__device__ key_range visible_keys(const attention_job &job, const device_span &s, int row) {
    const int anchor = s.position + (s.canvas ? 0 : row), window = job.window;
    key_range keys = {window ? max(0, anchor - window + 1) : 0, s.position + (s.canvas ? s.rows : row + 1)};
    if (job.row_images) {
        const image_extent own = job.row_images[s.first_row + row];
        if (own.end) keys = {job.whole_images ? min(keys.first, own.first) : keys.first, own.end};
    }
    return keys;
}

/* The running softmax of one of a thread's two queries, in powers of 2. Four lanes share a query. */
struct running_softmax {
    key_range sees;
    float top = -INFINITY, sum = 0;

    /* Turns the query's scores into weights, and returns the factor for its output so far. */
    template <int COUNT>
    __device__ float absorb(float (&scores)[COUNT], int half, int first_key, float scale) {
        if (first_key < sees.first || first_key + 2 * COUNT > sees.end) {
#pragma unroll
            for (int i = 0; i < COUNT / 2; i++) {
                const int key = first_key + i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2;
                if (key < sees.first || key >= sees.end) scores[i / 2 * 4 + 2 * half + i % 2] = -INFINITY;
            }
        }
        float best = -INFINITY;
#pragma unroll
        for (int i = 0; i < COUNT / 2; i++) best = fmaxf(best, scores[i / 2 * 4 + 2 * half + i % 2]);
        best = fmaxf(best, __shfl_xor_sync(ALL_LANES, best, 1));
        best = fmaxf(best, __shfl_xor_sync(ALL_LANES, best, 2)) * scale;
        /* Any reference point near the maximum will do. Keeping the old one spares rescaling the output. */
        constexpr float SLACK = 6;
        const float old_top = top;
        if (best > top + SLACK) top = best;
        const float shift = top == -INFINITY ? 0 : top, factor = top == old_top ? 1 : fast_exp2(old_top - shift);
        sum *= factor;
#pragma unroll
        for (int i = 0; i < COUNT / 2; i++) {
            float &s = scores[i / 2 * 4 + 2 * half + i % 2];
            s = fast_exp2(fmaf(s, scale, -shift));
            sum += s;
        }
        return factor;
    }
};

/* Which queries and keys a block takes. */
struct assignment {
    device_span s;
    int sharing;            /* query heads for each KV head */
    int first_query, count; /* a span's queries are numbered row * sharing + head */
    int first_tile, tiles;

    template <class C>
    __device__ static assignment find(const attention_job &job) {
        assignment a;
        a.sharing = job.heads / job.kv_heads;
        int block = gridDim.y - 1 - blockIdx.y; /* later rows see more keys, so they start first */
        const device_span *s = job.work.spans;
        for (int blocks; block >= (blocks = ceil_div(s->rows * a.sharing, C::QUERIES)); s++) block -= blocks;
        a.s = *s;
        a.first_query = block * C::QUERIES;
        a.count = min(C::QUERIES, a.s.rows * a.sharing - a.first_query);
        const int first = visible_keys(job, a.s, a.row(0)).first / C::KEYS;
        const int all = ceil_div(visible_keys(job, a.s, a.row(a.count - 1)).end, C::KEYS) - first;
        a.first_tile = first + all * int(blockIdx.z) / job.splits;
        a.tiles = first + all * int(blockIdx.z + 1) / job.splits - a.first_tile;
        return a;
    }
    __device__ int row(int query) const { return (first_query + query) / sharing; }
    /* The query's number among all of the batch's [rows, heads]. */
    __device__ size_t index(const attention_job &job, int query) const {
        return size_t(s.first_row + row(query)) * job.heads + blockIdx.x * sharing + (first_query + query) % sharing;
    }
};

/* By the whole block: the keys from `position` on to the first slot, and their values to the second. */
template <class C>
__device__ void fill_slots(const attention_job &job, int page_base, int position, char *slots) {
    __syncthreads();
#pragma unroll 1
    for (int is_value = 0; is_value < 2; is_value++, slots += C::TILE_BYTES) {
        const int token = position % PAGE_TOKENS;
        if (is_quantized(job, position)) {
            const coded_head head(job, page_base, position, blockIdx.x, is_value);
            if (head.bits == 8)
                expand_tile<8, C::KEYS, C::DIM, THREADS>(head, token, is_value, slots);
            else
                expand_tile<4, C::KEYS, C::DIM, THREADS>(head, token, is_value, slots);
        } else {
            const char *from =
                page_keys(job, page_base, position, blockIdx.x, C::DIM) + (is_value * PAGE_TOKENS + token) * C::DIM * 2;
            for (int at = threadIdx.x * 16; at < C::TILE_BYTES; at += THREADS * 16)
                copy_async(shared_address(slots + at), from + at);
        }
    }
    commit_copies();
    await_copies<0>();
    fence_for_async<C::HOPPER>();
    __syncthreads();
}

template <class C>
__device__ void attend(const attention_job &job) {
    extern __shared__ __align__(ATOM_BYTES) char shared[];
    ring_state<C> &ring = *reinterpret_cast<ring_state<C> *>(shared + C::RING_END);
    const int thread = threadIdx.x, lane = thread % WARP, warp = __shfl_sync(ALL_LANES, thread / WARP, 0),
              group = warp / 4;
    const assignment mine = assignment::find<C>(job);
    const int page_base = job.cache_kind ? mine.s.page_base[1] : mine.s.page_base[0];
    const int group_query = C::QUERIES == 128 ? 64 * group : 0, group_dim = C::QUERIES == 128 ? 0 : C::OUT_DIM * group;
    const unsigned readers = C::QUERIES == 128 && mine.count <= 64 ? 4 : 8;

    /* The ring carries each tile's keys, then its values. */
    const auto source = [&](int item) -> const char * {
        if (C::QUANTIZED || item >= 2 * mine.tiles) return nullptr;
        const int position = (mine.first_tile + item / 2) * C::KEYS;
        return page_keys(job, page_base, position, blockIdx.x, C::DIM) +
               (item % 2 * PAGE_TOKENS + position % PAGE_TOKENS) * C::DIM * 2;
    };
    const auto slot_of = [&](int item) {
        return shared_address(shared) + C::QUERY_BYTES + item % C::SLOTS * C::TILE_BYTES;
    };
    const auto finish_with = [&](int item, const char *next) {
        if (!next) return;
        __syncwarp();
        const unsigned before = lane == 0 ? atomicInc(&ring.readers_done[item % C::SLOTS], readers - 1) : 0;
        if (__shfl_sync(ALL_LANES, before, 0) == readers - 1)
            ring.filled[item % C::SLOTS].fetch(slot_of(item), next, C::TILE_BYTES);
    };
    const char *first_source = warp < C::SLOTS ? source(warp) : nullptr;
    if (thread < C::SLOTS) {
        ring.filled[thread].init();
        ring.readers_done[thread] = 0;
        fence_for_async<C::HOPPER>();
    }
    __syncthreads();
    await_inputs();

    if (first_source) ring.filled[warp].fetch(slot_of(warp), first_source, C::TILE_BYTES);
    for (int query = thread / 8; query < (readers == 4 ? 64 : C::QUERIES); query += THREADS / 8) {
        const device_bf16 *from = job.queries + mine.index(job, min(query, mine.count - 1)) * job.head_dim;
#pragma unroll
        for (int piece = thread % 8; piece < C::DIM / 8; piece += 8) {
            const bool real = piece * 8 < job.head_dim;
            copy_async(shared_address(shared) + swizzled(C::DIM, query, piece), from + (real ? piece * 8 : 0), real);
        }
    }
    commit_copies();
    await_copies<0>();
    fence_for_async<C::HOPPER>();
    __syncthreads();
    if (!C::QUANTIZED && warp >= readers) return;

    const int warp_query = group_query + warp % 4 * 16;
    running_softmax softmax[2];
    for (int half = 0; half < 2; half++)
        softmax[half].sees = visible_keys(job, mine.s, mine.row(min(warp_query + 8 * half + lane / 4, mine.count - 1)));
    float out[C::OUT_DIM / 2] = {};
#pragma unroll 1
    for (int item = 0; item < 2 * mine.tiles; item += 2) {
        const int first_key = (mine.first_tile + item / 2) * C::KEYS;
        const char *next_keys = source(item + C::SLOTS);
        float scores[C::KEYS / 2];
        if constexpr (C::QUANTIZED) {
            fill_slots<C>(job, page_base, first_key, shared + C::QUERY_BYTES);
            if (warp >= readers) continue;
        } else {
            ring.filled[item % C::SLOTS].await(item / C::SLOTS);
        }
        const int scored = C::HALVES ? group_dim / ATOM_COLS * ATOM_BYTES : 0;
        score<C>(scores, shared_address(shared) + group_query * C::DIM * 2 + scored, slot_of(item) + scored);
        finish_with(item, next_keys);
        if constexpr (C::HALVES) add_other_half(scores, ring.halves[item / 2 % 2]);

        const float factors[2] = {softmax[0].absorb(scores, 0, first_key, job.scale * LOG2_E),
                                  softmax[1].absorb(scores, 1, first_key, job.scale * LOG2_E)};
        if (__any_sync(ALL_LANES, factors[0] != 1 || factors[1] != 1)) {
#pragma unroll
            for (int i = 0; i < C::OUT_DIM / 2; i++) out[i] *= factors[i / 2 % 2];
        }
        if constexpr (!C::QUANTIZED) ring.filled[(item + 1) % C::SLOTS].await(item / C::SLOTS);
        mix<C>(out, scores, slot_of(item + 1) + group_dim / ATOM_COLS * ATOM_BYTES);
        finish_with(item + 1, next_keys ? next_keys + PAGE_TOKENS * C::DIM * 2 : nullptr);
    }

    if (warp >= readers) return;

    /* The output goes through the queries' shared memory, to leave in whole 16-byte pieces. */
    asm volatile("bar.sync %0, %1;" ::"r"(C::QUERIES == 128 ? 1 + group : 1),
                 "n"(C::QUERIES == 128 ? GROUP_THREADS : THREADS)
                 : "memory");
    const size_t share = size_t(blockIdx.z) * job.work.rows * job.heads;
#pragma unroll
    for (int half = 0; half < 2; half++) {
        const int query = warp_query + 8 * half + lane / 4;
        float sum = softmax[half].sum;
        sum += __shfl_xor_sync(ALL_LANES, sum, 1);
        sum += __shfl_xor_sync(ALL_LANES, sum, 2);
        const float factor = sum == 0 ? 0 : 1 / sum;
        if (job.splits > 1 && query < mine.count && lane % 4 == 0 && group_dim == 0)
            job.share_logs[share + mine.index(job, query)] = softmax[half].top + __log2f(sum);
#pragma unroll
        for (int n = 0; n < C::OUT_DIM / 8; n++)
            *reinterpret_cast<uint32_t *>(shared + swizzled(C::DIM, query, group_dim / 8 + n) + lane % 4 * 4) =
                pack_pair(out[4 * n + 2 * half] * factor, out[4 * n + 2 * half + 1] * factor);
    }
    __syncwarp();
    for (int query = warp_query + lane / 8; query < min(warp_query + 16, mine.count); query += 4) {
        device_bf16 *to = (job.splits > 1 ? job.shares : job.out) + (share + mine.index(job, query)) * job.head_dim;
#pragma unroll
        for (int n = 0; n < C::OUT_DIM / 64; n++) {
            const int piece = group_dim / 8 + 8 * n + lane % 8;
            if (piece * 8 < job.head_dim)
                *reinterpret_cast<uint4 *>(to + piece * 8) =
                    *reinterpret_cast<const uint4 *>(shared + swizzled(C::DIM, query, piece));
        }
    }
}

template <class C>
__global__ void __launch_bounds__(THREADS, 1) attention(const __grid_constant__ attention_job job) {
    if constexpr (HAS_HOPPER || !C::HOPPER) attend<C>(job);
}

constexpr int MERGE_THREADS = 128;

/* A thread takes 8 dimensions of one query, and weighs each split's output by its share of the softmax. */
template <int AHEAD>
__global__ void __launch_bounds__(MERGE_THREADS) merge_shares(attention_job job) {
    await_inputs();
    const size_t queries = size_t(job.work.rows) * job.heads,
                 at = (size_t(blockIdx.x) * MERGE_THREADS + threadIdx.x) * 8;
    const size_t query = unsigned(at) / unsigned(job.head_dim);
    if (query >= queries) return;
    float top = -1e30f, sum = 0;
    eight out = {};
    for (int first = 0; first < job.splits; first += AHEAD) {
        float logs[AHEAD];
        eight shares[AHEAD];
#pragma unroll
        for (int i = 0; i < AHEAD; i++) {
            const size_t split = min(first + i, job.splits - 1);
            logs[i] = first + i < job.splits ? job.share_logs[split * queries + query] : -INFINITY;
            shares[i] = eight::load(job.shares + split * queries * job.head_dim + at);
        }
#pragma unroll
        for (int i = 0; i < AHEAD; i++) {
            const float new_top = fmaxf(top, logs[i]), fade = fast_exp2(top - new_top),
                        weight = fast_exp2(logs[i] - new_top);
            out = out * fade + shares[i] * weight;
            sum = sum * fade + weight;
            top = new_top;
        }
    }
    (out * (1 / sum)).store(job.out + at);
}

template <int DIM, bool QUANTIZED>
void launch_kind(cuda_queue *q, const attention_job &job, int query_blocks) {
    const dim3 grid(job.kv_heads, query_blocks, job.splits);
    using Hopper = config<DIM, true, QUANTIZED>;
    using Common = config<DIM, false, QUANTIZED>;
    if (q->hopper)
        launch(q, attention<Hopper>, grid, THREADS, Hopper::RING_END + sizeof(ring_state<Hopper>), job);
    else
        launch(q, attention<Common>, grid, THREADS, Common::RING_END + sizeof(ring_state<Common>), job);
}

template <int DIM>
void launch_dim(cuda_queue *q, const attention_job &job, int query_blocks) {
    (job.cache_bits ? launch_kind<DIM, true> : launch_kind<DIM, false>)(q, job, query_blocks);
}

} // namespace

void launch_attention(cuda_queue *q, const attention_job *job, int query_blocks) {
    switch (cached_head_dim(job->head_dim)) {
    case 64: launch_dim<64>(q, *job, query_blocks); break;
    case 128: launch_dim<128>(q, *job, query_blocks); break;
    case 256: launch_dim<256>(q, *job, query_blocks); break;
    default: launch_dim<512>(q, *job, query_blocks);
    }
    if (job->splits > 1)
        launch(q, job->splits <= 4 ? merge_shares<4> : merge_shares<8>,
               ceil_div(job->work.rows * job->heads * job->head_dim / 8, MERGE_THREADS), MERGE_THREADS, 0, *job);
}
