/* Flash decoding in one launch, for a batch of one row a sequence: RMSNorm and RoPE of q and k, the write to the KV
 * cache, attention, and the merge of split-KV.
 *
 * Tiling:   a thread block takes one KV head of one sequence, and a split of its keys. The query heads that share it
 *           are the rows of one MMA. Each of four warps takes 16 keys at a time through its own ring buffer, and
 *           fetches the first while the previous kernel is still running. The last split to finish does the merge.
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
    bool is_last;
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

template <int DIM, bool HOPPER>
__device__ void attend(const attention_job &job, const rope_job &op) {
    extern __shared__ __align__(ATOM_BYTES) char memory[];
    auto &shared = *reinterpret_cast<shared_storage<DIM, HOPPER> *>(memory);
    const int lane = threadIdx.x % WARP, warp = __shfl_sync(ALL_LANES, threadIdx.x / WARP, 0);
    const int kv_head = blockIdx.x, row = blockIdx.y, split = blockIdx.z, gqa_ratio = job.heads / job.kv_heads;
    const device_span &s = job.work.spans[row];
    const int page_base = s.page_base[job.cache_kind], position = s.position;
    const key_range sees = visible_keys(job, s, 0);
    const int all = position / KEYS + 1 - sees.first / KEYS;
    const int first = sees.first / KEYS + all * split / job.splits + warp;
    const int end = warp < WARPS ? sees.first / KEYS + all * (split + 1) / job.splits : 0;

    const auto source = [&](int tile) -> const char * {
        return tile < end ? page_keys(job, page_base, tile * KEYS, kv_head, DIM) + tile * KEYS % PAGE_TOKENS * DIM * 2
                          : nullptr;
    };
    const auto fetch = [&](const char *keys, int is_value, int stage) {
        if (keys)
            fetch_once(shared.filled[warp][is_value][stage], shared_address(shared.warps[warp].tiles[is_value][stage]),
                       keys + is_value * PAGE_TOKENS * DIM * 2, shared.TILE_BYTES);
    };
    if (warp < WARPS && lane < 2 * STAGES)
        shared.filled[warp][lane / STAGES][lane % STAGES].init(), fence_for_async<HOPPER>();
    __syncwarp();
#pragma unroll
    for (int stage = 0; stage < STAGES; stage++) {
        const char *keys = source(first + stage * WARPS);
        fetch(keys, 0, stage), fetch(keys, 1, stage);
    }

    /* The last split covers the new token. Its helper warps compute that key and value while the others do q. */
    const bool writes = split == job.splits - 1 && op.written_heads > job.heads;
    shared.heads.template compute<WARPS>(job, op, row, kv_head, writes);
    __syncthreads();

    if (warp < WARPS) {
        uint32_t queries[DIM / 16][4];
        shared.heads.load_queries(gqa_ratio, queries);
        online_softmax softmax = {sees};
        float out[DIM / 8][2] = {};
        ring_cursor at;
#pragma unroll 1
        for (int tile = first; tile < end; tile += WARPS, at.advance(STAGES)) {
            const char *next = source(tile + STAGES * WARPS);
            const auto await_tile = [&](int is_value) {
                char *data = shared.warps[warp].tiles[is_value][at.stage];
                shared.filled[warp][is_value][at.stage].await(at.lap);
                if (writes && tile == position / KEYS) shared.heads.patch(data, position % KEYS, is_value);
                return shared_address(data);
            };
            float scores[8] = {};
            score_keys<DIM>(scores, queries, await_tile(0));
            softmax.mask(scores, 0, tile * KEYS);
            const float factor = softmax.raise(scores, 0, job.scale * LOG2_E);
            softmax.weigh(scores, 0, job.scale * LOG2_E);
            fetch(next, 0, at.stage);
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
            fetch(next, 1, at.stage);
        }
        const float sum = softmax.total();
        if (lane % 4 == 0) shared.softmax[warp][lane / 4] = {softmax.top, sum};
#pragma unroll
        for (int n = 0; n < DIM / 8; n++)
            *reinterpret_cast<float2 *>(&shared.warps[warp].out[lane / 4][8 * n + lane % 4 * 2]) = {out[n][0],
                                                                                                    out[n][1]};
    }
    __syncthreads();

    /* From here on a thread takes 8 dimensions of one query. */
    const size_t all_queries = size_t(job.rows) * job.heads,
                 first_query = size_t(row) * job.heads + kv_head * gqa_ratio;
    for (int at = threadIdx.x * 8; at < gqa_ratio * DIM; at += THREADS * 8) {
        merger warps;
#pragma unroll
        for (int from = 0; from < WARPS; from++) {
            const float2 state = shared.softmax[from][at / DIM];
            warps.add(state.x, state.y, vec8::load(&shared.warps[from].out[at / DIM][at % DIM]));
        }
        if (job.sinks && split == 0) warps.add(job.sinks[kv_head * gqa_ratio + at / DIM] * LOG2_E, 1, vec8{});
        const size_t share = split * all_queries + first_query;
        warps.result().store((job.splits > 1 ? job.partial_out : job.out) + share * DIM + at);
        if (job.splits > 1 && at % DIM == 0) job.partial_lse[share + at / DIM] = warps.top + __log2f(warps.sum);
    }
    if (job.splits == 1) return;
    __syncthreads();
    if (threadIdx.x == 0) {
        unsigned before;
        asm volatile("atom.acq_rel.gpu.inc.u32 %0, [%1], %2;"
                     : "=r"(before)
                     : "l"(job.splits_done + row * job.kv_heads + kv_head), "r"(job.splits - 1)
                     : "memory");
        shared.is_last = before == job.splits - 1;
    }
    __syncthreads();
    for (int at = threadIdx.x * 8; shared.is_last && at < gqa_ratio * DIM; at += THREADS * 8)
        merge_splits<8>(job, first_query * DIM + at).store(job.out + first_query * DIM + at);
}

template <int DIM, bool HOPPER>
__global__ void __launch_bounds__(THREADS, 2)
    flash_attention_decode(const __grid_constant__ attention_job job, const __grid_constant__ rope_job op) {
    if constexpr (HAS_HOPPER || !HOPPER) attend<DIM, HOPPER>(job, op);
}

template <int DIM>
void launch_dim(cuda_queue *q, const attention_job &job, const rope_job &op) {
    launch(q, q->hopper ? flash_attention_decode<DIM, true> : flash_attention_decode<DIM, false>,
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
    (job->head_dim == 64 ? launch_dim<64> : launch_dim<128>)(q, *job, rope_job_of(op));
}
