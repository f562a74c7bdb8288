/* Top-p and top-k sampling without a sort: a radix search finds the last token that survives, then a draw follows.
 * Tiling:   a thread block takes a row, and reads it from the L2 cache once for each digit, usually twice.
 * Numerics: tokens are ordered by their distance below the best, to 2^-24 and up to 256, then by id. Masses are added
 *           as integers in units of 2^-31, so the order of the atomics does not matter. */
#include "runtime/backend/cuda/logits.cuh"

namespace {

constexpr int THREADS = 1024, DIGIT_BITS = 12, BINS = 1 << DIGIT_BITS, EACH = BINS / THREADS, KEY_BITS = 60;
constexpr float WHOLE_MASS = 0x1p31f;

/* A number of tokens in the high word, and their mass in the low one. */
using tally = unsigned long long;

template <class Visit>
__device__ void for_each_token(const head_job &job, const logit_row &row, float top, Visit visit) {
#pragma unroll 2
    for (int first = threadIdx.x * 8; first < job.vocabulary; first += THREADS * 8) {
        const vec8 logits = vec8::load(row.raw + first);
#pragma unroll
        for (int i = 0; i < 8; i++) {
            const float z = row.z(logits.v[i]);
            const uint64_t key = uint64_t(__float2uint_rz((top - z) * 0x1p24f)) << 28 | (first + i) << 4;
            if (first + i < job.vocabulary) visit(key, z, first + i);
        }
    }
}

__global__ void __launch_bounds__(THREADS) filtered_pick(const __grid_constant__ head_job job) {
    __shared__ unsigned counts[BINS], masses[BINS];
    __shared__ tally warp_totals[WARP], boundary_before;
    __shared__ int boundary;
    __shared__ ranked slots[WARP];
    const logit_row row(job, blockIdx.x);
    await_inputs();
    const row_summary summary = job.summaries[blockIdx.x];
    if (!row.is_filtered() || !isfinite(summary.log_sum)) return;
    const unsigned most_tokens = row.choose.top_k ? row.choose.top_k : UINT_MAX;
    const unsigned most_mass = row.choose.top_p > 0 ? max(1u, unsigned(row.choose.top_p * WHOLE_MASS)) : UINT_MAX;

    uint64_t prefix = 0; /* the digits found so far of the last survivor's key */
    tally before = 0;    /* of the tokens ahead of all that have this prefix */
    int shift = KEY_BITS;
    for (bool alone = false; !alone && shift;) {
        shift -= DIGIT_BITS;
        for (int bin = threadIdx.x; bin < BINS; bin += THREADS) counts[bin] = masses[bin] = 0;
        if (threadIdx.x == 0) boundary = 0;
        __syncthreads();
        for_each_token(job, row, summary.top, [&](uint64_t key, float z, int) {
            if (key >> shift >> DIGIT_BITS != prefix) return;
            const unsigned bin = key >> shift & (BINS - 1);
            atomicAdd(&counts[bin], 1u);
            if (const unsigned mass = __float2uint_rn(__expf(z - summary.top - summary.log_sum) * WHOLE_MASS))
                atomicAdd(&masses[bin], mass);
        });
        __syncthreads();

        tally own[EACH], total = 0;
        for (int i = 0; i < EACH; i++)
            total += own[i] = tally(counts[threadIdx.x * EACH + i]) << 32 | masses[threadIdx.x * EACH + i];
        const tally through = warp_inclusive_sum(total);
        if (threadIdx.x % WARP == WARP - 1) warp_totals[threadIdx.x / WARP] = through;
        __syncthreads();
        tally ahead = before + through - total, last_ahead = 0;
        for (int warp = 0; warp < threadIdx.x / WARP; warp++) ahead += warp_totals[warp];
        int last = -1; /* of this thread's bins, the last whose first token survives */
        for (int i = 0; i < EACH; ahead += own[i++]) {
            if (!own[i] || ahead >> 32 >= most_tokens || unsigned(ahead) >= most_mass) continue;
            last = threadIdx.x * EACH + i;
            last_ahead = ahead;
        }
        if (last > 0) atomicMax(&boundary, last);
        __syncthreads();
        if (last == boundary) boundary_before = last_ahead;
        prefix = prefix << DIGIT_BITS | boundary;
        alone = counts[boundary] == 1;
        __syncthreads();
        before = boundary_before;
    }

    ranked pick = ranked::none();
    for_each_token(job, row, summary.top, [&](uint64_t key, float z, int token) {
        if (key >> shift <= prefix) pick.keep_better(row.draw(z, summary.top, token));
    });
    pick = block_best(pick, slots);
    if (threadIdx.x || pick.index >= job.vocabulary) return;
    job.choices[blockIdx.x].pick = pick.index;
    job.choices[blockIdx.x].probability = expf(row.z(row.raw[pick.index]) - summary.top - summary.log_sum);
}

} // namespace

void launch_filtered_pick(cuda_queue *q, const head_job *job) { launch(q, filtered_pick, job->rows, THREADS, 0, *job); }
