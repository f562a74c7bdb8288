/* MoE routing: chooses each row's top-k experts and their weights, and lists each expert's rows.
 * Tiling:   a warp takes a row. The work is tiny, so what counts is that it is one launch.
 * Numerics: atomics order an expert's list differently from run to run, but no result depends on that order. */
#include "runtime/backend/cuda/common.cuh"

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
__device__ void rank_by_sigmoid(const moe_router_job &job, int row, unsigned (&keys)[EACH]) {
    __shared__ float all_ranked[WARPS][EACH * WARP];
    float *ranked = all_ranked[threadIdx.x / WARP];
    const int lane = threadIdx.x % WARP, experts = job.route.experts, each = experts / job.groups;
#pragma unroll
    for (int i = 0; i < EACH; i++) {
        const int expert = i * WARP + lane;
        if (expert < experts) ranked[expert] = sigmoid(job.scores[row * experts + expert]) + job.sigmoid_bias[expert];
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

template <int EACH, bool SIGMOID>
__global__ void __launch_bounds__(WARPS *WARP) moe_router(moe_router_job job) {
    const routing &to = job.route;
    const int lane = threadIdx.x % WARP, row = blockIdx.x * WARPS + threadIdx.x / WARP;
    if (job.expert_scale && threadIdx.x * 32 < to.experts) prefetch(job.expert_scale + threadIdx.x * 32);
    await_inputs();
    if (blockIdx.x + 1 == gridDim.x) { /* an extra thread block, which has no rows, zeroes the counters */
        for (int i = threadIdx.x; i < sizeof *job.next / sizeof(int); i += WARPS * WARP)
            reinterpret_cast<int *>(job.next)[i] = 0;
        for (int i = threadIdx.x; i < to.experts + job.rows * to.per_row / 64; i += WARPS * WARP)
            job.queue->done[i] = 0;
        job.queue->next = 0;
    }
    if (row >= job.rows) return;

    const float *scores = job.scores + row * to.experts;
    unsigned keys[EACH];
    if constexpr (SIGMOID) {
        rank_by_sigmoid(job, row, keys);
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
    const int pair = row * to.per_row + lane, place = atomicAdd(&to.counts[mine.index], 1);
    to.weights[pair] = mass / total * (job.expert_scale ? job.expert_scale[mine.index] : 1);
    to.pairs[mine.index * job.rows + place] = pair;
    if (place == 0) atomicAdd(job.touched, 1);
}

} // namespace

void launch_moe_router(cuda_queue *q, const moe_router_job *job) {
    constexpr int MOST = ROUTE_EXPERTS_MAX / WARP;
    const int each = ceil_div(job->route.experts, WARP);
    const auto by_softmax = each <= 4 ? moe_router<4, false> : moe_router<MOST, false>;
    const auto by_sigmoid = each <= 8 ? moe_router<8, true> : moe_router<MOST, true>;
    launch(q, job->sigmoid_bias ? by_sigmoid : by_softmax, ceil_div(job->rows, WARPS) + 1, WARPS * WARP, 0, *job);
}
