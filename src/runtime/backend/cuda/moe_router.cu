/* MoE routing: chooses each row's top-k experts and their weights, and lists each expert's rows.
 * Tiling:   a warp takes a row. The work is tiny and the experts wait for it, so what counts is its latency. On Hopper,
 *           up to 128 experts are also scored here: a cluster takes 16 rows, and each of its four thread blocks a
 *           quarter of the columns, whose weights arrive while the previous kernel is still running.
 * Numerics: atomics order an expert's list differently from run to run, but no result depends on that order. */
#include "runtime/backend/cuda/weight_tiles.cuh"

namespace {

constexpr int WARPS = 4;

__device__ float score_of(unsigned key) { return __uint_as_float(key >> 31 ? key ^ 1u << 31 : ~key); }

/* Scores become unsigned keys of the same order. Even a NaN gets one above 0, so a row always has distinct experts. */
__device__ unsigned key_of(float score) {
    const unsigned bits = __float_as_uint(score + 0.0f);
    return max(bits >> 31 ? ~bits : bits | 1u << 31, 1u);
}

/* The keys of sigmoid_routing, which are 0 outside the best groups. Lane g ranks group g. */
template <int EACH>
__device__ void rank_by_sigmoid(const moe_router_job &job, const float *scores, unsigned (&keys)[EACH]) {
    __shared__ float all_ranked[WARPS][EACH * WARP];
    float *ranked = all_ranked[threadIdx.x / WARP];
    const int lane = threadIdx.x % WARP, experts = job.route.experts, each = experts / job.groups;
#pragma unroll
    for (int i = 0; i < EACH; i++) {
        const int expert = i * WARP + lane;
        if (expert < experts) ranked[expert] = sigmoid(scores[expert]) + job.sigmoid_bias[expert];
    }
    __syncwarp();
    float best = -INFINITY, second = -INFINITY;
    for (int i = 0; lane < job.groups && i < each; i++) {
        second = fmaxf(second, fminf(best, ranked[lane * each + i]));
        best = fmaxf(best, ranked[lane * each + i]);
    }
    const unsigned own = key_of(best + second);
    int better = 0;
    for (int g = 0; g < job.groups; g++) {
        const unsigned other = __shfl_sync(ALL_LANES, own, g);
        better += other > own || (other == own && g < lane);
    }
    const unsigned kept = __ballot_sync(ALL_LANES, better < job.kept_groups);
#pragma unroll
    for (int i = 0; i < EACH; i++) {
        const int expert = i * WARP + lane;
        keys[i] = expert < experts && kept >> expert / each & 1 ? key_of(ranked[expert]) : 0;
    }
}

/* WARPS warps call this. */
__device__ void zero_counters(const moe_router_job &job) {
    const int thread = threadIdx.x % (WARPS * WARP);
    for (int i = thread; i < sizeof *job.next / sizeof(int); i += WARPS * WARP)
        reinterpret_cast<int *>(job.next)[i] = 0;
    for (int i = thread; i < job.route.experts + job.rows * job.route.per_row / 64; i += WARPS * WARP)
        job.queue->done[i] = 0;
    job.queue->next = 0;
}

__device__ void prefetch_scales(const moe_router_job &job) {
    if (job.expert_scale && threadIdx.x * 32 < job.route.experts) prefetch(job.expert_scale + threadIdx.x * 32);
}

template <int EACH, bool SIGMOID>
__device__ void route_row(const moe_router_job &job, int row, const float *scores) {
    const routing &to = job.route;
    const int lane = threadIdx.x % WARP;
    unsigned keys[EACH];
    if constexpr (SIGMOID) {
        rank_by_sigmoid(job, scores, keys);
    } else {
#pragma unroll
        for (int i = 0; i < EACH; i++) keys[i] = i * WARP + lane < to.experts ? key_of(scores[i * WARP + lane]) : 0;
    }
    ranked mine = ranked::none(); /* lane r keeps the choice of rank r */
    for (int rank = 0; rank < to.per_row; rank++) {
        unsigned top = 0, expert = UINT_MAX;
#pragma unroll
        for (int i = 0; i < EACH; i++) top = max(top, keys[i]);
        top = __reduce_max_sync(ALL_LANES, top);
#pragma unroll
        for (int i = EACH; i--;) expert = keys[i] == top ? i * WARP + lane : expert;
        expert = __reduce_min_sync(ALL_LANES, expert);
#pragma unroll
        for (int i = 0; i < EACH; i++) keys[i] = expert == i * WARP + lane ? 0 : keys[i];
        if (lane == rank) mine = {score_of(top), int(expert)};
    }
    const float best = __shfl_sync(ALL_LANES, mine.value, 0);
    const float mass = !SIGMOID ? __expf(mine.value - best) : lane < to.per_row ? sigmoid(scores[mine.index]) : 0;
    float total = mass;
    if (job.softmax_of_all) {
#pragma unroll
        for (int i = 0; i < EACH; i++) total += keys[i] ? __expf(score_of(keys[i]) - best) : 0;
    }
    total = warp_sum(total);
    if (SIGMOID) total += 1e-20f;
    if (lane >= to.per_row) return;
    const int pair = row * to.per_row + lane;
    int place = 0;
    if (job.rows == 1) /* spares the wait for an atomic's result */
        to.counts[mine.index] = 1;
    else
        place = atomicAdd(&to.counts[mine.index], 1);
    to.weights[pair] = mass / total * (job.expert_scale ? job.expert_scale[mine.index] : 1);
    to.pairs[mine.index * job.rows + place] = pair;
    if (place == 0) atomicAdd(job.touched, 1);
}

template <int EACH, bool SIGMOID>
__global__ void __launch_bounds__(WARPS *WARP) moe_router(const __grid_constant__ moe_router_job job) {
    const int row = blockIdx.x * WARPS + threadIdx.x / WARP;
    prefetch_scales(job);
    await_inputs();
    if (blockIdx.x + 1 == gridDim.x) zero_counters(job); /* an extra thread block, which has no rows */
    if (row < job.rows) route_row<EACH, SIGMOID>(job, row, job.scores + row * job.route.experts);
}

/* ---- With the scores ---- */

constexpr int CLUSTER = 4, CLUSTER_ROWS = CLUSTER * WARPS;
constexpr int SCORERS = 8; /* warps, which share out the strips and a thread block's steps */

/* A thread block's columns of the weights follow it, and then those of x. */
struct alignas(128) fused_storage {
    float parts[WARPS][CLUSTER * SCORERS][WARP]; /* each scorer's, for the rows that this thread block routes */
    barrier filled;
};

__host__ __device__ int x_pitch(int steps) { return steps * TILE_COLS + 8; /* spreads the rows over the banks */ }

/* A router of few experts leaves some of its tile's strips empty, and those are not fetched. */
__host__ __device__ int used_bytes(const device_matrix &w) {
    return ceil_div(w.rows, TILE_ROWS / TILE_STRIPS) * w.strip_bytes;
}

template <matrix_layout LAYOUT>
__global__ void __launch_bounds__(SCORERS *WARP)
    score_and_route(const __grid_constant__ gemm_job gemm, const __grid_constant__ moe_router_job job) {
    if constexpr (HAS_HOPPER) {
        extern __shared__ __align__(128) char memory[];
        auto &shared = *reinterpret_cast<fused_storage *>(memory);
        const int lane = threadIdx.x % WARP, warp = __shfl_sync(ALL_LANES, threadIdx.x / WARP, 0), rank = blockIdx.x;
        const int first = gemm.w.steps * rank / CLUSTER, steps = gemm.w.steps * (rank + 1) / CLUSTER - first;
        const int first_row = blockIdx.y * CLUSTER_ROWS, rows = min(CLUSTER_ROWS, job.rows - first_row);
        const int bytes = used_bytes(gemm.w);
        const char *weights = memory + sizeof shared;
        const auto *x = reinterpret_cast<const device_bf16 *>(weights + steps * bytes);
        if (threadIdx.x == 0) {
            shared.filled.init(1);
            fence_for_async<true>();
            shared.filled.expect(steps * (bytes + rows * TILE_COLS * 2));
            for (int step = 0; step < steps; step++)
                copy_bulk(shared_address(weights + step * bytes), gemm.w.data + (first + step) * step_bytes(gemm.w),
                          bytes, shared.filled);
        }
        prefetch_scales(job);
        float bias[TILE_ROWS / WARP];
#pragma unroll
        for (int i = 0; i < TILE_ROWS / WARP; i++)
            bias[i] = gemm.bias && i * WARP + lane < gemm.w.rows ? gemm.bias[i * WARP + lane] : 0;
        meet_cluster();
        await_inputs();
        for (int row = warp; row < rows; row += SCORERS)
            if (elect_one())
                copy_bulk(shared_address(x + row * x_pitch(steps)),
                          gemm.x + size_t(first_row + row) * gemm.w.cols + first * TILE_COLS, steps * TILE_COLS * 2,
                          shared.filled);

        const int strips = gemm.w.rows <= WARP ? 1 : gemm.w.rows <= 2 * WARP ? 2 : TILE_STRIPS, strip = warp % strips;
        const typename strip_share<LAYOUT>::offsets own(gemm.w.groups, strip * gemm.w.strip_bytes);
        float sums[2][2][4] = {};
        shared.filled.await<true>(0);
#pragma unroll 2
        for (int step = warp / strips; step < steps && strip * gemm.w.strip_bytes < bytes; step += SCORERS / strips)
            multiply_padded_step<LAYOUT>(sums, weights + step * bytes, own, x + step * TILE_COLS, x_pitch(steps));
#pragma unroll
        for (int i = 0; i < CLUSTER_ROWS / 4; i++) {
            const int row = i / 2 * 8 + lane % 4 * 2 + i % 2;
            float *to = &shared.parts[row % WARPS][rank * SCORERS + warp][lane / 4 * 4];
            if (row < rows)
                *reinterpret_cast<float4 *>(in_block(to, row / WARPS)) = row_sums<LAYOUT>(sums[i / 2], i % 2);
        }
        sync_cluster();
        /* Before the barrier, its fence would wait for these stores. */
        if (warp >= WARPS && rank == 0 && blockIdx.y == 0) zero_counters(job);

        const int row = rank * WARPS + warp;
        if (warp >= WARPS || row >= rows) return;
        float totals[TILE_STRIPS] = {}, *scores = &shared.parts[warp][0][0];
#pragma unroll
        for (int i = 0; i < CLUSTER * SCORERS; i++) totals[i % TILE_STRIPS] += shared.parts[warp][i][lane];
        if (strips <= 2) totals[0] += totals[2], totals[1] += totals[3];
        if (strips == 1) totals[0] += totals[1];
#pragma unroll
        for (int i = 0; i < TILE_STRIPS; i++) scores[i * WARP + lane] = totals[i] + bias[i];
        route_row<TILE_STRIPS, false>(job, first_row + row, scores);
    }
}

} // namespace

bool launch_fused_router(cuda_queue *q, const gemm_job *scores, const moe_router_job *job) {
    constexpr int SHARED_BYTES_MAX = 227 * 1024;
    const device_matrix &w = scores->w;
    const int steps = ceil_div(w.steps, CLUSTER), clusters = ceil_div(job->rows, CLUSTER_ROWS);
    const int bytes = sizeof(fused_storage) + steps * used_bytes(w) + CLUSTER_ROWS * x_pitch(steps) * 2;
    if (!q->hopper || job->sigmoid_bias || w.tiles > 1 || w.cols % TILE_COLS || w.steps < CLUSTER ||
        clusters * CLUSTER > q->sm_count || bytes > SHARED_BYTES_MAX)
        return false;
    const auto kernel = with_layout(w.layout, [](auto layout) { return score_and_route<decltype(layout)::value>; });
    launch_clusters(q, CLUSTER, kernel, dim3(CLUSTER, clusters), SCORERS * WARP, bytes, *scores, *job);
    return true;
}

void launch_moe_router(cuda_queue *q, const moe_router_job *job) {
    constexpr int MOST = ROUTE_EXPERTS_MAX / WARP;
    const int each = ceil_div(job->route.experts, WARP);
    const auto by_softmax = each <= 4 ? moe_router<4, false> : moe_router<MOST, false>;
    const auto by_sigmoid = each <= 8 ? moe_router<8, true> : moe_router<MOST, true>;
    launch(q, job->sigmoid_bias ? by_sigmoid : by_softmax, ceil_div(job->rows, WARPS) + 1, WARPS * WARP, 0, *job);
}
