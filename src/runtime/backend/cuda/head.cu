/* Reduces each row of logits to its argmax, entropy and Gumbel-max sample, and to the soft embedding's weights.
 * Tiling:   a thread block keeps a segment of 8,192 logits in registers; a warp then merges a row's segments.
 * Budget:   memory. Soft-capped logits are bounded, so their weights need no maximum, and one pass does everything: 268
 *           MB read and 134 MB written in a 26B step, 133 us at 3.03 TB/s. Unbounded ones take a second pass. So
 *           does sampling, over the segments that may hold the pick, with Threefry for the tokens that may be it.
 * Numerics: float32, in a fixed order; the weights are rounded to bfloat16. */
#include "runtime/backend/cuda/row_sweep.cuh"

namespace {

constexpr int THREADS = 256, RUNS = HEAD_SEGMENT / THREADS / 8;
constexpr float BOUNDED_SHIFT = 8;

__device__ int first_token(int run) { return blockIdx.x * HEAD_SEGMENT + (run * THREADS + threadIdx.x) * 8; }

__device__ vec8 read_z(const head_job &job, const logit_row &row, int first) {
    vec8 z = first < job.vocabulary ? vec8::load(row.raw + first) : vec8{};
#pragma unroll
    for (int i = 0; i < 8; i++) z.v[i] = row.z(z.v[i]);
    if (first + 8 > job.vocabulary) {
#pragma unroll
        for (int i = 0; i < 8; i++) z.v[i] = first + i < job.vocabulary ? z.v[i] : -1e30f;
    }
    return z;
}

/* Stores this thread's weights of run number `run`, and the sum of each group of HEAD_GROUP weights. */
__device__ void store_weights(const head_job &job, int row, int run, const vec8 &weights) {
    static_assert(HEAD_GROUP == 4 * 8, "four lanes hold a group");
    const size_t at = size_t(row) * job.pitch + first_token(run);
    float sum = 0;
    for (float weight : weights.v) sum += weight;
    sum += __shfl_xor_sync(ALL_LANES, sum, 1);
    sum += __shfl_xor_sync(ALL_LANES, sum, 2);
    if (first_token(run) >= job.pitch) return;
    weights.store(job.weights + at);
    if (threadIdx.x % 4 == 0) job.group_weights[at / HEAD_GROUP] = sum;
}

/* ---- Summaries ---- */

__global__ void __launch_bounds__(THREADS, 4) summarize_segments(const __grid_constant__ head_job job) {
    await_inputs();
    const int index = blockIdx.y;
    const logit_row row(job, index);
    vec8 z[RUNS];
    ranked best = {-INFINITY, 0};
#pragma unroll
    for (int run = 0; run < RUNS; run++) z[run] = read_z(job, row, first_token(run));
#pragma unroll
    for (int i = 0; i < RUNS * 8; i++)
        if (z[i / 8].v[i % 8] > best.value) best = {z[i / 8].v[i % 8], first_token(i / 8) + i % 8};
    best = best_of(best);

    const float to_weight = __expf(best.value - BOUNDED_SHIFT);
    float2 sums = {};
#pragma unroll
    for (int run = 0; run < RUNS; run++) {
        vec8 mass;
#pragma unroll
        for (int i = 0; i < 8; i++) {
            const float below = z[run].v[i] - best.value;
            mass.v[i] = fast_exp2(below * LOG2_E);
            sums = {sums.x + mass.v[i], fmaf(mass.v[i], below, sums.y)};
        }
        if (job.weights && row.bounded) store_weights(job, index, run, mass * to_weight);
    }
    sums = total_of(sums);
    const ranked pick = ranked::none();
    if (threadIdx.x == 0)
        job.segments[index * gridDim.x + blockIdx.x] = {best.value, sums.x, sums.y, pick.value, best.index, pick.index};
}

__global__ void __launch_bounds__(WARP) merge_segments(const __grid_constant__ head_job job, int count) {
    const logit_row row(job, blockIdx.x);
    await_inputs();
    const segment_summary *segments = job.segments + blockIdx.x * count;
    ranked best = ranked::none();
    for (int i = threadIdx.x; i < count; i += WARP) best.keep_better({segments[i].top, segments[i].best});
    best = warp_best(best);
    float sum = 0, moment = 0;
    for (int i = threadIdx.x; i < count; i += WARP) {
        const float below = segments[i].top - best.value, factor = expf(below);
        sum += factor * segments[i].sum;
        moment += factor * (segments[i].moment + below * segments[i].sum);
    }
    sum = warp_sum(sum);
    moment = warp_sum(moment);
    if (threadIdx.x) return;
    const int picked = min(best.index, job.vocabulary - 1); /* a row of NaN has no best token */
    const float entropy = logf(sum) - moment / sum;
    job.summaries[blockIdx.x] = {best.value, logf(sum), row.bounded ? BOUNDED_SHIFT : best.value, entropy};
    job.choices[blockIdx.x] = {best.index, picked, expf(row.z(row.raw[picked]) - best.value) / sum, entropy};
}

__global__ void __launch_bounds__(THREADS) write_weights(const __grid_constant__ head_job job) {
    const logit_row row(job, blockIdx.y);
    await_inputs();
    if (row.bounded) return;
    const float shift = job.summaries[blockIdx.y].shift;
    for (int run = 0; run < RUNS; run++) {
        vec8 z = read_z(job, row, first_token(run));
        for (float &value : z.v) value = __expf(value - shift);
        store_weights(job, blockIdx.y, run, z);
    }
}

/* ---- Sampling ---- */

/* Whether the slice's rows of lower entropy have used up the span's entropy bound, with a margin for the host's
 * rounding. Every thread must call it. */
__device__ bool is_past_entropy_bound(const head_job &job, int index, float bound) {
    const device_span &s = span_of(job, index);
    const int first = s.first_output - job.first_output;
    float lower = 0;
    for (int other = max(first, 0) + threadIdx.x; other < min(first + s.outputs, job.rows); other += THREADS)
        if (const float entropy = job.summaries[other].entropy; entropy < job.summaries[index].entropy)
            lower += entropy;
    return total_of({lower, 0}).x > 1.001f * bound + 0.001f;
}

/* Of a trained head's tokens, few are near enough to the top to win. They are listed first, so that no lane idles
 * during Threefry. The list's order changes nothing, since ties go to the lower id. */
__global__ void __launch_bounds__(THREADS) draw_in_segments(const __grid_constant__ head_job job) {
    __shared__ uint16_t list[HEAD_SEGMENT];
    __shared__ int count;
    const logit_row row(job, blockIdx.y);
    if (threadIdx.x == 0) count = 0;
    await_inputs();
    segment_summary &segment = job.segments[blockIdx.y * gridDim.x + blockIdx.x];
    const float top = job.summaries[blockIdx.y].top, bound = row.choose.entropy_bound;
    if (row.is_filtered() || !row.may_win(segment.top, top)) return;
    if (bound > 0 && is_past_entropy_bound(job, blockIdx.y, bound)) return;
    static_assert(RUNS * 8 <= 32);
    uint32_t own = 0;
#pragma unroll
    for (int run = 0; run < RUNS; run++) {
        const vec8 z = read_z(job, row, first_token(run));
#pragma unroll
        for (int i = 0; i < 8; i++)
            own |= uint32_t(row.may_win(z.v[i], top) && first_token(run) + i < job.vocabulary) << (run * 8 + i);
    }
    __syncthreads();
    for (int place = own ? atomicAdd(&count, __popc(own)) : 0; own; own &= own - 1) {
        const int i = __ffs(own) - 1;
        list[place++] = (first_token(i / 8) + i % 8) % HEAD_SEGMENT;
    }
    __syncthreads();
    ranked pick = ranked::none();
#pragma unroll 4
    for (int place = threadIdx.x; place < count; place += THREADS) {
        const int token = blockIdx.x * HEAD_SEGMENT + list[place];
        pick.keep_better(row.draw(row.z(row.raw[token]), top, token));
    }
    pick = best_of(pick);
    if (threadIdx.x == 0) segment.pick_score = pick.value, segment.pick = pick.index;
}

/* A row in which nothing was drawn keeps its best token as the pick. */
__global__ void __launch_bounds__(WARP) merge_draws(const __grid_constant__ head_job job, int count) {
    const logit_row row(job, blockIdx.x);
    await_inputs();
    const segment_summary *segments = job.segments + blockIdx.x * count;
    ranked pick = ranked::none();
    for (int i = threadIdx.x; i < count; i += WARP) pick.keep_better({segments[i].pick_score, segments[i].pick});
    pick = warp_best(pick);
    if (threadIdx.x || pick.index >= job.vocabulary) return;
    const row_summary summary = job.summaries[blockIdx.x];
    job.choices[blockIdx.x].pick = pick.index;
    job.choices[blockIdx.x].probability = expf(row.z(row.raw[pick.index]) - summary.top - summary.log_sum);
}

/* ---- Around the head ---- */

__global__ void __launch_bounds__(THREADS) gather_outputs(head_job job, const device_bf16 *x, device_bf16 *gathered) {
    const size_t from = job.work.output_rows[job.first_output + blockIdx.x];
    await_inputs();
    for (int col = threadIdx.x * 8; col < job.hidden; col += THREADS * 8)
        vec8::load(x + from * job.hidden + col).store(gathered + size_t(blockIdx.x) * job.hidden + col);
}

constexpr int KEPT_COLS = 8; /* of 16 bytes */

/* A thread block takes a few columns of a run of outputs at a time. No row moves to a later place, so a run overwrites
 * nothing that a later one reads. */
__global__ void __launch_bounds__(THREADS) keep_outputs(const int *output_rows, int outputs, uint4 *rows, int pitch) {
    const int col = blockIdx.x * KEPT_COLS + threadIdx.x % KEPT_COLS;
    await_inputs();
    for (int first = 0; first < outputs; first += THREADS / KEPT_COLS) {
        const int output = first + threadIdx.x / KEPT_COLS;
        const bool real = output < outputs && col < pitch;
        const uint4 moved = real ? rows[size_t(output_rows[output]) * pitch + col] : uint4{};
        __syncthreads();
        if (real) rows[size_t(output) * pitch + col] = moved;
    }
}

__global__ void take_picks(const row_choice *choices, int count, int *tokens) {
    await_inputs();
    for (int i = threadIdx.x; i < count; i += blockDim.x) tokens[i] = choices[i].pick;
}

__global__ void copy_word(const int *from, int *to) {
    await_inputs();
    *to = *from;
}

} // namespace

void launch_keep_outputs(cuda_queue *q, const int *output_rows, int outputs, void *rows, int row_bytes) {
    const int pitch = row_bytes / sizeof(uint4);
    launch(q, keep_outputs, ceil_div(pitch, KEPT_COLS), THREADS, 0, output_rows, outputs, static_cast<uint4 *>(rows),
           pitch);
}

void launch_gather_outputs(cuda_queue *q, const head_job *job, const device_bf16 *x, device_bf16 *gathered) {
    launch(q, gather_outputs, job->rows, THREADS, 0, *job, x, gathered);
}

void launch_choose(cuda_queue *q, const head_job *job) {
    const dim3 grid(ceil_div(job->vocabulary, HEAD_SEGMENT), job->rows);
    launch(q, summarize_segments, grid, THREADS, 0, *job);
    launch(q, merge_segments, job->rows, WARP, 0, *job, int(grid.x));
    if (job->draws) {
        launch(q, draw_in_segments, grid, THREADS, 0, *job);
        launch(q, merge_draws, job->rows, WARP, 0, *job, int(grid.x));
    }
    if (job->weights && !job->bounded) launch(q, write_weights, grid, THREADS, 0, *job);
}

void launch_take_picks(cuda_queue *q, const row_choice *choices, int count, int *tokens) {
    launch(q, take_picks, 1, 256, 0, choices, count, tokens);
}

void launch_copy_word(cuda_queue *q, const int *from, int *to) { launch(q, copy_word, 1, 1, 0, from, to); }
