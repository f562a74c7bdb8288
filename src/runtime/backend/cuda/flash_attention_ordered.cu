/* Deterministic decoding on Hopper: what flash_attention_decode.cu does in one launch, with the bits of a prefill.
 *
 * Tiling:   a thread block takes one KV head of one sequence, and one split of its pages, or in a batch several in
 *           turn. Four warps each score a quarter of a page's keys. Four more each repeat the page's softmax, and add
 *           up a quarter of the output's dimensions. Two producer warps fetch the keys and the values. The last thread
 *           block to finish does the merge.
 * Budget:   in a batch or a long context, memory. Otherwise the rate at which one SM reads the L2 cache.
 * Numerics: as flash_attention_paired.cu, sum for sum. Hopper's mma.sync and wgmma round alike. */
#include "runtime/backend/cuda/flash_attention_decode.cuh"

namespace {

constexpr int SCORERS = 4, MIXERS = 4, THREADS = (SCORERS + MIXERS + 2) * WARP, STAGES = 3;
constexpr int PREFETCHED_PAGES = 512; /* by all thread blocks; more would push each other out of the L2 cache */

template <int DIM>
struct shared_storage {
    static constexpr int TILE_BYTES = PAGE_TOKENS * DIM * 2;
    char tiles[2][STAGES][TILE_BYTES];    /* keys, then values */
    float4 scores[STAGES][SCORERS][WARP]; /* a stage comes free with its values */
    decode_heads<DIM> heads;
    barrier filled[2][STAGES], drained[2][STAGES], scored[STAGES];
};

/* A thread block's pages, numbered as in first_key_in_turn. */
struct decode_task {
    key_range sees;
    int splits; /* that have keys */
    int pages = 0;
    int own_page = -1, own_token; /* where the row's key and value go; the page is -1 for nowhere */

    __device__ decode_task(const attention_job &job, const device_span &s, bool writes)
        : sees(visible_keys(job, s, 0)), splits(min(ceil_div(sees.end, STRIPE_KEYS), job.splits)),
          own_token(s.position % PAGE_TOKENS) {
        for (int split = blockIdx.z; split < splits; split += gridDim.z) {
            pages += pages_of(job, split).tiles;
            if (writes && split == s.position / STRIPE_KEYS % splits) own_page = pages - 1;
        }
    }
    __device__ key_split pages_of(const attention_job &job, int split) const {
        return key_split::of<PAGE_TOKENS>(job, sees, split);
    }
};

/* A producer warp's way through the pages. */
template <int DIM>
struct page_feeder {
    int page = 0;
    const char *found = nullptr; /* each lane looks up one page */

    __device__ void feed(const attention_job &job, const decode_task &task, shared_storage<DIM> &shared, int is_value,
                         int end) {
        const int lane = threadIdx.x % WARP, page_base = job.work.spans[blockIdx.y].page_base[job.cache_kind];
#pragma unroll 1
        for (; page < end; page++) {
            if (page % WARP == 0 && page + lane < task.pages) {
                found = page_keys(job, page_base, first_key_in_turn(job, task.sees, page + lane), blockIdx.x, DIM) +
                        is_value * shared.TILE_BYTES;
                if (lane >= STAGES && lane * gridDim.x * gridDim.y * gridDim.z < PREFETCHED_PAGES)
                    prefetch_bulk(found, shared.TILE_BYTES);
            }
            const uint64_t from = __shfl_sync(ALL_LANES, uint64_t(found), page % WARP);
            const int stage = page % STAGES;
            shared.drained[is_value][stage].template await<true>(page / STAGES - 1);
            if (!elect_one()) continue;
            shared.filled[is_value][stage].expect(shared.TILE_BYTES);
            copy_bulk(shared_address(shared.tiles[is_value][stage]), reinterpret_cast<const char *>(from),
                      shared.TILE_BYTES, shared.filled[is_value][stage]);
        }
    }
};

/* Every warp that reads the row's own page patches it, with the same values. */
template <int DIM>
__device__ uint32_t await_tile(const decode_task &task, shared_storage<DIM> &shared, int is_value, int page,
                               ring_cursor at) {
    shared.filled[is_value][at.stage].template await<true>(at.lap);
    if (page == task.own_page) shared.heads.patch(shared.tiles[is_value][at.stage], task.own_token, is_value);
    return shared_address(shared.tiles[is_value][at.stage]);
}

template <int DIM>
__device__ void score(const attention_job &job, const decode_task &task, shared_storage<DIM> &shared, int quarter) {
    const int lane = threadIdx.x % WARP;
    uint32_t queries[DIM / 16][4];
    shared.heads.load_queries(job.gqa_ratio.value, queries);
    ring_cursor at;
#pragma unroll 1
    for (int page = 0; page < task.pages; page++, at.advance(STAGES)) {
        float scores[8] = {};
        score_keys<DIM>(scores, queries, await_tile(task, shared, 0, page, at) + swizzled(DIM, 16 * quarter, 0));
        __syncwarp();
        shared.drained[0][at.stage].arrive_if(lane == 0);
        shared.drained[1][at.stage].template await<true>(at.lap - 1);
        shared.scores[at.stage][quarter][lane] = {scores[0], scores[1], scores[4], scores[5]};
        __syncwarp();
        shared.scored[at.stage].arrive_if(lane == 0);
    }
}

/* Attends to one split, whose pages are the next at `at`. */
template <int DIM>
__device__ void mix(const attention_job &job, const decode_task &task, shared_storage<DIM> &shared, int quarter,
                    int split, int &page, ring_cursor &at) {
    constexpr int PIECES = DIM / 8 / MIXERS;
    const int lane = threadIdx.x % WARP, gqa_ratio = job.gqa_ratio.value;
    online_softmax softmax = {task.sees};
    float out[PIECES][4] = {};
    const key_split own = task.pages_of(job, split);
#pragma unroll 1
    for (int tile = 0; tile < own.tiles; tile++, page++, at.advance(STAGES)) {
        float scores[PAGE_TOKENS / 2];
        shared.scored[at.stage].template await<true>(at.lap);
#pragma unroll
        for (int k = 0; k < SCORERS; k++) {
            const float4 four = shared.scores[at.stage][k][lane];
            scores[8 * k] = four.x, scores[8 * k + 1] = four.y, scores[8 * k + 4] = four.z, scores[8 * k + 5] = four.w;
        }
        const int first_key = own.first_key<PAGE_TOKENS>(job, tile);
        if (!softmax.sees_all(first_key, PAGE_TOKENS)) softmax.mask(scores, 0, first_key);
        const float factor = softmax.raise(scores, 0, job.scale * LOG2_E);
        softmax.weigh(scores, 0, job.scale * LOG2_E);
        for (auto &sums : out) sums[0] *= factor, sums[1] *= factor;
        const uint32_t values = await_tile(task, shared, 1, page, at);
#pragma unroll
        for (int k = 0; k < SCORERS; k++) {
            const uint32_t weights[4] = {pack_pair(scores[8 * k], scores[8 * k + 1]), 0,
                                         pack_pair(scores[8 * k + 4], scores[8 * k + 5]), 0};
#pragma unroll
            for (int n = 0; n < PIECES; n += 2) {
                uint32_t b[4];
                ldmatrix_transposed(b, values + swizzled(DIM, 16 * k + lane % 16, quarter * PIECES + n + lane / 16));
                mma(out[n], weights, b[0], b[1]);
                mma(out[n + 1], weights, b[2], b[3]);
            }
        }
        __syncwarp();
        shared.drained[1][at.stage].arrive_if(lane == 0);
    }
    const int head = blockIdx.x * gqa_ratio + min(lane / 4, gqa_ratio - 1);
    const auto [factor, log_sum] = softmax.finish(job.sinks && split == 0 ? job.sinks + head : nullptr);
    const size_t share = size_t(split * job.rows + blockIdx.y) * job.heads + head;
    if (task.splits > 1 && quarter == 0 && lane % 4 == 0 && lane / 4 < gqa_ratio) job.partial_lse[share] = log_sum;
    device_bf16 *to = (task.splits > 1 ? job.partial_out : job.out) + share * DIM + quarter * PIECES * 8 + lane % 4 * 2;
#pragma unroll
    for (int n = 0; n < PIECES; n++)
        if (lane / 4 < gqa_ratio)
            *reinterpret_cast<uint32_t *>(to + 8 * n) = pack_pair(out[n][0] * factor, out[n][1] * factor);
}

template <int DIM>
__global__ void __launch_bounds__(THREADS, 2)
    flash_attention_ordered(const __grid_constant__ attention_job job, const __grid_constant__ rope_job op) {
    if constexpr (HAS_HOPPER) {
        extern __shared__ __align__(ATOM_BYTES) char memory[];
        auto &shared = *reinterpret_cast<shared_storage<DIM> *>(memory);
        const int warp = __shfl_sync(ALL_LANES, threadIdx.x / WARP, 0), producer = warp - SCORERS - MIXERS;
        const decode_task task(job, job.work.spans[blockIdx.y], op.written_heads > job.heads);
        if (!task.pages) return;
        if (const int stage = threadIdx.x; stage < STAGES) {
            shared.filled[0][stage].init(1), shared.drained[0][stage].init(SCORERS);
            shared.filled[1][stage].init(1), shared.drained[1][stage].init(MIXERS);
            shared.scored[stage].init(SCORERS);
            fence_for_async<true>();
        }
        __syncthreads();
        page_feeder<DIM> feeder;
        if (producer >= 0) feeder.feed(job, task, shared, producer, min(task.pages, STAGES));
        shared.heads.template compute<SCORERS + MIXERS>(job, op, blockIdx.y, blockIdx.x, task.own_page >= 0);
        __syncthreads();
        if (producer >= 0) {
            feeder.feed(job, task, shared, producer, task.pages);
        } else if (warp < SCORERS) {
            score(job, task, shared, warp);
        } else {
            ring_cursor at;
#pragma unroll 1
            for (int split = blockIdx.z, page = 0; split < task.splits; split += gridDim.z)
                mix(job, task, shared, warp - SCORERS, split, page, at);
        }
        if (task.splits == 1 || !finishes_last(job, min(task.splits, gridDim.z))) return;
        const int values = job.gqa_ratio.value * DIM, own = threadIdx.x * 8;
        const int at = blockIdx.y * job.heads * DIM + blockIdx.x * values + own;
        if (own < values) merge_splits<8>(job, at, task.splits).store(job.out + at);
    }
}

template <int DIM>
void launch_dim(cuda_queue *q, const attention_job &job, const rope_job &op) {
    const int to_fill = 2 * q->sm_count / (job.kv_heads * job.rows);
    const dim3 grid(job.kv_heads, job.rows, min(max(to_fill, 1), job.splits));
    leave_room_beside(q, flash_attention_ordered<DIM>);
    launch(q, flash_attention_ordered<DIM>, grid, THREADS, sizeof(shared_storage<DIM>), job, op);
}

} // namespace

void launch_ordered_attention(cuda_queue *q, attention_job job, const attention_op *op) {
    (job.head_dim == 64 ? launch_dim<64> : launch_dim<128>)(q, job, rope_job_of(op));
}
