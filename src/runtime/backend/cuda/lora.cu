/* Adds a LoRA delta, up(down(x)), to a GEMM's result that has already been written.
 * Tiling:   a thread block takes one row at a time and up to BLOCK_OUTPUTS of its outputs. Its warps share out the
 *           ranks of down(x), and then its threads the outputs. Both matrices are small, and stay in the L2 cache.
 * Numerics: float32 throughout, and one more rounding of the result. */
#include "runtime/backend/cuda/gemm.cuh"

namespace {

constexpr int THREADS = 256, BLOCK_OUTPUTS = 8192;

__device__ void find_ranks(const lora_job &job, int expert, int target, float *ranks) {
    if (job.tokens) {
        for (int j = threadIdx.x; j < job.rank; j += THREADS)
            ranks[j] = job.down[size_t(job.tokens[target]) * job.rank + j] * job.scale;
        return;
    }
    const int cols = job.gemm.w.cols, lane = threadIdx.x % WARP;
    const device_bf16 *x = source_row(job.gemm, target);
    for (int j = threadIdx.x / WARP; j < job.rank; j += THREADS / WARP) {
        const float *down = job.down + (size_t(expert) * job.rank + j) * cols;
        float sum = 0;
        for (int col = lane * 8; col < cols; col += WARP * 8)
            for (float term : (vec8::load(x + col) * vec8::load(down + col)).v) sum += term;
        sum = warp_sum(sum);
        if (lane == 0) ranks[j] = job.gemm.from_pairs ? sum * job.gemm.route.weights[target] : sum;
    }
}

__device__ void add_outputs(const lora_job &job, int expert, int target, const float *ranks) {
    const gemm_job &p = job.gemm;
    const int end = min(job.outputs, int(blockIdx.y + 1) * BLOCK_OUTPUTS), half = p.w.rows / 2;
    for (int output = blockIdx.y * BLOCK_OUTPUTS + threadIdx.x; output < end; output += THREADS) {
        const float *up = job.up + (size_t(expert) * job.outputs + output) * job.rank;
        float sum = 0;
        for (int j = 0; j < job.rank; j += 8)
            for (float term : (vec8::load(up + j) * vec8::load(ranks + j)).v) sum += term;
        const int row = job.first_output + output;
        const size_t at = size_t(target) * p.y_pitch + (p.w.gate ? row % half * 2 + row / half : row);
        if (p.y_is_f32)
            static_cast<float *>(p.y)[at] += sum;
        else
            static_cast<device_bf16 *>(p.y)[at] = narrow(widen(static_cast<device_bf16 *>(p.y)[at]) + sum);
    }
}

__global__ void __launch_bounds__(THREADS) add_lora_delta(const __grid_constant__ lora_job job) {
    __shared__ __align__(16) float ranks[LORA_RANK_MAX];
    await_inputs();
    const routing &route = job.gemm.route;
    const int expert = blockIdx.z;
    const chunk mine =
        route.counts ? chunk{expert, 0, route.counts[expert]} : chunk{0, job.first_row, job.end_row - job.first_row};
    for (int i = blockIdx.x; i < mine.rows; i += gridDim.x) {
        const int target = mine.target(job.gemm, i), row = route.counts ? target / route.per_row : target;
        if (row < job.first_row || row >= job.end_row) continue;
        find_ranks(job, expert, target, ranks);
        __syncthreads();
        add_outputs(job, expert, target, ranks);
        __syncthreads();
    }
}

__global__ void __launch_bounds__(THREADS)
    gate_pairs(const device_bf16 *x, const float *bias, activation gate, int width, device_bf16 *y) {
    await_inputs();
    const int col = blockIdx.y * THREADS + threadIdx.x;
    if (col >= width) return;
    const size_t at = size_t(blockIdx.x) * width + col;
    const float2 pair = unpack_pair(reinterpret_cast<const uint32_t *>(x)[at]);
    y[at] = narrow(activate(gate, pair.x + (bias ? bias[col] : 0)) * (pair.y + (bias ? bias[width + col] : 0)));
}

} // namespace

void launch_lora_delta(cuda_queue *q, const lora_job *job) {
    const routing &route = job->gemm.route;
    const int rows = route.counts ? min(job->gemm.rows, 32) : job->end_row - job->first_row;
    launch(q, add_lora_delta, dim3(rows, ceil_div(job->outputs, BLOCK_OUTPUTS), route.counts ? route.experts : 1),
           THREADS, 0, *job);
}

void launch_gate_pairs(cuda_queue *q, const device_matrix *w, const float *bias, int rows, const device_bf16 *x,
                       device_bf16 *y) {
    launch(q, gate_pairs, dim3(rows, ceil_div(w->rows / 2, THREADS)), THREADS, 0, x, bias, w->gate, w->rows / 2, y);
}
