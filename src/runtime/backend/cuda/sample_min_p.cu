/* Sampling for rows with min-p, XTC or a tone curve, together with any top-p and top-k that they have.
 * Tiling:   a thread block takes a row. The draw takes two sweeps and XTC two more. Top-p, top-k, min_kept and the
 *           median each find their cutoff by bisection, with a sweep for each bit that tells two neighbours apart.
 * Budget:   one thread block's reads from the L2 cache: 1 MB a sweep for a row of 262,144.
 * Numerics: float32, in a fixed order. Tokens rank by their distance below the best, then by id. */
#include "runtime/backend/cuda/row_sweep.cuh"

namespace {

constexpr int ID_BITS = 24;
constexpr uint64_t AFTER_ALL = uint64_t(1) << (31 + ID_BITS);
constexpr float GUMBEL_SPAN = 20;

/* A key that sorts tokens best first. The bits of a float that is not negative rise with its value. */
__device__ uint64_t rank_key(float distance, int token) {
    return uint64_t(__float_as_uint(distance)) << ID_BITS | token;
}

/* The tokens that may still be picked. */
struct survivors {
    const head_job &job;
    const logit_row &row;
    row_summary summary;
    uint64_t end;  /* every survivor's rank_key is below this */
    float ceiling; /* above this z, XTC has removed all but the exempt tokens */

    template <class Visit>
    __device__ void for_each(uint64_t before, Visit visit) const {
        sweep(job, row, [&](float z, int token) {
            if (rank_key(summary.top - z, token) < before && (z <= ceiling || sampling_exempts(&row.choose, token)))
                visit(z, token);
        });
    }

    __device__ float probability(float z) const { return expf(z - summary.top - summary.log_sum); }

    __device__ float2 count_and_mass(uint64_t before) const {
        float2 sums = {};
        for_each(before, [&](float z, int) { sums = {sums.x + 1, sums.y + probability(z)}; });
        return total_of(sums);
    }

    /* The key that ends the tokens that have fewer than `most_tokens`, and less than `most_mass`, ranked ahead. */
    __device__ uint64_t head(float most_tokens, float most_mass) const {
        uint64_t low = 0, high = end; /* a token with key `low` would be kept, and one with `high` would not */
        float before_low = 0;
        float2 before_high = count_and_mass(high);
        if (before_high.x <= most_tokens && before_high.y < most_mass) return end;
        while (before_high.x - before_low > 1) {
            const uint64_t middle = low + (high - low) / 2;
            const float2 before = count_and_mass(middle);
            if (before.x < most_tokens && before.y < most_mass) {
                low = middle;
                before_low = before.x;
            } else {
                high = middle;
                before_high = before;
            }
        }
        return high;
    }

    /* The least z among tokens with a key below `before` and a probability above `bar`; infinity if there is none. */
    __device__ float least(uint64_t before, float bar) const {
        ranked lowest = ranked::none();
        for_each(before, [&](float z, int token) {
            if (probability(z) > bar) lowest.keep_better({-z, token});
        });
        return -best_of(lowest).value;
    }

    __device__ void filter(const sampling &how) {
        const float top_k = how.top_k ? float(how.top_k) : INFINITY;
        if (how.min_p > 0) {
            const uint64_t by_share = rank_key(fabsf(logf(how.min_p)), 0) + (uint64_t(1) << ID_BITS);
            const uint64_t by_count = how.min_kept > 1 ? head(float(how.min_kept), INFINITY) : 0;
            end = by_share > by_count ? by_share : by_count;
        }
        if (how.top_p > 0 || (how.top_k && !how.xtc))
            end = head(how.xtc ? INFINITY : top_k, how.top_p > 0 ? how.top_p : INFINITY);
        if (!how.xtc) return;
        ceiling = least(end, how.xtc_threshold > 0 ? how.xtc_threshold * count_and_mass(end).y : -1);
        if (how.top_k) end = head(top_k, INFINITY);
    }
};

__global__ void __launch_bounds__(SWEEP_THREADS) shaped_pick(const __grid_constant__ head_job job) {
    const logit_row row(job, blockIdx.x);
    const sampling &how = row.choose;
    await_inputs();
    survivors kept = {job, row, job.summaries[blockIdx.x], AFTER_ALL, INFINITY};
    const float top = kept.summary.top, best = -kept.summary.log_sum;
    if (!sampling_shapes_draw(&how) || !isfinite(best)) return;

    tone_levels levels = {};
    if (how.tone) {
        const float median = tone_needs_median(how.tone) ? kept.least(kept.head(INFINITY, 0.5f), -1) - top + best : 0;
        levels = tone_levels_of(how.tone, best, job.choices[blockIdx.x].entropy, median);
    } else {
        kept.filter(how);
    }
    const auto score_of = [&](float z) {
        return how.tone ? tone_score(how.tone, z - top, levels) : z / how.temperature;
    };

    ranked leader = ranked::none();
    kept.for_each(kept.end, [&](float z, int token) { leader.keep_better({score_of(z), token}); });
    leader = best_of(leader);
    ranked pick = ranked::none();
    kept.for_each(kept.end, [&](float z, int token) {
        const float score = score_of(z);
        if (leader.value - score < GUMBEL_SPAN)
            pick.keep_better(
                {score + random_gumbel(random_word_at(how.key, row.first_word + token, row.words)), token});
    });
    pick = best_of(pick);
    if (threadIdx.x || pick.index >= job.vocabulary) return;
    job.choices[blockIdx.x].pick = pick.index;
    job.choices[blockIdx.x].probability = kept.probability(row.z(row.raw[pick.index]));
}

} // namespace

void launch_shaped_pick(cuda_queue *q, const head_job *job) {
    launch(q, shaped_pick, job->rows, SWEEP_THREADS, 0, *job);
}
