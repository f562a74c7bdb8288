/* GEMV: y = x w^T for tiled weights and a few rows of x, as in autoregressive decoding. On Hopper, most matrices take
 * ordered_gemv.cu.
 *
 * Tiling:   a thread block takes 32 rows of w and 8 rows of x. Its 8 warps share out the steps of 64 columns, load them
 *           straight from memory to registers, and add their sums at the end.
 * Budget:   memory. A launch is short, so its start-up counts: a dense GEMV loads its first weights while the previous
 *           kernel is still running.
 * Numerics: as tiled_gemm.cu, with the sums in another fixed order. */
#include "runtime/backend/cuda/gemm.cuh"

namespace {

constexpr int WARPS = 8;

template <matrix_layout LAYOUT>
__global__ void __launch_bounds__(WARPS *WARP, 2) gemv(const __grid_constant__ gemm_job job) {
    constexpr int AHEAD = LAYOUT_BITS(LAYOUT) == 4 ? 3 : 2; /* steps that are loaded before they are needed */
    const int warp = __shfl_sync(ALL_LANES, threadIdx.x / WARP, 0), lane = threadIdx.x % WARP;
    const int first = job.w.steps * blockIdx.z / job.splits + warp, steps = job.w.steps * (blockIdx.z + 1) / job.splits;
    if (job.route.counts) await_inputs();
    const chunk mine = find_chunk<GEMV_ROWS>(job, blockIdx.y);
    if (!mine.rows) return;
    const char *weights = first_step(job.w, mine.expert, blockIdx.x / 4) + blockIdx.x % 4 * job.w.strip_bytes;
    const typename strip_share<LAYOUT>::offsets own(job.w.groups);
    strip_share<LAYOUT> shares[AHEAD];
    const auto load_weights = [&](int slot, int step) {
        if (step < steps) shares[slot].load(weights + size_t(step) * step_bytes(job.w), own);
    };
#pragma unroll
    for (int slot = 0; slot < AHEAD; slot++) load_weights(slot, first + slot * WARPS);
    if (!job.route.counts) await_inputs();

    const device_bf16 *x = source_row(job, mine.target(job, lane / 4 < mine.rows ? lane / 4 : 0)) + lane % 4 * 2;
    uint32_t b[AHEAD][8];
    const auto load_x = [&](int slot, int step) {
        const int cols = step < steps ? job.w.cols - step * TILE_COLS : 0;
        const auto pair = [&](int p) { return *reinterpret_cast<const uint32_t *>(x + step * TILE_COLS + 8 * p); };
        if (cols >= TILE_COLS)
            for (int p = 0; p < 8; p++) b[slot][p] = pair(p);
        else
            for (int p = 0; p < 8; p++) b[slot][p] = 8 * p < cols ? pair(p) : 0;
    };
#pragma unroll
    for (int slot = 0; slot < AHEAD; slot++) load_x(slot, first + slot * WARPS);

    float sums[2][4] = {};
    for (int step = first; step < steps;) {
#pragma unroll
        for (int slot = 0; slot < AHEAD; slot++, step += WARPS) {
            if (step >= steps) break;
#pragma unroll
            for (int i = 0; i < 8; i++) {
                const int k = i / 2, frag = i % 2;
                uint32_t a[4];
                shares[slot].operand(frag, k, a);
                mma(sums[frag], a, b[slot][2 * k], b[slot][2 * k + 1]);
            }
            if (step + AHEAD * WARPS >= steps) continue;
            load_weights(slot, step + AHEAD * WARPS);
            load_x(slot, step + AHEAD * WARPS);
        }
    }

    __shared__ float4 partial[WARPS][2][WARP];
    for (int i = 0; i < 2; i++) partial[warp][i][lane] = {sums[0][i], sums[0][i + 2], sums[1][i], sums[1][i + 2]};
    __syncthreads();
    const int row = lane % 4 * 2 + warp;
    if (warp >= 2 || row >= mine.rows) return;
    float4 total = {};
    for (int from = 0; from < WARPS; from++) {
        const float4 part = partial[from][warp][lane];
        total = {total.x + part.x, total.y + part.y, total.z + part.z, total.w + part.w};
    }
    const int target = mine.target(job, row);
    result_writer(job, mine.expert, blockIdx.x * 32 + lane / 4 * 4, blockIdx.z)
        .write(target, job.from_pairs ? job.route.weights[target] : 1, true_sums<LAYOUT>(total));
}

} // namespace

void launch_gemv(cuda_queue *q, const gemm_job *job) {
    const auto kernel = with_layout(job->w.layout, [](auto layout) { return gemv<decltype(layout)::value>; });
    launch(q, kernel, dim3(ceil_div(job->w.rows, 32), most_chunks(*job, GEMV_ROWS), job->splits), WARPS * WARP, 0,
           *job);
}
