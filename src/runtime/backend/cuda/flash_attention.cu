/* Flash attention over the paged KV cache, for any span. It serves GPUs before Hopper, and any quantized KV cache.
 *
 * Tiling:   the (row, head) queries that share a KV head are packed together. A thread block is two groups of four
 *           warps, each with 64 queries and their online softmax and output in registers. A head of 512 would not fit
 *           there, so both groups then take the same 64 queries, and half of the output's dimensions each. Tiles of
 *           keys and of values pass through a ring buffer in shared memory. With TMA, the last warp to finish with a
 *           slot refills it, so no warp waits for another, and one group's softmax overlaps the other's MMAs. Without,
 *           one warp's copies would hold up the rest, so all of them copy the next tile. A quantized cache has no ring:
 *           the whole thread block dequantizes one tile at a time.
 * Budget:   arithmetic: 4 * queries * keys * head_dim FLOP; a sliding layer of a 26B step is 5.4 GFLOP.
 * Numerics: float32 scores and sums; the softmax weights are rounded to bfloat16 to multiply the values. */
#include "runtime/backend/cuda/flash_attention.cuh"
#include "runtime/backend/cuda/int8.cuh"

namespace {

constexpr int THREADS = 2 * GROUP_THREADS;

template <int DIM_, bool HOPPER_, bool QUANTIZED_>
struct config {
    static constexpr int DIM = DIM_, OUT_DIM = DIM < 256 ? DIM : 256, QUERIES = DIM <= 256 ? 128 : 64;
    static constexpr bool HOPPER = HOPPER_, QUANTIZED = QUANTIZED_, TMA = HOPPER && !QUANTIZED;
    /* Without Hopper, all shared memory must fit in 99 KB. The queries then stay in registers. */
    static constexpr int TILE_BYTES = DIM <= 128 ? PAGE_TOKENS * DIM * 2 : (HOPPER ? 32 : 16) * 1024;
    static constexpr int KEYS = TILE_BYTES / (DIM * 2), SLOTS = QUANTIZED ? 2 : 4;
    static constexpr int QUERY_BYTES = QUERIES * DIM * 2, RING = HOPPER ? QUERY_BYTES : 0;
    /* The output is staged at the start, in as many bytes as the queries have. */
    static constexpr int RING_END = RING + SLOTS * TILE_BYTES > QUERY_BYTES ? RING + SLOTS *TILE_BYTES : QUERY_BYTES;
    static constexpr bool HALVES = DIM > OUT_DIM; /* groups that share queries each score half of the dimensions */
};

template <class C>
struct ring_state {
    async_fetch<C::HOPPER> filled[C::SLOTS];
    unsigned readers_done[C::SLOTS];
    float4 halves[C::HALVES ? 2 : 1][C::HALVES ? C::KEYS / 8 : 1][C::HALVES ? THREADS : 1]; /* for even and odd tiles */
};

/* A group's queries, as far as it scores them: for wgmma, in shared memory. */
template <class C, bool HOPPER = C::HOPPER>
struct query_operand {
    uint32_t address;

    __device__ query_operand(const attention_job &job, const assignment &mine, int warp_query, int group_dim,
                             char *shared)
        : address(shared_address(shared) + swizzled(C::DIM, warp_query / 64 * 64, group_dim / 8)) {
        load_queries<C>(job, mine, shared);
        __syncthreads();
    }

    /* scores [64, KEYS] = queries keys^T */
    __device__ void score(float (&scores)[C::KEYS / 2], uint32_t keys) const {
        const uint64_t a = describe_operand(address, C::DIM), b = describe_operand(keys, C::DIM);
        wgmma_begin();
#pragma unroll
        for (int k = 0; k < C::OUT_DIM / 16; k++) {
            const int along = swizzled(C::DIM, 0, 2 * k) >> 4;
            wgmma_shared<C::KEYS>(scores, a + along, b + along, k > 0);
        }
        wgmma_commit();
        wgmma_await<0>();
        pin(scores);
    }
};

/* For mma.sync, each warp's 16 in its registers. */
template <class C>
struct query_operand<C, false> {
    uint32_t a[C::OUT_DIM / 16][4];

    __device__ query_operand(const attention_job &job, const assignment &mine, int warp_query, int group_dim, char *) {
        const int lane = threadIdx.x % WARP;
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const int query = min(warp_query + 8 * half + lane / 4, mine.count - 1);
            const device_bf16 *from =
                job.queries + size_t(mine.index(job, query)) * job.head_dim + group_dim + lane % 4 * 2;
#pragma unroll
            for (int p = 0; p < C::OUT_DIM / 8; p++)
                a[p / 2][p % 2 * 2 + half] =
                    group_dim + 8 * p < job.head_dim ? *reinterpret_cast<const uint32_t *>(from + 8 * p) : 0;
        }
    }

    __device__ void score(float (&scores)[C::KEYS / 2], uint32_t keys) const {
        const int lane = threadIdx.x % WARP;
        /* With few keys, one chain of dependent MMAs for each score would leave the tensor cores idle. */
        constexpr int CHAINS = C::KEYS == 16 ? 2 : 1;
        float sums[CHAINS][C::KEYS / 2] = {};
#pragma unroll
        for (int k = 0; k < C::OUT_DIM / 16; k++) {
            const uint32_t corner =
                keys + swizzled(C::DIM, lane / 16 * 8 + lane % 8, k % 4 * 2 + lane / 8 % 2) + k / 4 * ATOM_BYTES;
#pragma unroll
            for (int n = 0; n < C::KEYS / 16; n++) {
                uint32_t b[4];
                ldmatrix(b, corner + swizzled(C::DIM, 16 * n, 0));
                mma(&sums[k % CHAINS][8 * n], a[k], b[0], b[1]);
                mma(&sums[k % CHAINS][8 * n + 4], a[k], b[2], b[3]);
            }
        }
#pragma unroll
        for (int i = 0; i < C::KEYS / 2; i++) scores[i] = CHAINS == 1 ? sums[0][i] : sums[0][i] + sums[CHAINS - 1][i];
    }
};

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
                ldmatrix_transposed(b, values + swizzled(C::DIM, lane % 16, n % 4 * 2 + lane / 16) +
                                           swizzled(C::DIM, 16 * k, n / 4 * 8));
                mma(&out[8 * n], a[k], b[0], b[1]);
                mma(&out[8 * n + 4], a[k], b[2], b[3]);
            }
    }
}

/* The whole thread block starts to copy a tile. */
template <class C>
__device__ void copy_tile(uint32_t to, const char *from) {
#pragma unroll
    for (int at = 0; at < C::TILE_BYTES; at += THREADS * 16)
        copy_async(to + at + threadIdx.x * 16, from + at + threadIdx.x * 16);
}

/* The whole thread block loads the keys from `position` on into the first slot, and their values into the second. */
template <class C>
__device__ void fill_slots(const attention_job &job, int page_base, int kv_head, int position, char *slots) {
    __syncthreads();
#pragma unroll 1
    for (int is_value = 0; is_value < 2; is_value++, slots += C::TILE_BYTES) {
        const int token = position % PAGE_TOKENS;
        if (is_quantized(job, position)) {
            const quantized_head head(job, page_base, position, kv_head, is_value);
            if (head.bits == 8)
                expand_tile<8, C::KEYS, C::DIM, THREADS>(head, token, is_value, slots);
            else
                expand_tile<4, C::KEYS, C::DIM, THREADS>(head, token, is_value, slots);
        } else {
            const char *from =
                page_keys(job, page_base, position, kv_head, C::DIM) + (is_value * PAGE_TOKENS + token) * C::DIM * 2;
            copy_tile<C>(shared_address(slots), from);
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
    const assignment mine = assignment::find<C, 1>(job);
    const int page_base = job.cache_kind ? mine.s.page_base[1] : mine.s.page_base[0];
    const int group_query = C::QUERIES == 128 ? 64 * group : 0, group_dim = C::QUERIES == 128 ? 0 : C::OUT_DIM * group;
    const unsigned readers = C::QUERIES == 128 && mine.count <= 64 ? 4 : 8;

    /* The ring carries each tile's keys, then its values. */
    const auto source = [&](int item) -> const char * {
        if (C::QUANTIZED || item >= 2 * mine.tiles) return nullptr;
        const int position = mine.first_key<C::KEYS>(job, item / 2);
        return page_keys(job, page_base, position, mine.kv_head, C::DIM) +
               (item % 2 * PAGE_TOKENS + position % PAGE_TOKENS) * C::DIM * 2;
    };
    const auto slot_of = [&](int item) { return shared_address(shared) + C::RING + item % C::SLOTS * C::TILE_BYTES; };
    const auto finish_with = [&](int item, const char *next) {
        if (!next) return;
        __syncwarp();
        const unsigned before = lane == 0 ? atomicInc(&ring.readers_done[item % C::SLOTS], readers - 1) : 0;
        if (__shfl_sync(ALL_LANES, before, 0) == readers - 1)
            ring.filled[item % C::SLOTS].fetch(slot_of(item), next, C::TILE_BYTES);
    };
    const auto copy_ahead = [&](int item, const char *keys) {
        if (!keys) return;
        copy_tile<C>(slot_of(item), keys);
        copy_tile<C>(slot_of(item + 1), keys + PAGE_TOKENS * C::DIM * 2);
        commit_copies();
    };
    const char *first_source = !C::TMA ? source(0) : warp < C::SLOTS ? source(warp) : nullptr;
    const char *ahead = C::TMA ? nullptr : source(2);
    if (thread < C::SLOTS) {
        ring.filled[thread].init();
        ring.readers_done[thread] = 0;
        fence_for_async<C::HOPPER>();
    }
    __syncthreads();
    await_inputs();

    if constexpr (!C::TMA)
        copy_ahead(0, first_source);
    else if (first_source)
        ring.filled[warp].fetch(slot_of(warp), first_source, C::TILE_BYTES);
    const int warp_query = group_query + warp % 4 * 16;
    const query_operand<C> queries(job, mine, warp_query, group_dim, shared);
    if (C::TMA && warp >= readers) return;

    online_softmax softmax[2];
    for (int half = 0; half < 2; half++)
        softmax[half].sees = visible_keys(job, mine.s, mine.row(min(warp_query + 8 * half + lane / 4, mine.count - 1)));
    float out[C::OUT_DIM / 2] = {};
#pragma unroll 1
    for (int item = 0; item < 2 * mine.tiles; item += 2) {
        const int first_key = mine.first_key<C::KEYS>(job, item / 2);
        const char *next_keys = source(item + C::SLOTS);
        float scores[C::KEYS / 2];
        if constexpr (C::TMA) {
            ring.filled[item % C::SLOTS].await(item / C::SLOTS);
        } else if constexpr (C::QUANTIZED) {
            fill_slots<C>(job, page_base, mine.kv_head, first_key, shared + C::RING);
        } else {
            await_copies<0>();
            __syncthreads();
            copy_ahead(item + 2, ahead);
            ahead = next_keys;
        }
        if (!C::TMA && warp >= readers) continue;
        queries.score(scores, slot_of(item) + group_dim / ATOM_COLS * ATOM_BYTES);
        if constexpr (C::TMA) finish_with(item, next_keys);
        if constexpr (C::HALVES) add_other_half(scores, ring.halves[item / 2 % 2]);

        float factors[2];
        mask_and_raise(softmax, scores, first_key, job.scale, factors);
        weigh(softmax, scores, job.scale);
        rescale(out, factors);
        if constexpr (C::TMA) ring.filled[(item + 1) % C::SLOTS].await(item / C::SLOTS);
        mix<C>(out, scores, slot_of(item + 1) + group_dim / ATOM_COLS * ATOM_BYTES);
        if constexpr (C::TMA) finish_with(item + 1, next_keys ? next_keys + PAGE_TOKENS * C::DIM * 2 : nullptr);
    }

    if (warp >= readers) return;

    asm volatile("bar.sync 1, %0;" ::"r"(readers * WARP) : "memory");
    store_output<C>(job, mine, softmax, out, warp_query, group_dim, shared);
}

template <class C>
__global__ void __launch_bounds__(THREADS, 1) flash_attention(const __grid_constant__ attention_job job) {
    if constexpr (HAS_HOPPER || !C::HOPPER) attend<C>(job);
}

constexpr int MERGE_THREADS = 128;

/* Merges the splits of the keys. A thread takes 8 dimensions of one query. */
template <int AHEAD, bool ALL>
__global__ void __launch_bounds__(MERGE_THREADS, 8) merge_attention(const __grid_constant__ attention_job job) {
    const unsigned width = job.heads * job.head_dim, at = (blockIdx.x * MERGE_THREADS + threadIdx.x) * 8;
    await_inputs();
    if (at < job.rows * width)
        merge_splits<AHEAD, ALL>(job, at, job.splits).store(job.out + size_t(job.first_row) * width + at);
}

/* The same with a thread block for each row, which also quantizes it for the output projection. */
template <int AHEAD>
__global__ void __launch_bounds__(HIDDEN_MAX / 8)
    merge_and_quantize(const __grid_constant__ attention_job job, int8_rows quantized) {
    const unsigned at = (blockIdx.x * blockDim.x + threadIdx.x) * 8;
    await_inputs();
    const vec8 merged = merge_splits<AHEAD, true>(job, at, job.splits);
    merged.store(job.out + at);
    store_quantized(merged.rounded(), true, quantized, at);
}

template <int DIM, bool QUANTIZED>
void launch_kind(cuda_queue *q, const attention_job &job, int query_blocks) {
    const dim3 grid(job.kv_heads, query_blocks, job.splits);
    using Hopper = config<DIM, true, QUANTIZED>;
    using Common = config<DIM, false, QUANTIZED>;
    if (q->hopper)
        launch(q, flash_attention<Hopper>, grid, THREADS, Hopper::RING_END + sizeof(ring_state<Hopper>), job);
    else
        launch(q, flash_attention<Common>, grid, THREADS, Common::RING_END + sizeof(ring_state<Common>), job);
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
}

bool launch_merge_and_quantize(cuda_queue *q, const attention_job *job, int8_rows quantized) {
    const int width = job->heads * job->head_dim;
    if (job->splits > 4 || job->rows != job->work.rows || width % (8 * WARP) || width > HIDDEN_MAX) return false;
    launch(q, job->splits <= 2 ? merge_and_quantize<2> : merge_and_quantize<4>, job->rows, width / 8, 0, *job,
           quantized);
    return true;
}

void launch_merge_attention(cuda_queue *q, const attention_job *job) {
    launch(q,
           job->splits <= 2   ? merge_attention<2, true>
           : job->splits <= 4 ? merge_attention<4, true>
                              : merge_attention<8, false>,
           ceil_div(job->rows * job->heads * job->head_dim / 8, MERGE_THREADS), MERGE_THREADS, 0, *job);
}
