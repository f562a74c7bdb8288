/* The sparse soft embedding: a sum over a row's likely tokens, in place of a GEMM over the whole vocabulary.
 * runtime/backend/sparse_soft_embedding.h says which tokens are kept.
 * Tiling:   to select, a thread block takes a row, and reads only the groups of weights whose sums are large enough. To
 *           sum, a thread block takes 256 columns of a row, and its warps share out the tokens.
 * Budget:   memory: an embedding for each token kept, 5.6 KB on the 26B. The GEMM takes as long as reading the table
 *           once, so a slice that keeps nearly as many tokens as the vocabulary has uses the GEMM.
 * Numerics: float32, in a fixed order. Masses are counted in integers, so the order of atomics changes nothing. */
#include "runtime/backend/cuda/row_sweep.cuh"
#include "runtime/backend/cuda/weight_tiles.cuh"
#include "runtime/backend/sparse_soft_embedding.h"

namespace {

constexpr int SELECT_THREADS = 512, SELECT_WARPS = SELECT_THREADS / WARP, TOO_MANY = INT_MAX / 1024;
constexpr float MASS_UNIT = 0x1p-31f;

/* The factor that turns a row's weights into probabilities. */
__device__ float normalizer(const row_summary &row) { return expf(row.shift - row.top - row.log_sum); }

/* An exclusive prefix sum of `own` over the thread block. */
__device__ int claim_places(int own, int &total) {
    __shared__ int warp_totals[SELECT_WARPS];
    const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP, through = warp_inclusive_sum(own);
    __syncthreads();
    if (lane == WARP - 1) warp_totals[warp] = through;
    __syncthreads();
    const int each = lane < SELECT_WARPS ? warp_totals[lane] : 0;
    total = __reduce_add_sync(ALL_LANES, each);
    return through - own + __reduce_add_sync(ALL_LANES, lane < warp ? each : 0);
}

/* The groups of a row that may hold a token with p >= least, in rising order. Every thread calls every method. */
struct candidates {
    enum { MOST = 6144 }; /* a row with more groups has a flat tail, and goes to the GEMM */
    int (&list)[MOST];
    const device_bf16 *weights;
    const float *sums;
    int groups, count;
    float factor;

    /* Fills in the list, and returns this thread's share of the mass of the groups left out. */
    __device__ float find(float least) {
        const int each = ceil_div(groups, SELECT_THREADS), first = threadIdx.x * each, end = min(first + each, groups);
        const float bar = 0.99f * least / factor; /* a weight may have been rounded up past its group's sum */
        int own = 0;
        float rest = 0;
#pragma unroll 8
        for (int group = first; group < end; group++) {
            own += sums[group] >= bar;
            rest += sums[group] >= bar ? 0 : sums[group];
        }
        int place = claim_places(own, count);
        for (int group = first; own && count <= MOST && group < end; group++)
            if (sums[group] >= bar) list[place++] = group;
        __syncthreads();
        return rest * factor;
    }
    /* The listed groups are read in pieces of 8 tokens. */
    __device__ int pieces() const { return count * (HEAD_GROUP / 8); }
    __device__ int first_token(int piece) const {
        return list[piece / (HEAD_GROUP / 8)] * HEAD_GROUP + piece % (HEAD_GROUP / 8) * 8;
    }
    __device__ vec8 probabilities(int piece) const { return vec8::load(weights + first_token(piece)) * factor; }
};

/* How many levels the row must keep, or 0 if keeping `most` would still drop too much mass. */
__device__ int levels_to_keep(candidates &row, int most) {
    __shared__ uint32_t masses[SPARSE_LEVELS];
    const float least = sparse_least(most);
    if (threadIdx.x < SPARSE_LEVELS) masses[threadIdx.x] = 0;
    float rest = row.find(least);
    if (row.count > row.MOST) return 0;
#pragma unroll 2
    for (int piece = threadIdx.x; piece < row.pieces(); piece += SELECT_THREADS)
        for (float p : row.probabilities(piece).v) {
            if (p >= least) atomicAdd(&masses[sparse_level(p)], uint32_t(p / MASS_UNIT));
            rest += p >= least ? 0 : p;
        }
    float dropped = total_of({rest, 0}).x;
    if (!(dropped <= SPARSE_DROPPED_MAX)) return 0;
    while (most > 1 && (dropped += masses[most - 1] * MASS_UNIT) <= SPARSE_DROPPED_MAX) most--;
    return most;
}

/* Lists the tokens with p >= least in `kept`. Returns how many there are, or TOO_MANY. */
__device__ int list_tokens(candidates &row, float least, kept_token *kept, int capacity) {
    row.find(least);
    int count = 0;
    for (int first = 0, more; first < row.pieces(); first += SELECT_THREADS, count += more) {
        const int piece = first + threadIdx.x;
        const vec8 p = piece < row.pieces() ? row.probabilities(piece) : vec8{};
        int own = 0;
        for (float value : p.v) own += value >= least;
        int place = count + claim_places(own, more);
        if (count + more > capacity) return TOO_MANY;
#pragma unroll
        for (int i = 0; i < 8; i++)
            if (p.v[i] >= least) kept[place++] = {row.first_token(piece) + i, p.v[i]};
    }
    return count;
}

__global__ void __launch_bounds__(SELECT_THREADS, 2)
    select_tokens(const __grid_constant__ head_job job, sparse_rows to) {
    __shared__ int list[candidates::MOST];
    const size_t index = blockIdx.x, groups = job.pitch / HEAD_GROUP;
    const bool wanted = span_of(job, index).soft_embedding_out;
    await_inputs();
    const row_summary summary = job.summaries[index];
    candidates row = {
        list, job.weights + index * job.pitch, job.group_weights + index * groups, int(groups), 0, normalizer(summary)};
    int levels = 0;
    /* High entropy rules a row out without reading it. Most other rows need no look at their least likely tokens. */
    if (wanted && summary.entropy < logf(to.row_capacity))
        for (int most = SPARSE_LEVELS - 4; !levels && most <= SPARSE_LEVELS && row.count <= row.MOST; most += 2)
            levels = levels_to_keep(row, most);
    const int count = levels
                          ? list_tokens(row, sparse_least(levels), to.kept + index * to.row_capacity, to.row_capacity)
                      : wanted ? TOO_MANY
                               : 0;
    if (threadIdx.x == 0) to.counts[index] = count;
}

__global__ void decide(sparse_rows lists, int rows, int budget, bool in_graph, cudaGraphConditionalHandle need_dense) {
    await_inputs();
    int total = 0;
    for (int row = threadIdx.x; row < rows; row += WARP) total += lists.counts[row];
    const bool is_dense = __reduce_add_sync(ALL_LANES, total) > budget;
    if (threadIdx.x) return;
    *lists.is_dense = is_dense;
    if (in_graph) cudaGraphSetConditional(need_dense, is_dense);
}

constexpr int SUM_WARPS = 8, SUM_COLS = WARP * 8;

template <bool PLAIN>
__global__ void __launch_bounds__(SUM_WARPS *WARP, 4)
    store_soft_embeddings(const __grid_constant__ head_job job, sparse_rows lists,
                          const __grid_constant__ device_matrix table, const float *mixed, float scale) {
    __shared__ __align__(16) float partial[SUM_WARPS][SUM_COLS];
    const int row = blockIdx.y, lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
    const int col = blockIdx.x * SUM_COLS + threadIdx.x;
    const device_span &s = span_of(job, row);
    await_inputs();
    if (!s.soft_embedding_out) return;
    float *soft_embedding = s.soft_embedding_out + size_t(job.first_output + row - s.first_output) * job.hidden;
    if (*lists.is_dense) {
        if (col < job.hidden)
            soft_embedding[col] = mixed[size_t(row) * job.hidden + col] * normalizer(job.summaries[row]) * scale;
        return;
    }
    constexpr int AHEAD = 8;
    const kept_token *kept = lists.kept + size_t(row) * lists.row_capacity;
    const int count = lists.counts[row];
    const int piece = min(blockIdx.x * WARP + lane, job.hidden / 8 - 1);
    const device_bf16 *plain = reinterpret_cast<const device_bf16 *>(table.data) + piece * 8;
    const auto entry = [&](int first) {
        return first + lane % AHEAD < count ? kept[first + lane % AHEAD] : kept_token{};
    };
    vec8 sum = {};
    kept_token next = entry(warp * AHEAD);
    for (int first = warp * AHEAD; first < count; first += SUM_WARPS * AHEAD) {
        const kept_token own = next;
        next = entry(first + SUM_WARPS * AHEAD);
        if constexpr (!PLAIN) {
            for (int i = 0; i < AHEAD; i++)
                sum = sum + read_weights(table, __shfl_sync(ALL_LANES, own.token, i), piece) *
                                __shfl_sync(ALL_LANES, own.weight, i);
        } else {
            uint4 bits[AHEAD];
#pragma unroll
            for (int i = 0; i < AHEAD; i++)
                bits[i] =
                    *reinterpret_cast<const uint4 *>(plain + size_t(__shfl_sync(ALL_LANES, own.token, i)) * job.hidden);
#pragma unroll
            for (int i = 0; i < AHEAD; i++) sum = sum + vec8::unpack(bits[i]) * __shfl_sync(ALL_LANES, own.weight, i);
        }
    }
    sum.store(&partial[warp][lane * 8]);
    __syncthreads();
    float total = 0;
    for (int from = 0; from < SUM_WARPS; from++) total += partial[from][threadIdx.x];
    if (col < job.hidden) soft_embedding[col] = total * scale;
}

/* A warp takes a strip of one step. It goes through shared memory, so that the stores are whole rows. */
template <matrix_layout LAYOUT>
__global__ void __launch_bounds__(TILE_STRIPS *WARP)
    dequantize_tiles(device_matrix w, int first_tile, device_bf16 *to) {
    constexpr int PITCH = TILE_COLS / 2 + 4; /* in pairs; it spreads the rows over the banks */
    __shared__ __align__(16) uint32_t pairs[TILE_STRIPS][WARP][PITCH];
    const int strip = threadIdx.x / WARP, lane = threadIdx.x % WARP, step = blockIdx.x;
    strip_share<LAYOUT> share;
    share.load(first_step(w, 0, first_tile + blockIdx.y) + size_t(step) * step_bytes(w) + strip * w.strip_bytes,
               {w.groups});
#pragma unroll
    for (int i = 0; i < 8; i++) {
        const int frag = i % 2, k = i / 2;
        uint32_t a[4];
        share.operand(frag, k, a);
#pragma unroll
        for (int j = 0; j < 4; j++)
            pairs[strip][(frag * 2 + j % 2) * 8 + lane / 4][8 * k + j / 2 * 4 + lane % 4] = a[j];
    }
    __syncwarp();
    await_inputs();
    const int col = step * TILE_COLS + lane % 8 * 8;
    for (int place = lane / 8; col < w.cols && place < WARP; place += 4) {
        const size_t row = blockIdx.y * TILE_ROWS + strip * WARP + place % 8 * 4 + place / 8;
        const uint4 bits = *reinterpret_cast<const uint4 *>(&pairs[strip][place][lane % 8 * 4]);
        (vec8::unpack(bits) * sum_gain(LAYOUT)).store(to + row * w.cols + col);
    }
}

} // namespace

void launch_dequantize_tiles(cuda_queue *q, const device_matrix *w, int first_tile, int tiles, device_bf16 *to) {
    const auto kernel = with_layout(w->layout, [](auto layout) { return dequantize_tiles<decltype(layout)::value>; });
    launch(q, kernel, dim3(w->steps, tiles), TILE_STRIPS * WARP, 0, *w, first_tile, to);
}

void launch_select_tokens(cuda_queue *q, const head_job *job, sparse_rows to,
                          const cudaGraphConditionalHandle *need_dense) {
    launch(q, select_tokens, job->rows, SELECT_THREADS, 0, *job, to);
    launch(q, decide, 1, WARP, 0, to, job->rows, min(job->vocabulary / 8 * 7, TOO_MANY - 1), need_dense != nullptr,
           need_dense ? *need_dense : 0);
}

void launch_store_soft_embeddings(cuda_queue *q, const head_job *job, sparse_rows from, const device_matrix *table,
                                  const float *mixed, float scale) {
    launch(q, table->layout == LAYOUT_PLAIN ? store_soft_embeddings<true> : store_soft_embeddings<false>,
           dim3(ceil_div(job->hidden, SUM_COLS), job->rows), SUM_WARPS * WARP, 0, *job, from, *table, mixed, scale);
}
