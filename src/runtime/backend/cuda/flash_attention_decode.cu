/* Flash decoding in one launch, for a batch of one row a sequence: RMSNorm and RoPE of q and k, the write to the KV
 * cache, attention, and the merge of split-KV. For spans of a few rows it does the last two, after rope.cu.
 *
 * Tiling:   a thread block takes one KV head of one sequence, and a split of its keys. The query heads that share it,
 *           in as many rows as make up to 8 queries, are the rows of one MMA. Each of four warps takes 16 keys at a
 *           time through its own ring buffer, and fetches the first while the previous kernel is still running. The
 *           last split to finish does the merge.
 * Budget:   memory in a batch: each key and value is read once. For one request, the latency of one launch.
 * Numerics: as flash_attention.cu, with the sums in another fixed order. */
#include "runtime/backend/cuda/flash_attention_decode.cuh"

namespace {

constexpr int WARPS = 4, HELPERS = 2, THREADS = (WARPS + HELPERS) * WARP, KEYS = 16, STAGES = 2;

template <int DIM, bool HOPPER>
struct shared_storage {
    static constexpr int TILE_BYTES = KEYS * DIM * 2;
    union {
        char tiles[2][STAGES][TILE_BYTES]; /* keys, then values */
        float out[DECODE_QUERIES][DIM + 8];
    } warps[WARPS];
    decode_heads<DIM> heads;
    float2 softmax[WARPS][DECODE_QUERIES]; /* top and sum */
    async_fetch<HOPPER> filled[WARPS][2][STAGES];
};

/* Each key and value is read once, so like weights they should not displace what else is in the L2 cache. */
template <bool HOPPER>
__device__ void fetch_once(async_fetch<HOPPER> &run, uint32_t to, const char *from, int bytes) {
    if constexpr (HOPPER) {
        if (elect_one()) {
            run.filled.expect(bytes);
            weight_stream().copy(to, from, bytes, run.filled);
        }
        __syncwarp();
    } else {
        run.fetch(to, from, bytes);
    }
}

/* With FUSED, each span is one row, and `op` gives its RoPE. */
template <int DIM, bool HOPPER, bool FUSED>
__device__ void attend(const attention_job &job, const rope_job &op) {
    extern __shared__ __align__(ATOM_BYTES) char memory[];
    auto &shared = *reinterpret_cast<shared_storage<DIM, HOPPER> *>(memory);
    const int lane = threadIdx.x % WARP, warp = __shfl_sync(ALL_LANES, threadIdx.x / WARP, 0);
    const int kv_head = blockIdx.x, row = blockIdx.y, split = blockIdx.z, gqa_ratio = job.gqa_ratio.value;
    const device_span &s = job.work.spans[FUSED ? row : job.work.row_spans[row]];
    const int page_base = s.page_base[job.cache_kind], position = s.position;
    const int in_span = FUSED ? 0 : row - s.first_row, most_rows = FUSED ? 1 : DECODE_QUERIES / gqa_ratio;
    if (in_span % most_rows) return; /* an earlier row's thread block takes this one */
    const int rows = FUSED ? 1 : min(most_rows, s.rows - in_span), query_count = rows * gqa_ratio;
    const auto row_of = [&](int query) { return FUSED ? 0 : min(query / gqa_ratio, rows - 1); };
    const key_range sees = visible_keys(job, s, in_span + row_of(lane / 4));
    const int first_tile = (FUSED ? sees : visible_keys(job, s, in_span)).first / KEYS;
    const int all = (FUSED ? position : visible_keys(job, s, in_span + rows - 1).end - 1) / KEYS + 1 - first_tile;
    const int first = first_tile + all * split / job.splits + warp;
    const int end = warp < WARPS ? first_tile + all * (split + 1) / job.splits : 0;

    constexpr int TO_VALUES = PAGE_TOKENS * DIM * 2;
    const auto source = [&](int tile) -> const char * {
        return tile < end ? page_keys(job, page_base, tile * KEYS, kv_head, DIM) + tile * KEYS % PAGE_TOKENS * DIM * 2
                          : nullptr;
    };
    const auto fetch = [&](const char *keys, int is_value, int stage) {
        if (keys)
            fetch_once(shared.filled[warp][is_value][stage], shared_address(shared.warps[warp].tiles[is_value][stage]),
                       keys + is_value * TO_VALUES, shared.TILE_BYTES);
    };
    if (warp < WARPS && lane < 2 * STAGES)
        shared.filled[warp][lane / STAGES][lane % STAGES].init(), fence_for_async<HOPPER>();
    __syncwarp();
    if constexpr (!FUSED) { /* Some keys are still being written, but a prefetch to the L2 cache cannot go stale. */
        if constexpr (HOPPER)
            if (const char *keys = lane < 2 * STAGES ? source(first + lane / 2 * WARPS) : nullptr)
                prefetch_bulk(keys + lane % 2 * TO_VALUES, shared.TILE_BYTES);
        await_inputs();
    }
#pragma unroll
    for (int stage = 0; stage < STAGES; stage++) {
        const char *keys = source(first + stage * WARPS);
        fetch(keys, 0, stage), fetch(keys, 1, stage);
    }

    /* Outside the main loop, a thread takes 8 dimensions of one query. */
    static_assert(DECODE_QUERIES * DIM <= THREADS * 8);
    const int query = threadIdx.x * 8 / DIM, dim = threadIdx.x * 8 % DIM;
    const int head = (kv_head - row_of(query)) * gqa_ratio + query, in_batch = (row + row_of(query)) * job.heads + head;
    const bool has_query = query < query_count;

    /* The last split covers the new token. Its helper warps compute that key and value while the others do q. */
    const bool writes = FUSED && split == job.splits - 1 && op.written_heads > job.heads;
    if constexpr (FUSED)
        shared.heads.template compute<WARPS>(job, op, row, kv_head, writes);
    else if (has_query)
        *reinterpret_cast<uint4 *>(&shared.heads.of[query][dim]) =
            *reinterpret_cast<const uint4 *>(job.queries + in_batch * DIM + dim);
    __syncthreads();
    const bool has_sink = job.sinks && split == 0 && has_query;
    const float sink = has_sink ? job.sinks[head] : 0; /* it comes from memory while the main loop runs */

    if (warp < WARPS) {
        uint32_t queries[DIM / 16][4];
        shared.heads.load_queries(query_count, queries);
        online_softmax softmax = {sees};
        float out[DIM / 8][2] = {};
        ring_cursor slot;
#pragma unroll 1
        for (int tile = first; tile < end; tile += WARPS, slot.advance(STAGES)) {
            const char *next = source(tile + STAGES * WARPS);
            const auto await_tile = [&](int is_value) {
                char *data = shared.warps[warp].tiles[is_value][slot.stage];
                shared.filled[warp][is_value][slot.stage].await(slot.lap);
                if (writes && tile == position / KEYS) shared.heads.patch(data, position % KEYS, is_value);
                return shared_address(data);
            };
            float scores[8] = {};
            score_keys<DIM>(scores, queries, await_tile(0));
            softmax.mask(scores, 0, tile * KEYS);
            const float factor = softmax.raise(scores, 0, job.scale * LOG2_E);
            softmax.weigh(scores, 0, job.scale * LOG2_E);
            fetch(next, 0, slot.stage);
            const uint32_t weights[4] = {pack_pair(scores[0], scores[1]), 0, pack_pair(scores[4], scores[5]), 0};
            const uint32_t values = await_tile(1);
#pragma unroll
            for (int n = 0; n < DIM / 8; n += 2) {
                uint32_t b[4];
                ldmatrix_transposed(b, values + swizzled(DIM, lane % 16, n + lane / 16));
#pragma unroll
                for (int i = 0; i < 2; i++) {
                    float sums[4] = {out[n + i][0] * factor, out[n + i][1] * factor};
                    mma(sums, weights, b[2 * i], b[2 * i + 1]);
                    out[n + i][0] = sums[0], out[n + i][1] = sums[1];
                }
            }
            __syncwarp();
            fetch(next, 1, slot.stage);
        }
        const float sum = softmax.total();
        if (lane % 4 == 0) shared.softmax[warp][lane / 4] = {softmax.top, sum};
#pragma unroll
        for (int n = 0; n < DIM / 8; n++)
            *reinterpret_cast<float2 *>(&shared.warps[warp].out[lane / 4][8 * n + lane % 4 * 2]) = {out[n][0],
                                                                                                    out[n][1]};
    }
    __syncthreads();

    if (has_query) {
        merger warps;
#pragma unroll
        for (int from = 0; from < WARPS; from++) {
            const float2 state = shared.softmax[from][query];
            warps.add(state.x, state.y, vec8::load(&shared.warps[from].out[query][dim]));
        }
        if (has_sink) warps.add(sink * LOG2_E, 1, vec8{});
        const size_t share = size_t(split) * job.rows * job.heads + in_batch;
        warps.result().store((job.splits > 1 ? job.partial_out : job.out) + share * DIM + dim);
        if (job.splits > 1 && dim == 0) job.partial_lse[share] = warps.finish().log_sum;
    }
    if (job.splits == 1) return;
    const int at = in_batch * DIM + dim;
    if (finishes_last(job, job.splits) && has_query) merge_splits<8>(job, at, job.splits).store(job.out + at);
}

template <int DIM, bool HOPPER, bool FUSED>
__global__ void __launch_bounds__(THREADS, 2)
    flash_attention_decode(const __grid_constant__ attention_job job, const __grid_constant__ rope_job op) {
    if constexpr (HAS_HOPPER || !HOPPER) attend<DIM, HOPPER, FUSED>(job, op);
}

template <int DIM, bool FUSED>
void launch_dim(cuda_queue *q, const attention_job &job, const rope_job &op) {
    launch(q, q->hopper ? flash_attention_decode<DIM, true, FUSED> : flash_attention_decode<DIM, false, FUSED>,
           dim3(job.kv_heads, job.rows, job.splits), THREADS, sizeof(shared_storage<DIM, true>), job, op);
}

} // namespace

/* The ring buffers for heads of 256 would not fit in 99 KB of shared memory. */
bool decode_attention_takes(const attention_op *op) {
    const attention_shape &shape = *op->shape;
    return op->out && !op->grid_across && !shape.cache_bits && (shape.head_dim == 64 || shape.head_dim == 128) &&
           2 * shape.frequencies->length == shape.head_dim && shape.heads / shape.kv_heads <= DECODE_QUERIES;
}

void launch_decode_attention(cuda_queue *q, const attention_job *job, const attention_op *op) {
    (job->head_dim == 64 ? launch_dim<64, true> : launch_dim<128, true>)(q, *job, rope_job_of(op));
}

void launch_short_attention(cuda_queue *q, const attention_job *job) {
    (job->head_dim == 64 ? launch_dim<64, false> : launch_dim<128, false>)(q, *job, {});
}
