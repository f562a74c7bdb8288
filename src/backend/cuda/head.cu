/* Reduces rows of logits to their choices, and to the weights of the soft embedding.
 * Tiling:   a block keeps a segment of 8,192 logits in registers; a warp then merges a row's segments.
 * Budget:   memory. Capped logits are bounded, so their weights need no maximum, and one pass does everything:
 *           268 MB read and 134 MB written in a 26B step, 133 us at 3.03 TB/s. Unbounded ones take a second pass.
 * Numerics: float32, in a fixed order; the weights are rounded to bfloat16. */
#include "backend/cuda/logits.cuh"

namespace {

constexpr int THREADS = 256, RUNS = HEAD_SEGMENT / THREADS / 8;
constexpr float BOUNDED_SHIFT = 8;

__device__ int first_token(int run) { return blockIdx.x * HEAD_SEGMENT + (run * THREADS + threadIdx.x) * 8; }

__device__ eight read_z(const head_job &job, const logit_row &row, int first) {
    eight z = first < job.vocabulary ? eight::load(row.raw + first) : eight{};
#pragma unroll
    for (int i = 0; i < 8; i++) z.v[i] = row.z(z.v[i]);
    if (first + 8 > job.vocabulary) {
#pragma unroll
        for (int i = 0; i < 8; i++) z.v[i] = first + i < job.vocabulary ? z.v[i] : -1e30f;
    }
    return z;
}

template <bool DRAWS>
__global__ void __launch_bounds__(THREADS) summarize_segments(const __grid_constant__ head_job job) {
    __shared__ ranked best_slots[WARP], pick_slots[WARP];
    __shared__ float2 sum_slots[WARP];
    const logit_row row(job, blockIdx.y);
    await_inputs();
    eight z[RUNS];
    ranked best = {-INFINITY, 0};
#pragma unroll
    for (int run = 0; run < RUNS; run++) z[run] = read_z(job, row, first_token(run));
#pragma unroll
    for (int i = 0; i < RUNS * 8; i++)
        if (z[i / 8].v[i % 8] > best.value) best = {z[i / 8].v[i % 8], first_token(i / 8) + i % 8};
    best = block_best(best, best_slots);

    const float to_weight = __expf(best.value - BOUNDED_SHIFT);
    float2 sums = {};
#pragma unroll
    for (int run = 0; run < RUNS; run++) {
        eight mass;
#pragma unroll
        for (int i = 0; i < 8; i++) {
            const float below = z[run].v[i] - best.value;
            mass.v[i] = fast_exp2(below * LOG2_E);
            sums = {sums.x + mass.v[i], fmaf(mass.v[i], below, sums.y)};
        }
        if (job.weights && job.bounded && first_token(run) < job.pitch)
            (mass * to_weight).store(job.weights + size_t(blockIdx.y) * job.pitch + first_token(run));
    }
    sums = block_sum(sums, sum_slots);

    ranked pick = best;
    if (DRAWS && row.choose.temperature > 0 && !row.is_filtered()) {
        pick = ranked::none();
#pragma unroll 1
        for (int run = 0; run < RUNS; run++) {
            const eight again = read_z(job, row, first_token(run));
#pragma unroll
            for (int i = 0; i < 8; i++) pick.keep_better(row.draw(again.v[i], best.value, first_token(run) + i));
        }
        pick = block_best(pick, pick_slots);
    }
    if (threadIdx.x == 0)
        job.segments[blockIdx.y * gridDim.x + blockIdx.x] = {best.value, sums.x,     sums.y,
                                                             pick.value, best.index, pick.index};
}

__global__ void __launch_bounds__(WARP) merge_segments(const __grid_constant__ head_job job, int count) {
    const logit_row row(job, blockIdx.x);
    await_inputs();
    const segment_summary *segments = job.segments + blockIdx.x * count;
    ranked best = ranked::none(), pick = ranked::none();
    for (int i = threadIdx.x; i < count; i += WARP) {
        best.keep_better({segments[i].top, segments[i].best});
        pick.keep_better({segments[i].pick_score, segments[i].pick});
    }
    best = warp_best(best);
    pick = warp_best(pick);
    float sum = 0, moment = 0;
    for (int i = threadIdx.x; i < count; i += WARP) {
        const float below = segments[i].top - best.value, factor = expf(below);
        sum += factor * segments[i].sum;
        moment += factor * (segments[i].moment + below * segments[i].sum);
    }
    sum = warp_sum(sum);
    moment = warp_sum(moment);
    if (threadIdx.x) return;
    const int picked = min(pick.index, job.vocabulary - 1); /* a row of NaN has no pick */
    job.summaries[blockIdx.x] = {best.value, logf(sum), job.bounded ? BOUNDED_SHIFT : best.value};
    job.choices[blockIdx.x] = {best.index, picked, expf(row.z(row.raw[picked]) - best.value) / sum,
                               logf(sum) - moment / sum};
}

__global__ void __launch_bounds__(THREADS) write_weights(const __grid_constant__ head_job job) {
    const logit_row row(job, blockIdx.y);
    await_inputs();
    const float shift = job.summaries[blockIdx.y].shift;
    for (int run = 0; run < RUNS && first_token(run) < job.pitch; run++) {
        eight z = read_z(job, row, first_token(run));
        for (float &value : z.v) value = __expf(value - shift);
        z.store(job.weights + size_t(blockIdx.y) * job.pitch + first_token(run));
    }
}

__global__ void __launch_bounds__(THREADS) gather_outputs(head_job job, const device_bf16 *x, device_bf16 *gathered) {
    const size_t from = job.work.output_rows[job.first_output + blockIdx.x];
    await_inputs();
    for (int col = threadIdx.x * 8; col < job.hidden; col += THREADS * 8)
        eight::load(x + from * job.hidden + col).store(gathered + size_t(blockIdx.x) * job.hidden + col);
}

__global__ void __launch_bounds__(THREADS) store_signals(head_job job, const float *mixed, float scale) {
    const int row = job.work.output_rows[job.first_output + blockIdx.x];
    const device_span &s = job.work.spans[job.work.row_spans[row]];
    await_inputs();
    if (!s.signal_out) return;
    const row_summary summary = job.summaries[blockIdx.x];
    const float factor = expf(summary.shift - summary.top - summary.log_sum);
    float *signal = s.signal_out + size_t(row - s.first_row) * job.hidden;
    for (int col = threadIdx.x * 8; col < job.hidden; col += THREADS * 8)
        (eight::load(mixed + size_t(blockIdx.x) * job.hidden + col) * factor * scale).store(signal + col);
}

} // namespace

void launch_gather_outputs(cuda_queue *q, const head_job *job, const device_bf16 *x, device_bf16 *gathered) {
    launch(q, gather_outputs, job->rows, THREADS, 0, *job, x, gathered);
}

void launch_choose(cuda_queue *q, const head_job *job) {
    const dim3 grid(ceil_div(job->vocabulary, HEAD_SEGMENT), job->rows);
    launch(q, job->draws ? summarize_segments<true> : summarize_segments<false>, grid, THREADS, 0, *job);
    launch(q, merge_segments, job->rows, WARP, 0, *job, int(grid.x));
    if (job->weights && !job->bounded) launch(q, write_weights, grid, THREADS, 0, *job);
}

void launch_store_signals(cuda_queue *q, const head_job *job, const float *mixed, float scale) {
    launch(q, store_signals, job->rows, THREADS, 0, *job, mixed, scale);
}
