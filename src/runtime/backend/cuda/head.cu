/* Reduces each row of logits to its argmax, entropy and Gumbel-max sample, and to the soft embedding's weights.
 * Tiling:   a thread block keeps a segment of 8,192 logits in registers; a warp then merges a row's segments.
 * Budget:   memory. Soft-capped logits are bounded, so their weights need no maximum, and one pass does everything: 268
 *           MB read and 134 MB written in a 26B step, 133 us at 3.03 TB/s. Unbounded ones take a second pass. Sampling
 *           adds Threefry's arithmetic, about 70 instructions for two tokens.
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

/* ---- Sampling ----
 * If a token's random word has n leading ones, its Gumbel noise is below (n + 2) ln 2. Only the few tokens that could
 * win by that bound need the noise itself. One call of Threefry gives a word in each half of a span's random draw, so a
 * thread block takes two rows where it can: one in the first half, and its twin in the second. */

/* One byte for each of a thread's tokens: the leading ones of its random word. */
using leading_ones = uint32_t[2 * RUNS][THREADS];

/* The row of the slice that has the other words of this row's Threefry calls, or -1. */
__device__ int twin_of(const head_job &job, const logit_row &row, int index) {
    const int outputs = row.words / job.vocabulary;
    const int twin = row.first_word < row.words / 2 ? index + outputs / 2 : index - outputs / 2;
    return outputs % 2 == 0 && twin >= 0 && twin < job.rows ? twin : -1;
}

/* With HAS_TWIN, the row is in the first half of an even draw, which spares random_word_at's comparisons. */
template <bool HAS_TWIN>
__device__ void count_leading_ones(const logit_row &row, leading_ones &own, leading_ones &twins) {
#pragma unroll 1
    for (int four = 0; four < 2 * RUNS; four++) {
        uint32_t bytes[2] = {};
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const uint32_t index = row.first_word + first_token(four / 2) + four % 2 * 4 + i;
            const random_key words = HAS_TWIN ? threefry(row.choose.key, index, index + row.words / 2)
                                              : random_key{random_word_at(row.choose.key, index, row.words)};
            bytes[0] += __clz(~words.first) << 8 * i;
            bytes[1] += __clz(~words.second) << 8 * i;
        }
        own[four][threadIdx.x] = bytes[0];
        twins[four][threadIdx.x] = bytes[1];
    }
}

__device__ ranked draw_in_segment(const head_job &job, const logit_row &row, const vec8 (&z)[RUNS], float top,
                                  const leading_ones &ones) {
    const float sharpness = 1 / row.choose.temperature;
    float likeliest = -INFINITY, runner_up = -INFINITY; /* upper bounds on (score - top's) / ln 2 - 2 */
    int place = 0;
#pragma unroll
    for (int i = 0; i < RUNS * 8; i++) {
        const float count =
            __uint_as_float(__byte_perm(ones[i / 4][threadIdx.x], 0x4B000000, 0x7440 + i % 4)) - 0x1p23f;
        const float bound = fmaf(z[i / 8].v[i % 8] - top, sharpness * LOG2_E, count);
        runner_up = fmaxf(runner_up, fminf(bound, likeliest));
        if (bound > likeliest) likeliest = bound, place = i;
    }
    const auto score = [&](int i) {
        const int token = first_token(i / 8) + i % 8;
        return token < job.vocabulary ? row.draw(row.z(row.raw[token]), top, token) : ranked::none();
    };
    ranked pick = best_of(score(place));
    const float rounding = 0x1p-20f * fabsf(top * sharpness) + 0.01f;
    const bool in_doubt = !((runner_up + 2) / LOG2_E + rounding < pick.value - top * sharpness);
    if (!__syncthreads_or(in_doubt)) return pick;
#pragma unroll 1
    for (int i = 0; in_doubt && i < RUNS * 8; i++) pick.keep_better(score(i));
    return best_of(pick);
}

/* ---- Summaries ---- */

/* `ones` is NULL if the row's pick is not drawn here. */
__device__ void summarize_segment(const head_job &job, int index, const leading_ones *ones) {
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
    const ranked pick = ones ? draw_in_segment(job, row, z, best.value, *ones) : best;
    if (threadIdx.x == 0)
        job.segments[index * gridDim.x + blockIdx.x] = {best.value, sums.x, sums.y, pick.value, best.index, pick.index};
}

__global__ void __launch_bounds__(THREADS, 4) summarize_segments(const __grid_constant__ head_job job) {
    await_inputs();
    summarize_segment(job, blockIdx.y, nullptr);
}

__global__ void __launch_bounds__(THREADS, 3) summarize_and_draw(const __grid_constant__ head_job job) {
    __shared__ leading_ones ones[2];
    const logit_row row(job, blockIdx.y);
    const bool draws = row.choose.temperature > 0 && !row.is_filtered();
    const int twin = draws ? twin_of(job, row, blockIdx.y) : -1;
    if (twin >= 0 && twin < int(blockIdx.y)) return;
    if (twin >= 0) {
        /* The logits arrive during Threefry's arithmetic. A prefetch to the L2 cache cannot go stale. */
        const int token = min(blockIdx.x * HEAD_SEGMENT + threadIdx.x * RUNS * 8, job.vocabulary - 1);
        prefetch(row.raw + token), prefetch(job.logits + size_t(twin) * job.pitch + token);
        count_leading_ones<true>(row, ones[0], ones[1]);
    } else if (draws) {
        count_leading_ones<false>(row, ones[0], ones[1]);
    }
    await_inputs();
#pragma unroll 1
    for (int i = 0; i <= (twin >= 0); i++) summarize_segment(job, i ? twin : blockIdx.y, draws ? &ones[i] : nullptr);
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
    launch(q, job->draws ? summarize_and_draw : summarize_segments, grid, THREADS, 0, *job);
    launch(q, merge_segments, job->rows, WARP, 0, *job, int(grid.x));
    if (job->weights && !job->bounded) launch(q, write_weights, grid, THREADS, 0, *job);
}

void launch_take_picks(cuda_queue *q, const row_choice *choices, int count, int *tokens) {
    launch(q, take_picks, 1, 256, 0, choices, count, tokens);
}

void launch_copy_word(cuda_queue *q, const int *from, int *to) { launch(q, copy_word, 1, 1, 0, from, to); }
